"""Sends requests over gRPC or HTTP and times them at the client."""

import asyncio
import json
import logging
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from longstride.client.http import base_url, json_session
from longstride.client.inference import AsyncClient, RequestError, TlsRoots
from longstride.errors import SetupError
from longstride.prompts.reading import ChatPrompt
from longstride.rpc.json_text import dumps
from longstride.rpc.messages import Prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    """The times and token counts of one request. Times are readings of `time.perf_counter`."""

    sent_at: float
    first_chunk_at: float
    last_chunk_at: float
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    num_rounds: int


# Sends one request, given its prompt and options, and waits for the whole answer.
Send = Callable[[Prompt, dict[str, Any]], Awaitable[Timing]]


@asynccontextmanager
async def grpc_sender(
    address: str, api_key: str | None = None, tls: TlsRoots = False
) -> AsyncIterator[Send]:
    """Yield a function that times one streamed request to the gRPC API."""

    async def send(prompt: Prompt, options: dict[str, Any]) -> Timing:
        sent_at, arrival_times = time.perf_counter(), []
        async for chunk in client.stream(prompt, **options):
            arrival_times.append(time.perf_counter())
            usage = chunk.usage
        assert usage is not None
        counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        return Timing(
            sent_at, arrival_times[0], arrival_times[-1], *counts, usage.speculation.rounds
        )

    async with AsyncClient(address, api_key=api_key, tls=tls) as client:
        yield send


@asynccontextmanager
async def http_sender(
    address: str, model: str, api_key: str | None = None, tls: ssl.SSLContext | None = None
) -> AsyncIterator[Send]:
    """Yield a function that times one streamed request to the OpenAI API."""
    url = base_url(address, tls)

    async def send(prompt: Prompt, options: dict[str, Any]) -> Timing:
        is_chat = isinstance(prompt[0], dict)
        path, key = (
            ("/v1/chat/completions", "messages") if is_chat else ("/v1/completions", "prompt")
        )
        body = {"model": model, key: prompt, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        data = dumps(body).encode()
        sent_at, arrival_times = time.perf_counter(), []
        try:
            async with session.post(path, data=data) as response:
                async for event in _read_events(response):
                    if event["choices"]:
                        arrival_times.append(time.perf_counter())
                    usage = event.get("usage")
        except aiohttp.ClientError as error:
            raise SetupError(f"a request to {url} failed: {error}") from error
        assert usage is not None
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts = usage["prompt_tokens"], cached, usage["completion_tokens"]
        return Timing(
            sent_at, arrival_times[0], arrival_times[-1], *counts, usage["speculation"]["rounds"]
        )

    async with json_session(address, api_key, tls) as session:
        yield send


async def _read_events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """Yield the JSON of each server-sent event. Raise SetupError if the server reports an error."""
    if not response.ok:
        raise SetupError(f"a request failed with status {response.status}: {await response.text()}")
    async for line in response.content:
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise SetupError(f"a request failed: {event['error']['message']}")
            yield event


async def run_users(
    send: Send, prompts: Sequence[Prompt | ChatPrompt], options: dict[str, Any], num_users: int
) -> list[Timing]:
    """Run a closed loop in which each user sends the next prompt when its last answer ends.

    The timings are returned in the order of `prompts`.
    """
    free_users = asyncio.Semaphore(num_users)

    async def request(prompt: Prompt | ChatPrompt) -> Timing:
        async with free_users:
            if isinstance(prompt, ChatPrompt):
                return await _send_chat(send, prompt, options)
            return await send(prompt, options)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(request(prompt)) for prompt in prompts]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def _send_chat(send: Send, chat: ChatPrompt, options: dict[str, Any]) -> Timing:
    """Send a chat prompt. Its own options and template variables override the shared `options`."""
    merged, name = options | chat.options, "chat_template_kwargs"
    if name in chat.options and isinstance(options.get(name), dict):
        merged[name] = options[name] | chat.options[name]
    try:
        return await send(chat.messages, merged)
    except (RequestError, SetupError):
        if chat.location:
            log.error("the prompt at %s was not answered", chat.location)
        raise
