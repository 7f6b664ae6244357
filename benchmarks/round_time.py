"""Times rounds at the client, with random weights and simulated acceptance.

    python benchmarks/round_time.py plain dflash-64 plain@llama-3.1-8b

A name is a server, with Qwen3-8B's shapes unless @SHAPE follows. Servers start together, taking up
to 30 GB each (70 to 110 for the shapes from 27B up), and are measured in turn. A figure is compared
with SGLang's recorded time on an H200, or with a case measured earlier in the run.
"""

import argparse
import asyncio
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from simulated import TARGETS, simulate
from targets import against

import longstride
from longstride.bench.timing import grpc_sender, http_sender
from longstride.bench.workload import Workload
from longstride.hub import locate

DFLASH = {"drafter": "dflash", "simulate_accept_length": 3}
EAGLE3 = DFLASH | {"drafter": "eagle3"}
DFLASH2 = DFLASH | {"drafter": "dflash2"}
LONG = DFLASH | {"simulate_accept_length": 4}
SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 1000}
SAMPLED = {"temperature": 0.6, "top_p": 0.95}
SGLANG_START_S = 33
# SGLang's milliseconds, by shape: a plain token, and a round that verifies a chain of 8.
SGLANG_TOKEN, SGLANG_27B_ROUND = {"qwen3-8b": 5.08, "qwen3.8-27b": 14.1}, {"qwen3.8-27b": 17.26}


class Target(NamedTuple):
    share: float  # the most that the figure may be, as a share of the base
    # SGLang's milliseconds with Qwen3-8B's shapes, or those for each shape, or "server: case".
    base: float | dict | str
    figure: str = "round_ms"


def case(label, target=None, users=1, prompt=512, http=False, **options):
    return label, target, users, prompt, http, {"max_tokens": 256, "temperature": 0} | options


def nodes(count):
    return {"speculative_num_draft_tokens": count}


QWEN3_SAMPLING = case("Qwen3's sampling", **SAMPLED, top_k=20)
FEATURE = Target(1.1, "dflash-64: 1 request")
AT_32K = case("32k prompt", Target(1 / 2.5, "plain-32k: 32k prompt", "token_ms"), prompt=32768)
# Name: (server settings, cases).
SERVERS = {
    "plain": (
        {"speculation": "off"},
        [
            case("1 request", Target(0.88, SGLANG_TOKEN), max_tokens=128),
            case("HTTP", Target(1.05, "plain: 1 request"), http=True, max_tokens=128),
            case("Qwen3's sampling", **SAMPLED, top_k=20, max_tokens=128),
            *(case(f"{users} requests", users=users) for users in (8, 32)),
            case("128-token prompt", prompt=128, max_tokens=16),
            case("4k prompt", Target(1.0, 100.5, "first_token_ms"), prompt=4096, max_tokens=16),
            case("16k prompt", prompt=16384, max_tokens=16),
        ],
    ),
    "dflash-64": (
        DFLASH | nodes(64),
        [
            case("1 request"),
            case("HTTP", Target(1.05, "dflash-64: 1 request"), http=True),
            case("top-p", FEATURE, **SAMPLED),
            case("Qwen3's sampling", FEATURE, **SAMPLED, top_k=20),
            case("penalties", FEATURE, repetition_penalty=1.1, frequency_penalty=0.5),
            case("logprobs", FEATURE, logprobs=5),
        ],
    ),
    "dflash-128": (DFLASH | nodes(128), [case("1 request", Target(0.92, 6.57)), QWEN3_SAMPLING]),
    "dflash-16": (
        DFLASH | nodes(16),
        [
            case("1 request"),
            case("8 requests", Target(0.9, 7.59), users=8),
            case("32 requests", Target(0.9, 16.3), users=32),
        ],
    ),
    "eagle3-64": (
        EAGLE3 | nodes(64) | {"speculative_num_steps": 8, "speculative_eagle_topk": 10},
        [case("8 steps, top-10", Target(0.6, 9.97)), QWEN3_SAMPLING],
    ),
    # Simulated acceptance would break the grammar.
    "grammar-16": (
        DFLASH | nodes(16) | {"simulate_accept_length": None},
        [
            case("no schema", max_tokens=96),
            case("JSON", Target(1.2, "grammar-16: no schema"), max_tokens=96, json_schema=SCHEMA),
        ],
    ),
    "fp8-plain": (
        {"speculation": "off", "quantization": "fp8"},
        [case("1 request", Target(0.75, "plain: 1 request"), max_tokens=128)],
    ),
    "fp8-64": (
        DFLASH | nodes(64) | {"quantization": "fp8"},
        [case("1 request", Target(0.75, "dflash-64: 1 request"))],
    ),
    "unquant-128": (DFLASH | nodes(128) | {"draft_quantization": "unquant"}, [case("1 request")]),
    "dflash2-64": (DFLASH2 | nodes(64), [case("1 request", Target(0.85, SGLANG_27B_ROUND))]),
    "dflash2-8": (
        DFLASH2 | nodes(8) | {"kv_tokens": 65536},  # 64 requests outgrow the usual pool.
        [case("1 request"), *(case(f"{users} requests", users=users) for users in (8, 32, 64))],
    ),
    "mtp-64": ({"simulate_accept_length": 3} | nodes(64), [case("1 request")]),
    "plain-32k": ({"speculation": "off"}, [case("32k prompt", prompt=32768, max_tokens=64)]),
    "dflash-32k": (LONG, [AT_32K]),
    "dflash-16-32k": (LONG | nodes(16), [AT_32K]),
}


def split(name):
    server, _, shape = name.partition("@")
    return server, shape or TARGETS[0]


def resolve(name, folder):
    """The settings of the server called `name`."""
    server, shape = split(name)
    settings = SERVERS[server][0].copy()
    return simulate(folder, shape, settings.pop("drafter", None)) | {"kv_tokens": 36864} | settings


def run(client, users, prompt, http, options):
    model, requests = client.model(), 3 if users == 1 else users
    workload = Workload([], prompt, model.vocab_size, requests, 1, options | {"ignore_eos": True})
    sender = http_sender(client.http_address, model.name) if http else grpc_sender(client.address)
    return asyncio.run(workload.run(sender, [users]))[0]


def time_case(client, users, prompt, http, options):
    long = run(client, users, prompt, http, options)
    if users > 1:  # Subtracting a shorter run cancels the other users' prefills.
        short = run(client, users, prompt, http, options | {"max_tokens": 64})
        extra_ms = long["round_ms"] * long["rounds"] - short["round_ms"] * short["rounds"]
        long["round_ms"] = extra_ms / (long["rounds"] - short["rounds"])
    return long | {"token_ms": long["round_ms"] / long["tokens_per_round"]}


def compare(figures, target, shape, earlier):
    if isinstance(target.base, str):
        base, label = earlier.get((shape, target.base), {}).get(target.figure), target.base
    else:
        by_shape = target.base if isinstance(target.base, dict) else {TARGETS[0]: target.base}
        base = by_shape.get(shape)
        label = f"SGLang's {base}"
    if not base:
        return ""
    ratio = against(figures[target.figure] / base, target.share, at_most=True)
    return f"{target.figure} over {label}: {ratio}"


def measure(name, client, earlier):
    """Adds the figures of each case to `earlier`."""
    server, shape = split(name)
    print(f"{server}: SIMULATED {shape} on {client.model().device_name}")
    for label, target, users, *request in SERVERS[server][1]:
        figures = earlier[shape, f"{server}: {label}"] = time_case(client, users, *request)
        first = f"{figures['first_token_ms']:7.1f} ms to first token" if users == 1 else ""
        print(
            f"  {label:17}{figures['round_ms']:7.2f} ms a round of "
            f"{figures['tokens_per_round']:.2f} tokens {first:26}",
            compare(figures, target, shape, earlier) if target else "",
            flush=True,
        )


def run_together(names, tokenizer, earlier):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start(name):
            settings = resolve(name, folder)
            for file in tokenizer.glob("tokenizer*"):  # for grammars and logprobs
                shutil.copy(file, settings["model"])
            return stack.enter_context(longstride.launch(**settings))

        started = time.perf_counter()
        clients = list(pool.map(start, names))
        seconds = time.perf_counter() - started
        print(f"{len(names)} server(s) up in {seconds:.1f} s")
        if [split(name)[1] for name in names] == [TARGETS[0]]:
            ratio = against(seconds / SGLANG_START_S, 0.5, at_most=True)
            print(f"  over SGLang's {SGLANG_START_S} s with warm caches: {ratio}")
        for name, client in zip(names, clients, strict=True):
            measure(name, client, earlier)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choices = f"one of {', '.join(SERVERS)}; SHAPE is one of {', '.join(TARGETS)}"
    parser.add_argument("names", nargs="+", metavar="SERVER[@SHAPE]", help=choices)
    parser.add_argument("--at-once", type=int, help="servers that run together (default: all)")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    for server, shape in map(split, args.names):
        if server not in SERVERS or shape not in TARGETS:
            parser.error(f"unknown {server}@{shape}: SERVER is {choices}")
    size, earlier = args.at_once or len(args.names), {}
    for first in range(0, len(args.names), size):
        run_together(args.names[first : first + size], locate(args.tokenizer, None), earlier)


if __name__ == "__main__":
    main()
