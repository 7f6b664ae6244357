"""One user's speed beside another server's, for each kind of prompt and as a geometric mean.

    python benchmarks/headline.py derived MODEL --dflash DIR --time-ratio 0.9
    python benchmarks/headline.py measured http://127.0.0.1:8000/v1 http://127.0.0.1:30000/v1

`derived` multiplies our tokens a round over a chain's by a ratio of round times that you give.
`measured` times OpenAI-compatible servers in turn, and compares the first with the best other one.
"""

import argparse
import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import prompt_kinds
from openai import OpenAI
from targets import against

from longstride.prompts.reading import user_prompt

MEAN = "geometric mean"


def print_table(columns, kinds):
    """`columns` maps a heading to the figure of each kind."""
    print(f"{'':16}{'prompts':>8}", *(f"{heading:>13}" for heading in columns))
    for kind in [*kinds, MEAN]:
        cells = (f"{column[kind]:13.2f}" for column in columns.values())
        print(f"{kind:16}{len(kinds.get(kind, ())) or '':8}", *cells)


def with_mean(column):
    return column | {MEAN: geometric_mean(column.values())}


def derived(args, kinds):
    from acceptance import serve, tokens_a_round

    def measure(draft, shape, suffix):
        with serve(args.model, draft, shape, suffix) as (client, users):
            rest = args.temperature, users, args.max_tokens
            return with_mean(
                {k: asyncio.run(tokens_a_round(client.address, kinds[k], *rest)) for k in kinds}
            )

    servers = {
        "DFlash chain": (args.dflash, "chain", False),
        "DFlash tree": (args.dflash, args.nodes, False),
        "best + suffix": (args.best or args.dflash, args.nodes, True),
    } | ({"DSpark chain": (args.dspark, "chain", False)} if args.dspark else {})
    with ThreadPoolExecutor(args.servers) as pool:
        runs = {name: pool.submit(measure, *server) for name, server in servers.items()}
        tokens = {name: run.result() for name, run in runs.items()}
    print(f"Tokens a round on {args.model}; chains of 16, trees of {args.nodes}")
    print_table(tokens, kinds)

    # A DSpark chain is taken to cost what a DFlash chain does.
    ratios = {
        "DFlash tree": args.time_ratio,
        "best + suffix": args.best_time_ratio or args.time_ratio,
    } | ({"DSpark chain": 1} if args.dspark else {})
    chain = tokens["DFlash chain"]
    gains = {name: {k: tokens[name][k] / chain[k] * ratios[name] for k in chain} for name in ratios}
    print(f"\nDERIVED, not timed: tokens a round over the DFlash chain's, times {ratios}")
    print_table(gains, kinds)
    for name, target in ("DFlash tree", 1.6), ("best + suffix", 2.0):
        print(f"{name} over a DFlash chain: {against(gains[name][MEAN], target)}")
        if args.dspark:
            print(f"  over a DSpark chain: {gains[name][MEAN] / gains['DSpark chain'][MEAN]:.3f}")


def decode(client, model, prompt, max_tokens=128, temperature=0):
    """The tokens after the first, and the seconds from the first to the last."""
    arrivals = []
    for chunk in client.chat.completions.create(
        model=model, messages=prompt.messages, extra_body=prompt.options, max_tokens=max_tokens,
        temperature=temperature, stream=True, stream_options={"include_usage": True},
    ):  # fmt: skip
        if chunk.choices and chunk.choices[0].delta.content:
            arrivals.append(time.perf_counter())
    if len(arrivals) < 2:
        return 0, 0
    return chunk.usage.completion_tokens - 1, arrivals[-1] - arrivals[0]


def speeds(args, kinds):
    """Each server's column. They take turns at each prompt, in case the machine's speed drifts."""
    clients = [OpenAI(base_url=url, api_key="none") for url in args.urls]
    servers = [(client, client.models.list().data[0].id) for client in clients]
    for server in servers:
        decode(*server, user_prompt("Say hello."))
    columns = [{} for _ in servers]
    for kind, prompts in kinds.items():
        runs = [
            [decode(*server, prompt, args.max_tokens, args.temperature) for server in servers]
            for prompt in prompts
        ]
        for url, column, (tokens, seconds) in zip(args.urls, columns, np.sum(runs, 0), strict=True):
            if not seconds:
                raise SystemExit(f"{url} streamed no answer to {kind} in more than one piece")
            column[kind] = tokens / seconds
    return map(with_mean, columns)


def measured(args, kinds):
    columns = {f"server {n}": column for n, column in enumerate(speeds(args, kinds), 1)}
    ours, *others = columns.values()
    print("Tokens/s of one user, after the first token, from", ", ".join(args.urls))
    if not others:
        return print_table(columns, kinds)
    gains = with_mean({kind: ours[kind] / max(other[kind] for other in others) for kind in kinds})
    print_table(columns | {"1 over best": gains}, kinds)
    for prefix, target in [("chat", 1.0), ("code edit", 2.0)] if args.six else [("", 1.5)]:
        gain = geometric_mean(gains[kind] for kind in kinds if kind.startswith(prefix))
        print(f"{prefix or MEAN}: {against(gain, target)}")


def main():
    shared = argparse.ArgumentParser(add_help=False)
    add, source = shared.add_argument, shared.add_mutually_exclusive_group().add_argument
    source("--prompts", type=Path, help="its categories are kinds (default: built in)")
    source("--six", action="store_true", help="only three chats and three code edits")
    add("--per-kind", type=int, default=20, help="the most prompts of a kind")
    add("--max-tokens", type=int, help="default: 192, or 128 with --six")
    add("--temperature", type=float, default=0)
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("derived", parents=[shared]).add_argument
    add("model")
    add("--dflash", required=True, help="the DFlash head of both sides")
    add("--dspark", help="a DSpark head, run as a chain")
    add("--best", help="the drafter to run with suffix matching (default: --dflash)")
    add("--nodes", choices=["16", "32", "64", "128"], default="128")
    add("--time-ratio", type=float, required=True, help="the chain's round time over our tree's")
    add("--best-time-ratio", type=float, help="the same for --best (default: --time-ratio)")
    add("--servers", type=int, default=1, help="how many run at once")
    commands.add_parser("measured", parents=[shared]).add_argument("urls", nargs="+")
    args = parser.parse_args()
    args.max_tokens = args.max_tokens or (128 if args.six else 192)
    kinds = prompt_kinds.six() if args.six else prompt_kinds.kinds(args.prompts, args.per_kind)
    {"derived": derived, "measured": measured}[args.command](args, kinds)


if __name__ == "__main__":
    main()
