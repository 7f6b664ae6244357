"""Measures one router process against a scripted replica, through each API.

The replica emits tokens at a set rate and this process reads every stream. The router's CPU time
for a token gives the rate that one core could carry, also on a machine too busy to reach it.
"""

import argparse
import asyncio
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import aiohttp
import grpc
import psutil
import uvloop
from http_streams import HTTP_APIS
from tokenizers import Tokenizer

from longstride.client.inference import AsyncClient, RequestError
from longstride.config import Config
from longstride.hub import locate, tokenizer_fingerprint
from longstride.router import service
from longstride.rpc.channels import PROTOCOL_VERSION, SERVER_OPTIONS
from longstride.supervisor.ports import free_port
from longstride.v1 import scheduler_pb2_grpc
from longstride.v1.job_pb2 import FINISH_LENGTH, Replica, Run
from longstride.v1.scheduler_pb2 import Submissions, Update, Updates

PROMPT = "Tell me about speculative decoding."


class ScriptedReplica(scheduler_pb2_grpc.SchedulerServicer):
    """Waits for all streams, then gives each of them this file's tokens, a run a round."""

    def __init__(self, options: argparse.Namespace) -> None:
        folder = locate(options.model, None)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        text = tokenizer.encode(Path(__file__).read_text(), add_special_tokens=False).ids
        self._tokens = text * (options.tokens // len(text) + 1)
        self._replica = Replica(
            max_model_len=2**20,
            vocab_size=tokenizer.get_vocab_size(),
            protocol_version=PROTOCOL_VERSION,
            tokenizer_fingerprint=tokenizer_fingerprint(folder),
        )
        self._options = options

    def Serve(self, messages: Iterator[Submissions], _: object) -> Iterator[Updates]:
        yield Updates(replica=self._replica)
        waiting: list[int] = []
        for message in messages:
            prompts = (prompt for each in message.submissions for prompt in each.prompts)
            waiting += [choice.id for prompt in prompts for choice in prompt.choices]
            if len(waiting) == self._options.streams:
                yield from self._rounds(waiting)
                waiting = []

    def _rounds(self, jobs: list[int]) -> Iterator[Updates]:
        options, start = self._options, time.monotonic()
        for sent in range(0, options.tokens, options.run):
            time.sleep(max(0, start + sent * len(jobs) / options.rate - time.monotonic()))
            end = min(sent + options.run, options.tokens)
            run = Run(token_ids=self._tokens[sent:end])
            if end == options.tokens:
                run.finish = FINISH_LENGTH
            yield Updates(updates=[Update(id=job, run=run) for job in jobs])


def run_replica(address: str, options: argparse.Namespace) -> None:
    server = grpc.server(ThreadPoolExecutor(2), options=SERVER_OPTIONS)
    scheduler_pb2_grpc.add_SchedulerServicer_to_server(ScriptedReplica(options), server)
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


async def read_grpc(client: AsyncClient, text: str, max_tokens: int) -> tuple[int, int]:
    """The tokens and the chunks of one stream."""
    stream = client.stream([{"role": "user", "content": text}], max_tokens=max_tokens)
    counts = [len(chunk.token_ids) async for chunk in stream]
    return sum(counts), len(counts)


async def measure(config: Config, router: psutil.Process, options: argparse.Namespace) -> None:
    url, connector = f"http://{config.host}:{config.port}", aiohttp.TCPConnector(limit=0)
    async with (
        AsyncClient(f"{config.host}:{config.grpc_port}") as client,
        aiohttp.ClientSession(url, connector=connector) as session,
    ):
        await wait_until_serving(client, router)
        print(
            "api        tokens/s  tokens a chunk  router CPU us a token  tokens/s a core (derived)"
        )
        readers = {"gRPC": partial(read_grpc, client)}
        readers |= {name: partial(api.read, session) for name, api in HTTP_APIS.items()}
        for api, read in readers.items():
            start, cpu = time.monotonic(), sum(router.cpu_times()[:2])
            streams = (read(PROMPT, max_tokens=options.tokens) for _ in range(options.streams))
            counts = await asyncio.gather(*streams)
            seconds, cpu = time.monotonic() - start, sum(router.cpu_times()[:2]) - cpu
            tokens, chunks = map(sum, zip(*counts, strict=True))
            print(
                f"{api:9}{tokens / seconds:10,.0f}{tokens / chunks:16.2f}"
                f"{cpu / tokens * 1e6:23.1f}{tokens / cpu:17,.0f}"
            )


async def wait_until_serving(client: AsyncClient, router: psutil.Process) -> None:
    while router.status() != psutil.STATUS_ZOMBIE:
        with suppress(RequestError):
            await client.model()
            return
        await asyncio.sleep(0.2)
    raise SystemExit("the router did not start")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="tokenizer")
    parser.add_argument("--streams", type=int, default=256, help="concurrent streams")
    parser.add_argument("--tokens", type=int, default=1024, help="tokens a stream")
    parser.add_argument("--run", type=int, default=4, help="tokens a round in each stream")
    parser.add_argument(
        "--rate", type=float, default=25_000, help="tokens/s that the replica emits"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/scheduler"
        config = Config(
            options.model, port=free_port(), grpc_port=free_port(), scheduler_address=address
        )
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=run_replica, args=(address, options), daemon=True).start()
        router = spawn.Process(target=service.run, args=(config,), daemon=True)
        router.start()
        uvloop.run(measure(config, psutil.Process(router.pid), options))
        router.terminate()
        router.join()


if __name__ == "__main__":
    main()
