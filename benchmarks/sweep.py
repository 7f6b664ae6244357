"""Tokens/s per user and in total as users are added: default settings beside --speculation off.

    python benchmarks/sweep.py bench.json [--model MODEL] [--draft DRAFT]

Without a model, a GPU simulates Qwen3-8B with DFlash, and a CPU serves SmolLM2-135M.
"""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

import torch
from simulated import ACCEPT_LENGTH, NO_REPEATS, TARGETS, simulate

import longstride
from longstride.bench.timing import grpc_sender
from longstride.bench.workload import Workload
from longstride.prompts.reading import read_prompts

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT_TOKENS = 512
OFF = {"speculation": "off", "draft": None, "simulate_accept_length": None}


def add_arguments(parser):
    """What to serve and to whom. Some defaults depend on the device."""
    on_gpu, add = torch.cuda.is_available(), parser.add_argument
    subject = parser.add_mutually_exclusive_group().add_argument
    subject("--model", help="serve real weights on real prompts")
    subject("--shape", choices=TARGETS, help="simulate this shape with DFlash, on random tokens")
    add("--draft", help="the drafter of --model (default: suffix matching alone)")
    add("--prompts", type=Path, help="for --model (default: built in)")
    users = [1, 4, 16, 64, 128, 256] if on_gpu else [1, 2, 4, 8]
    add("--users", type=int, nargs="+", default=users)
    add("--requests", type=int, default=8 if on_gpu else 16, help="at least; and 2 for each user")
    add("--max-tokens", type=int, default=256 if on_gpu else 96)


def parse(parser):
    args = parser.parse_args()
    if (args.draft or args.prompts) and not args.model:
        parser.error("--draft and --prompts need --model")
    return args


def serve_users(client, args, users):
    """The figures of `longstride bench` at one concurrency."""
    # The salt keeps the prompts of one point out of the next one's prefix cache.
    options = {"max_tokens": args.max_tokens, "temperature": 0, "cache_salt": str(users)}
    requests, vocab = max(args.requests, 2 * users), client.model().vocab_size
    if args.model:
        workload = Workload(read_prompts(args.prompts), None, vocab, requests, 2, options)
    else:
        workload = Workload([], INPUT_TOKENS, vocab, requests, 1, options | NO_REPEATS)
    return asyncio.run(workload.run(grpc_sender(client.address), [users]))[0]


def curve(name, settings, args):
    with longstride.launch(**settings) as client:
        model, points = client.model(), []
        for users in args.users:
            points.append(point := serve_users(client, args, users))
            print(
                f"{name:18}{users:4} users:{point['user_tokens_per_s']:8.1f} tokens/s each,"
                f"{point['total_tokens_per_s']:9.1f} in total,"
                f"{point['tokens_per_round']:5.2f} tokens a round",
                flush=True,
            )
    return model, points


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file that plot.py draws")
    add_arguments(parser)
    args = parse(parser)
    if not (args.model or args.shape or torch.cuda.is_available()):
        args.model = SMALL_MODEL
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"model": args.model, "draft": args.draft}
        prompts = f"{args.prompts.name if args.prompts else 'built-in'} prompts"
        if not args.model:
            settings = simulate(folder, args.shape or TARGETS[0], "dflash")
            settings["simulate_accept_length"] = ACCEPT_LENGTH
            prompts = f"prompts of {INPUT_TOKENS} random tokens"
        model, default = curve("default settings", settings, args)
        _, off = curve("--speculation off", settings | OFF, args)
    report = {
        "model": model.name,
        "device": model.device_name,
        "dtype": model.dtype,
        "drafter": model.drafter,
        "simulated_accept_length": model.simulated_accept_length or None,
        "prompts": f"{prompts}, greedy, up to {args.max_tokens} tokens an answer",
        "curves": {"default settings": default, "--speculation off": off},
    }
    args.output.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
