"""Sends each heavy input beside an ordinary stream, at its usual size and at ten times that.

The model has random weights and a real tokenizer. Each service runs under a cap on its memory.
"""

import argparse
import json
import resource
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import psutil
from heavy_inputs import heavy_inputs, send
from simulated import NO_REPEATS, SHAPES, TARGETS
from tokenizers import Tokenizer

import longstride
from longstride.client.inference import RequestError
from longstride.hub import locate
from longstride.settings_file import read_config

CONTEXT = 40_960
MIB = 2**20
SILENCE_SECONDS, REFUSAL_SECONDS, REFUSAL_MIB = 1, 1, 200


def ordinary(client, max_tokens):
    return client.stream("Once upon a time", max_tokens=max_tokens, **NO_REPEATS)


def follow(stream, stopped):
    """The stream's chunks a second and its longest silence, until it is `stopped`."""
    arrivals = [time.monotonic()]
    with closing(stream):
        for _ in stream:
            arrivals.append(time.monotonic())
            if stopped.is_set():
                break
    return len(arrivals) / (arrivals[-1] - arrivals[0]), max(b - a for a, b in pairwise(arrivals))


def newcomer(client, seconds):
    """How long a short request waits for its first token, half a second later."""
    time.sleep(0.5)
    began = time.monotonic()
    with suppress(RequestError):
        client.generate("Hello", max_tokens=1, timeout=seconds)
    return time.monotonic() - began


class Memory:
    """Follows the services' resident memory. As a pod's limit would, it kills one past its cap."""

    def __init__(self, pids, cap):
        self.stopped = threading.Event()
        self.limits = {service: resident(service) + cap for service in map(psutil.Process, pids)}
        self.begin()

    def begin(self):
        self.before = self.peak = sum(map(resident, self.limits))

    def run(self):
        while not self.stopped.wait(0.05):
            sizes = {service: resident(service) for service in self.limits}
            self.peak = max(self.peak, sum(sizes.values()))
            for service, size in sizes.items():
                if size > self.limits[service]:
                    name = service.cmdline()[4]
                    service.kill()
                    raise MemoryError(f"the {name} passed its cap")


def resident(service):
    total = service.memory_info().rss
    for helper in service.children(recursive=True):
        with suppress(psutil.Error):
            total += helper.memory_full_info().uss  # A fork shares the rest.
    return total


def write_model(folder, shape, tokenizer_name):
    source = locate(tokenizer_name, None)
    for file in (*source.glob("tokenizer*.json"), *source.glob("*.jinja")):
        shutil.copy(file, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config, eos = read_config(SHAPES / shape), read_config(source)["eos_token_id"]
    config["vocab_size"] = max(config["vocab_size"], tokenizer.get_vocab_size())
    config |= {"bos_token_id": None, "eos_token_id": eos, "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))
    return eos, lambda text: tokenizer.encode(text, add_special_tokens=False).ids[0]


def longest_round(client):
    """A round's own time at its worst: the last chunk of a prompt that fills the context."""
    prompt = [7] * (CONTEXT - 1)
    rows = client.config.max_batch_tokens
    client.generate(prompt[:-rows], max_tokens=1)
    began = time.monotonic()
    client.generate(prompt, max_tokens=1)
    return time.monotonic() - began


def measure(client, memory, requests, seconds):
    """The answers, the neighbour's rate and silence, and the newcomer's wait."""
    stream, stopped = ordinary(client, CONTEXT // 2), threading.Event()
    next(stream)
    memory.begin()
    with ThreadPoolExecutor() as threads:
        following = threads.submit(follow, stream, stopped)
        waiting = threads.submit(newcomer, client, seconds)
        answers = send(requests, client.http_address, client.grpc_address, seconds)
        time.sleep(1)  # Cancelling and freeing are work too.
        stopped.set()
    return answers, *following.result(), waiting.result()


def report(name, scale, measured, mib, own):
    """Prints a row, and returns whether it misses a target."""
    answers, rate, silence, wait = measured
    slowest = max(answer.seconds for answer in answers)
    missed = silence > SILENCE_SECONDS + own or not all(answer.clean for answer in answers)
    if all(answer.refused for answer in answers):
        missed |= slowest > REFUSAL_SECONDS or mib > REFUSAL_MIB
    figures = f"{scale:3g}x{rate:10.0f}{silence:11.2f}{wait:12.2f}{slowest:10.2f}{mib:7.0f}"
    statuses = Counter(answer.status for answer in answers)
    told = ", ".join(f"{count} x {status}" for status, count in statuses.items())
    print(f"{name:34}{figures}  {told}{'  MISSED' * missed}", flush=True)
    return missed


def run(client, eos, token, options):
    own, pids, misses = longest_round(client), client.pids, 0
    memory = Memory(pids.values(), options.cap_mib * MIB)
    threading.Thread(target=memory.run, daemon=True).start()
    _, rate, *_ = measure(client, memory, [], 1)
    print(f"{client.model().device_name}: a round takes up to {own:.2f} s by itself")
    print(f"Alone, the stream gets {rate:.0f} chunks/s")
    print(f"{'input':34}size  chunks/s  silence s  newcomer s  answer s    MiB  answers")
    for scale in options.scales:
        for name, build in heavy_inputs(CONTEXT, eos, token, scale).items():
            if options.only in name:
                measured = measure(client, memory, build(), options.seconds)
                misses += report(name, scale, measured, (memory.peak - memory.before) / MIB, own)
                if client.pids != pids:
                    sys.exit("a service was restarted")
    memory.stopped.set()
    print(
        f"{misses} missed. Targets: silence of at most {SILENCE_SECONDS} s beyond a round's own; "
        f"a refusal within {REFUSAL_SECONDS} s and {REFUSAL_MIB} MiB; no other error."
    )
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="tiny")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B", help="name or folder")
    parser.add_argument("--rows", type=int, default=512, help="--max-batch-tokens")
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--only", default="", help="the inputs whose names have this in them")
    parser.add_argument("--seconds", type=float, default=10, help="before hanging up on an input")
    parser.add_argument("--cap-mib", type=int, default=2048, help="that each service may grow by")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ResourceWarning)  # aiohttp's, about large bodies
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with tempfile.TemporaryDirectory() as folder:
        eos, token = write_model(Path(folder), options.shape, options.tokenizer)
        sizes = {
            "max_model_len": CONTEXT,
            "kv_tokens": 4 * CONTEXT,
            "max_batch_tokens": options.rows,
        }
        with longstride.launch(folder, random_weights=True, **sizes) as client:
            sys.exit(run(client, eos, token, options) > 0)


if __name__ == "__main__":
    main()
