"""Compares the throughput of `generate_batch` with that of `longstride bench`, on one server.

Both send random token ids at the same concurrency, and take turns. `generate_batch` is timed from
its call to its return, and `bench` from its first request to its last chunk. The server is chosen
as for `bench`: a running one or, given MODEL, a new one.
"""

import argparse
import asyncio
import random
import statistics
import sys
import time

from longstride.bench.timing import grpc_sender
from longstride.bench.workload import Workload
from longstride.cli.options import CommandParser
from longstride.cli.requests import add_request_options, connect, request_options
from longstride.client import Client
from longstride.client.window import window_size
from longstride.errors import SetupError


def bench_rate(client: Client, workload: Workload, concurrency: int) -> float:
    sender = grpc_sender(client.address, client.api_key, client.tls)
    (result,) = asyncio.run(workload.run(sender, [concurrency]))
    return result["total_tokens_per_s"]


def batch_rate(client: Client, workload: Workload, concurrency: int) -> float:
    vocabulary = range(workload.vocab_size)
    prompts = [
        random.choices(vocabulary, k=workload.input_tokens) for _ in range(workload.num_requests)
    ]
    start = time.perf_counter()
    results = client.generate_batch(prompts, concurrency=concurrency, **workload.options)
    seconds = time.perf_counter() - start
    return sum(len(result.token_ids) for result in results) / seconds  # A failure raises.


def compare(args: argparse.Namespace) -> None:
    options = request_options(args) | {"ignore_eos": True}
    with connect(args) as (client, _):
        model = client.model()
        concurrency = args.concurrency or window_size(model)

        def workload(num_prompts: int) -> Workload:
            return Workload([], args.input_tokens, model.vocab_size, num_prompts, 0, options)

        print(f"{model.name} on {model.device_name}, concurrency {concurrency}, {options}")
        print("prompts  bench tokens/s  generate_batch tokens/s  ratio  (lowest to highest)")
        bench_rate(client, workload(concurrency), concurrency)  # Warms the server up.
        for num_prompts in args.prompts:
            rates: dict[object, list[float]] = {bench_rate: [], batch_rate: []}
            for turn in range(args.repeats):
                for measure in (batch_rate, bench_rate) if turn % 2 else (bench_rate, batch_rate):
                    rates[measure].append(measure(client, workload(num_prompts), concurrency))
            bench, batch = rates.values()
            ratios = [ours / theirs for ours, theirs in zip(batch, bench, strict=True)]
            print(
                f"{num_prompts:7,}{statistics.median(bench):16,.0f}{statistics.median(batch):25,.0f}"
                f"{statistics.median(ratios):7.3f}  ({min(ratios):.3f} to {max(ratios):.3f})",
                flush=True,
            )


def main() -> None:
    parser = CommandParser(description=__doc__)
    add = parser.add_argument
    add("--prompts", type=int, nargs="+", default=[10, 10_000], help="default: 10 10000")
    add("--input-tokens", type=int, default=32, help="tokens a prompt (default: 32)")
    add("--concurrency", type=int, help="default: that of generate_batch")
    add("--repeats", type=int, default=3, help="runs of each, for the median (default: 3)")
    add_request_options(parser, {"max_tokens": 64, "temperature": 0.0})
    try:
        compare(parser.parse_args(sys.argv[1:]))
    except SetupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
