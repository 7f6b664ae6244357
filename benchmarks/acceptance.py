"""Tokens a round of drafters through the running services, with suffix matching off.

    python benchmarks/acceptance.py MODEL DRAFT [DRAFT ...] --prompts FILE

Each drafter runs as a chain of 16 and as trees, greedily and at temperature 1, on the file's
prompts and on prompts that the model writes itself. Nothing is timed, so servers can run at once.
"""

import argparse
import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from transformers import AutoTokenizer

import longstride
from longstride.bench.report import summarize
from longstride.bench.timing import grpc_sender, run_users
from longstride.prompts.reading import read_prompts, user_prompt

OWN_PROMPTS, MAX_TOKENS = 96, 192
SHAPES = {"chain": (16, 1), **{str(nodes): (nodes, None) for nodes in (16, 32, 64, 128)}}


async def own_prompts(model, address):
    """What the model writes when it is given its chat template up to the user's first word."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    opening = tokenizer.apply_chat_template(user_prompt("\x00").messages, tokenize=False).split(
        "\x00"
    )[0]
    ids = tokenizer.encode(opening, add_special_tokens=False)
    async with longstride.AsyncClient(address) as client:
        options = {"max_tokens": 128, "temperature": 1, "speculation": False}
        replies = [client.generate(ids, seed=seed, **options) for seed in range(OWN_PROMPTS)]
        return [user_prompt(reply.text or "Hello") for reply in await asyncio.gather(*replies)]


async def tokens_a_round(address, prompts, temperature, users, max_tokens=MAX_TOKENS):
    async with grpc_sender(address) as send:
        options = {"max_tokens": max_tokens, "temperature": temperature}
        return summarize(await run_users(send, prompts, options, users))["tokens_per_round"]


@contextmanager
def serve(model, draft, shape, suffix=False):
    """Yields a client, and how many users leave every tree room for all its nodes."""
    nodes, branches = SHAPES[shape]
    with longstride.launch(
        model, draft=draft, no_suffix=not suffix, kv_tokens=65536, max_running_requests=32,
        speculative_num_draft_tokens=nodes, speculative_eagle_topk=branches, max_batch_tokens=4096,
    ) as client:  # fmt: skip
        yield client, min(896 // nodes, 32)


def measure(args, draft, shape):
    with serve(args.model, draft, shape) as (client, users):
        sets = {"own": asyncio.run(own_prompts(args.model, client.address))}
        if args.prompts:
            sets[args.prompts.stem] = read_prompts(args.prompts)
        figures = [
            f"{name} T={t}: {asyncio.run(tokens_a_round(client.address, prompts, t, users)):.2f}"
            for name, prompts in sets.items()
            for t in args.temperatures
        ]
    print(f"{draft} {shape:>5}", *figures, sep="   ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafts", nargs="+")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0, 1])
    parser.add_argument("--servers", type=int, default=1, help="how many run at once")
    args = parser.parse_args()
    with ThreadPoolExecutor(args.servers) as pool:
        runs = [pool.submit(measure, args, d, shape) for d in args.drafts for shape in args.shapes]
        for run in runs:
            run.result()


if __name__ == "__main__":
    main()
