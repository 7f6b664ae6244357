"""Sends requests over gRPC or HTTP and times them at the client."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from longstride.client import AsyncClient, Prompt, Trust
from longstride.errors import SetupError
from longstride.rpc.secret import bearer


@dataclass(frozen=True)
class Timing:
    """One request. Times are `time.perf_counter` readings."""

    sent: float
    first_chunk: float
    last_chunk: float
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    rounds: int


Send = Callable[[Prompt, dict[str, Any]], Awaitable[Timing]]


@asynccontextmanager
async def grpc_sender(
    address: str, api_key: str | None = None, tls: Trust = False
) -> AsyncIterator[Send]:
    async def send(prompt: Prompt, options: dict[str, Any]) -> Timing:
        sent, arrivals = time.perf_counter(), []
        async for chunk in client.stream(prompt, **options):
            arrivals.append(time.perf_counter())
            usage = chunk.usage
        assert usage is not None
        counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        return Timing(sent, arrivals[0], arrivals[-1], *counts, usage.speculation.rounds)

    async with AsyncClient(address, api_key=api_key, tls=tls) as client:
        yield send


@asynccontextmanager
async def http_sender(
    address: str, model: str, api_key: str | None = None, tls: ssl.SSLContext | None = None
) -> AsyncIterator[Send]:
    url = f"{'https' if tls else 'http'}://{address}"

    async def send(prompt: Prompt, options: dict[str, Any]) -> Timing:
        is_chat = isinstance(prompt[0], dict)
        path, key = (
            ("/v1/chat/completions", "messages") if is_chat else ("/v1/completions", "prompt")
        )
        body = {"model": model, key: prompt, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        sent, arrivals = time.perf_counter(), []
        try:
            async with session.post(path, json=body) as response:
                async for event in _events(response):
                    if event["choices"]:
                        arrivals.append(time.perf_counter())
                    usage = event.get("usage")
        except aiohttp.ClientError as error:
            raise SetupError(f"a request to {url} failed: {error}") from error
        assert usage is not None
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts = usage["prompt_tokens"], cached, usage["completion_tokens"]
        return Timing(sent, arrivals[0], arrivals[-1], *counts, usage["speculation"]["rounds"])

    async with aiohttp.ClientSession(
        url,
        headers=bearer(api_key),
        connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),
        timeout=aiohttp.ClientTimeout(total=None),
        read_bufsize=2**22,  # Bounds an event, which can hold a long run's logprobs.
    ) as session:
        yield send


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    if not response.ok:
        raise SetupError(f"a request failed with status {response.status}: {await response.text()}")
    async for line in response.content:
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise SetupError(f"a request failed: {event['error']['message']}")
            yield event


async def run_users(
    send: Send, prompts: list[Prompt], options: dict[str, Any], users: int
) -> list[Timing]:
    """Each user takes the next prompt as soon as its last answer ends. In the prompts' order."""
    turn = asyncio.Semaphore(users)

    async def request(prompt: Prompt) -> Timing:
        async with turn:
            return await send(prompt, options)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(request(prompt)) for prompt in prompts]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
