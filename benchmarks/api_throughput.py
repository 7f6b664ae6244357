"""Compares Responses and Messages with chat completions, and `generate_batch` with `bench`.

All send random prompts to one server at the same concurrency, and take turns. `generate_batch` is
timed from its call to its return, and the others from their first request to their last chunk. The
server is chosen as for `bench`: a running one or, given MODEL, a new one.
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from http_streams import HTTP_APIS, StreamedApi

from longstride.bench.timing import grpc_sender
from longstride.bench.workload import Workload
from longstride.cli.options import CommandParser
from longstride.cli.requests import add_request_options, connect, request_options, ssl_context
from longstride.client import Client
from longstride.client.http import json_session
from longstride.client.window import window_size
from longstride.errors import SetupError


class Rates:
    """Each method sends `num_prompts` new prompts, and returns the output tokens a second."""

    def __init__(self, args: argparse.Namespace, client: Client, http_address: str) -> None:
        self.model = client.model()
        self.concurrency = args.concurrency or window_size(self.model)
        self.options = request_options(args) | {"ignore_eos": True}
        self._client, self._input_tokens = client, args.input_tokens
        self._session = partial(json_session, http_address, client.api_key, ssl_context(args))

    def bench(self, num_prompts: int) -> float:
        client, vocab_size = self._client, self.model.vocab_size
        workload = Workload([], self._input_tokens, vocab_size, num_prompts, 0, self.options)
        sender = grpc_sender(client.address, client.api_key, client.tls)
        (result,) = asyncio.run(workload.run(sender, [self.concurrency]))
        return result["total_tokens_per_s"]

    def batch(self, num_prompts: int) -> float:
        vocabulary = range(self.model.vocab_size)
        prompts = [random.choices(vocabulary, k=self._input_tokens) for _ in range(num_prompts)]
        start = time.perf_counter()
        results = self._client.generate_batch(prompts, concurrency=self.concurrency, **self.options)
        seconds = time.perf_counter() - start
        return sum(len(result.token_ids) for result in results) / seconds  # A failure raises.

    def http(self, api: StreamedApi, num_prompts: int) -> float:
        words = (random.choices("abcdefghij", k=self._input_tokens) for _ in range(num_prompts))
        texts = iter([" ".join(each) for each in words])  # A word of one letter is one token.

        async def run() -> float:
            async def user() -> int:
                return sum([(await api.read(session, text, **self.options))[0] for text in texts])

            async with self._session() as session:
                start = time.perf_counter()
                counts = await asyncio.gather(*(user() for _ in range(self.concurrency)))
                return sum(counts) / (time.perf_counter() - start)

        return asyncio.run(run())


def compare(measures: dict[str, Callable[[int], float]], num_prompts: int, repeats: int) -> None:
    """Print each measure's median rate, and its ratio to the first one's in the same turn."""
    names = list(measures)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(repeats):
        for name in reversed(names) if turn % 2 else names:
            rates[name].append(measures[name](num_prompts))
    for name in names:
        ratios = [rate / first for rate, first in zip(rates[name], rates[names[0]], strict=True)]
        print(
            f"{num_prompts:7,}  {name:14}{statistics.median(rates[name]):10,.0f}"
            f"{statistics.median(ratios):7.3f}  ({min(ratios):.3f} to {max(ratios):.3f})",
            flush=True,
        )


def run(args: argparse.Namespace) -> None:
    with connect(args) as (client, http_address):
        rates = Rates(args, client, http_address)
        over_http = {name: partial(rates.http, api) for name, api in HTTP_APIS.items()}
        over_grpc = {"bench": rates.bench, "generate_batch": rates.batch}
        model = rates.model
        print(f"{model.name} on {model.device_name}, {rates.concurrency} at once, {rates.options}")
        print("prompts  interface       tokens/s  ratio  (lowest to highest)")
        for measure in (over_http | over_grpc).values():
            measure(rates.concurrency)  # Warms the server up.
        for num_prompts in args.prompts:
            compare(over_http, num_prompts, args.repeats)
            compare(over_grpc, num_prompts, args.repeats)


def main() -> None:
    parser = CommandParser(description=__doc__)
    add = parser.add_argument
    add("--prompts", type=int, nargs="+", default=[10, 10_000], help="default: 10 10000")
    add("--input-tokens", type=int, default=32, help="tokens a prompt (default: 32)")
    add("--concurrency", type=int, help="default: that of generate_batch")
    add("--repeats", type=int, default=3, help="runs of each, for the median (default: 3)")
    add_request_options(parser, {"max_tokens": 64, "temperature": 0.0})
    try:
        run(parser.parse_args(sys.argv[1:]))
    except SetupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
