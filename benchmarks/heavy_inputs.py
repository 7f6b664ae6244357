"""Requests that are hard on a server, and a way to send them. `make chaos` uses them too."""

import asyncio
import gzip
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
import grpc

from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.v1.inference_pb2 import GenerateRequest

GRPC = "/longstride.v1.Inference/Generate"
AMBIGUOUS = "start: e\ne: e e | /[a-z ]/"


@dataclass(frozen=True)
class Heavy:
    path: str
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    # An HTTP or gRPC status, "open" when time ran out, "broken", or "dead end" for the 400 of a
    # grammar that failed while it was being served.
    status: str
    seconds: float

    @property
    def refused(self) -> bool:
        return self.status in ("400", "413", "429", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")

    @property
    def clean(self) -> bool:
        return self.refused or self.status in ("200", "OK", "open", "dead end")


def completion(**body):
    return [Heavy("/v1/completions", json.dumps({"prompt": "Hi"} | body).encode())]


def chat(**body):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | body
    return [Heavy("/v1/chat/completions", json.dumps(body).encode())]


def schema(properties):
    value = {"type": "object", "properties": properties}
    return {"type": "json_schema", "json_schema": {"schema": value}}


def heavy_inputs(
    context: int, eos: int, token: Callable[[str], int], scale: float
) -> dict[str, Callable[[], list[Heavy]]]:
    """What to send together, by name. A `scale` of 1 suits a context of 40,960 tokens.

    `token` gives the first token of a text.
    """
    rng, long = random.Random(), context * 125 // 128  # No prompt is in the cache.
    endless = {"max_tokens": context // 2, "logit_bias": {eos: -100}}

    def n(usual):
        return max(round(usual * scale), 1)

    def ids(count):
        return rng.choices(range(10, 90), k=count)

    def words(characters):
        return "".join(rng.choices("abcdefgh ", k=characters))

    def repeating(text, count):
        return {"logit_bias": {token(text): 100}, "max_tokens": min(n(count), long), "stream": True}

    def grammar(text, choices):
        return completion(grammar=text, n=min(n(choices), 128), **endless)

    return {
        "a long prompt": lambda: [completion(prompt=ids(long * 3 // 8))[0] for _ in range(n(1))],
        "long prompts x 128 choices": lambda: completion(
            prompt=[ids(long) for _ in range(n(8))], n=128, max_tokens=4
        ),
        "calls of 32 long answers": lambda: completion(n=32, **endless) * n(1),
        "8 long answers": lambda: completion(n=n(8), **endless),
        "many streams": lambda: completion(max_tokens=64, stream=True) * n(200),
        "a prediction x 1,024 choices": lambda: completion(
            prompt=["Hi"] * 8, n=128, max_tokens=1, prediction={"content": words(n(4000))}
        ),
        "a scored prompt x choices": lambda: completion(
            prompt=ids(long // 10), n=n(2), echo=True, logprobs=20, max_tokens=0
        ),
        "an echo x choices": lambda: completion(prompt=ids(long // 10), n=n(12), echo=True),
        "log-probabilities x choices": lambda: completion(n=n(12), logprobs=20, **endless),
        "integers as stop strings": lambda: completion(stop=[1] * n(2_000_000)),
        "empty lists in an ignored field": lambda: completion(metadata=[[]] * n(400_000)),
        "deep nesting": lambda: [
            Heavy("/v1/completions", b'{"metadata":' + b"[" * n(100_000) + b"]" * n(100_000) + b"}")
        ],
        "1,024 prompts and a long salt": lambda: completion(
            prompt=["Hi"] * 1024, cache_salt="s" * n(1_000_000)
        ),
        "8 over-long texts": lambda: completion(prompt=[words(n(1_500_000))] * 8),
        "an over-long message": lambda: chat(
            messages=[{"role": "user", "content": words(n(1_500_000))}]
        ),
        "many messages": lambda: chat(messages=[{"role": "user", "content": ""}] * n(500_000)),
        "many messages, by gRPC": lambda: [
            Heavy(GRPC, GenerateRequest(messages=[{}]).SerializeToString() * n(500_000))
        ],
        "many token ids, by gRPC": lambda: [
            Heavy(GRPC, GenerateRequest(token_ids=[5] * n(1_500_000)).SerializeToString())
        ],
        "a body that inflates": lambda: [
            Heavy("/v1/completions", gzip.compress(b" " * n(10**8)), {"Content-Encoding": "gzip"})
        ],
        "an ambiguous grammar x 8": lambda: grammar(AMBIGUOUS, 8),
        "ambiguous grammars, 24 calls": lambda: grammar(AMBIGUOUS, 0) * n(24),
        "a grammar without an end": lambda: grammar('root ::= "a" root', 1),
        "a counted regex": lambda: completion(regex=rf"(\w+ ?){{1,{n(300)}}}", **endless),
        "distinct schemas": lambda: [
            completion(response_format=schema({words(12): {"type": "boolean"}}))[0]
            for _ in range(n(300))
        ],
        "a large schema": lambda: completion(
            response_format=schema({f"p{i}": {"type": "string"} for i in range(n(700))})
        ),
        "broken characters": lambda: completion(**repeating("\ufffd", 4000)),
        "newlines in a reply": lambda: chat(**repeating("\n", 40_000)),
    }


def send(requests: list[Heavy], http_address: str, grpc_address: str, seconds: float):
    """Sends them all at once, and hangs up on those that are still open after `seconds`."""

    def by_grpc(request):
        with grpc.insecure_channel(grpc_address, CHANNEL_OPTIONS) as channel:
            try:
                list(channel.unary_stream(request.path)(request.body, timeout=seconds))
            except grpc.RpcError as error:
                return "open" if error.code().name == "DEADLINE_EXCEEDED" else error.code().name
        return "OK"

    async def by_http(session, request):
        headers = {"Content-Type": "application/json"} | request.headers
        url = f"http://{http_address}{request.path}"
        try:
            async with session.post(url, data=request.body, headers=headers) as reply:
                async for piece in reply.content.iter_any():
                    if b'"type":"server_error"' in piece and reply.status == 200:
                        return "broken"
                    if b"reaches a dead end" in piece:
                        return "dead end"
                return str(reply.status)
        except TimeoutError:
            return "open"
        except aiohttp.ClientError:
            return "broken"

    async def timed(session, request):
        began = time.monotonic()
        sending = asyncio.to_thread(by_grpc, request) if request.path == GRPC else None
        return Answer(await (sending or by_http(session, request)), time.monotonic() - began)

    async def together():
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(seconds)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            return await asyncio.gather(*(timed(session, request) for request in requests))

    return asyncio.run(together())
