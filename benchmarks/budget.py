"""Throughput of default settings, as a share of --speculation off and of the best fixed tree size.

    python benchmarks/budget.py
    python benchmarks/budget.py --model MODEL --draft DRAFT --users 1 4

Without a model it simulates a shape, and times steady decoding with a good drafter (a simulated
accept length) and a hopeless one (random weights). With one it times whole requests, as sweep.py.
"""

import argparse
import asyncio
import random
import tempfile
import time
from contextlib import aclosing

import sweep
from simulated import ACCEPT_LENGTH, NO_REPEATS, TARGETS, simulate
from targets import against

import longstride

TARGET = 0.95
MAX_TOKENS = 4096


async def decode_steadily(address, prompts, warm_up, rounds):
    """Once every user has had `warm_up` rounds, times them until all have had `rounds` more."""
    arrivals = [[] for _ in prompts]  # (time, tokens) of each round
    behind, started = len(prompts), None

    async def user(prompt, mine):
        nonlocal behind, started
        async with aclosing(client.stream(prompt, max_tokens=MAX_TOKENS, **NO_REPEATS)) as chunks:
            async for chunk in chunks:
                mine.append((time.perf_counter(), len(chunk.token_ids)))
                behind -= len(mine) == 1 + (rounds if started else warm_up)
                if not (behind or started):
                    behind, started = len(prompts), (time.perf_counter(), time.thread_time())
                    for each in arrivals:
                        each.clear()
                if not behind:
                    return
        raise SystemExit("a request ended before the others were timed: too many for this server")

    async with longstride.AsyncClient(address) as client:
        await asyncio.gather(*map(user, prompts, arrivals))
    if time.thread_time() - started[1] > 0.9 * (time.perf_counter() - started[0]):
        print(f"  with {len(prompts)} users the client was the bottleneck")
    tokens = [sum(count for _, count in mine[1:]) for mine in arrivals]
    spans = [mine[-1][0] - mine[0][0] for mine in arrivals]
    return {
        "total_tokens_per_s": sum(count / span for count, span in zip(tokens, spans, strict=True)),
        "tokens_per_round": sum(tokens) / sum(len(mine) - 1 for mine in arrivals),
    }


def measure_point(client, args, context, users):
    if args.model:
        return sweep.serve_users(client, args, users)
    # A user keeps its prompt from point to point, so the prefix cache saves part of the prefill.
    vocab = range(client.model().vocab_size)
    prompts = [random.Random(user).choices(vocab, k=context) for user in range(users)]
    rounds = args.rounds * max(4 // users, 1)
    return asyncio.run(decode_steadily(client.address, prompts, args.warm_up, rounds))


def measure(name, settings, args, points):
    with longstride.launch(**settings) as client:
        print(f"{name}, on {client.model().device_name}")
        measure_point(client, args, *points[0])  # A new server is still learning.
        figures = {point: measure_point(client, args, *point) for point in points}
    speeds = (f"{figure['total_tokens_per_s']:.0f}" for figure in figures.values())
    print("  tokens/s:", *speeds, flush=True)
    return figures


def report(title, default, fixed):
    """`fixed` has the figures of each number of nodes. 1 is --speculation off."""
    print(f"\n{title}\ncontext users  tokens/s a round  {'share of off':30}share of the best fixed")
    for (context, users), figures in default.items():
        ours = figures["total_tokens_per_s"]
        theirs = {nodes: run[context, users]["total_tokens_per_s"] for nodes, run in fixed.items()}
        best = max(theirs, key=theirs.get)
        print(
            f"{context or '-':>7}{users:6}{ours:10.1f}{figures['tokens_per_round']:8.2f}  "
            f"{against(ours / theirs[1], TARGET):30}{against(ours / theirs[best], TARGET)}",
            f"{best} nodes" if best > 1 else "off",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sweep.add_arguments(parser)
    add = parser.add_argument
    add("--nodes", type=int, nargs="*", help="fixed sizes (default: 4 16; with --model 2 4 8 16)")
    add = parser.add_argument_group("without --model").add_argument
    add("--contexts", type=int, nargs="+", default=[512, 4096, 16384])
    add("--max-kv", type=int, default=2**17, help="skip points with more prompt tokens in all")
    add("--drafts", nargs="+", choices=["good", "hopeless"], default=["good", "hopeless"])
    add("--warm-up", type=int, default=48, help="untimed rounds at each point")
    add("--rounds", type=int, default=64, help="timed at each point; one user has four times that")
    args = sweep.parse(parser)
    points = [
        (context, users)
        for context in ([0] if args.model else args.contexts)
        for users in args.users
        if context * users <= args.max_kv
    ]
    sizes = ([2, 4, 8, 16] if args.model else [4, 16]) if args.nodes is None else args.nodes
    with tempfile.TemporaryDirectory() as folder:
        base = {"model": args.model, "draft": args.draft}
        cases = {f"{args.model}, drafter: {args.draft or 'suffix'}": ({}, sizes)}
        if not args.model:
            shape = args.shape or TARGETS[0]
            base = simulate(folder, shape, "dflash")
            # No tree beats --speculation off when nothing is accepted.
            kinds = {
                "good": ({"simulate_accept_length": ACCEPT_LENGTH}, sizes),
                "hopeless": ({}, []),
            }
            cases = {f"SIMULATED {shape}, {kind} drafts": kinds[kind] for kind in args.drafts}
        off = measure("--speculation off", base | sweep.OFF, args, points)
        for title, (settings, sizes) in cases.items():
            fixed = {1: off}
            for nodes in sizes:
                pinned = base | settings | {"speculative_num_draft_tokens": nodes}
                fixed[nodes] = measure(f"{nodes} nodes", pinned, args, points)
            report(title, measure("default settings", base | settings, args, points), fixed)


if __name__ == "__main__":
    main()
