"""Times rounds at the client on Qwen3-8B shapes, with random weights and simulated acceptance.

    python benchmarks/round_time.py plain dflash-64

The servers start together, taking up to 30 GB each, and are measured in turn. The last column is
the target, if there is one.
"""

import argparse
import asyncio
import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import longstride
from longstride.bench.timing import grpc_sender, http_sender
from longstride.bench.workload import Workload
from longstride.hub import locate

SHAPES = Path(__file__).parent / "shapes"
DFLASH = {"draft": str(SHAPES / "qwen3-8b-dflash"), "simulate_accept_length": 3}
EAGLE3 = DFLASH | {"draft": str(SHAPES / "qwen3-8b-eagle3")}
SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 1000}
SAMPLED = {"temperature": 0.6}


def case(label, target="", users=1, prompt=512, http=False, **options):
    return label, target, users, prompt, http, {"max_tokens": 256, "temperature": 0} | options


def nodes(count):
    return {"speculative_num_draft_tokens": count}


# Name: (server settings, cases).
SERVERS = {
    "plain": (
        {"speculation": "off"},
        [
            case("1 request", "5.5 ms", max_tokens=128),
            case("1 request, HTTP", "95% of gRPC", http=True, max_tokens=128),
            *(case(f"{users} requests", users=users) for users in (8, 32)),
            *(case(f"{n}-token prompt", prompt=n, max_tokens=16) for n in (128, 4096, 16384)),
        ],
    ),
    "dflash-64": (
        DFLASH | nodes(64),
        [
            case("1 request", "7.5 ms"),
            case("1 request, HTTP", "95% of gRPC", http=True),
            case("top-p", "+10%", **SAMPLED, top_p=0.95),
            case("top-k and top-p", "+10%", **SAMPLED, top_p=0.95, top_k=20),
            case("penalties", "+10%", repetition_penalty=1.1, frequency_penalty=0.5),
            case("logprobs", "+10%", logprobs=5),
        ],
    ),
    "dflash-128": (DFLASH | nodes(128), [case("1 request")]),
    "dflash-16": (DFLASH | nodes(16), [case(f"{n} requests", users=n) for n in (1, 8, 32)]),
    "eagle3-64": (
        EAGLE3 | nodes(64) | {"speculative_num_steps": 8, "speculative_eagle_topk": 10},
        [case("8 steps, top-10")],
    ),
    # Simulated acceptance would break the grammar.
    "grammar-16": (
        DFLASH | nodes(16) | {"simulate_accept_length": None},
        [case("no schema", max_tokens=96), case("JSON", "+20%", max_tokens=96, json_schema=SCHEMA)],
    ),
}


def target_folder(stack, tokenizer):
    """The shapes, with a real tokenizer for grammars and logprobs."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for file in locate(tokenizer, None).glob("tokenizer*"):
        shutil.copy(file, folder)
    config = json.loads((SHAPES / "qwen3-8b" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    return folder


def run(client, users, prompt, http, options):
    model, requests = client.model(), 3 if users == 1 else users
    workload = Workload([], prompt, model.vocab_size, requests, 1, options | {"ignore_eos": True})
    sender = http_sender(client.http_address, model.name) if http else grpc_sender(client.address)
    return asyncio.run(workload.run(sender, [users]))[0]


def measure(name, client):
    print(f"{name}: simulated, on {client.model().device_name}")
    for label, target, users, prompt, http, options in SERVERS[name][1]:
        long = run(client, users, prompt, http, options)
        round_ms, first = long["round_ms"], f"{long['first_token_ms']:7.1f} ms to first token"
        if users > 1:  # Subtracting a shorter run cancels the other users' prefills.
            short = run(client, users, prompt, http, options | {"max_tokens": 64})
            extra_ms = round_ms * long["rounds"] - short["round_ms"] * short["rounds"]
            round_ms, first = extra_ms / (long["rounds"] - short["rounds"]), ""
        print(f"  {label:20}{round_ms:7.2f} ms a round {first:26} {target}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", choices=SERVERS)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        folder = target_folder(stack, args.tokenizer)

        def start(name):
            settings = {"random_weights": True, "kv_tokens": 32768} | SERVERS[name][0]
            return stack.enter_context(longstride.launch(folder, **settings))

        started = time.perf_counter()
        clients = list(pool.map(start, args.servers))
        print(f"{len(clients)} server(s) up in {time.perf_counter() - started:.0f} s")
        for name, client in zip(args.servers, clients, strict=True):
            measure(name, client)


if __name__ == "__main__":
    main()
