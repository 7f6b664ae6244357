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

from longstride.client.inference import AsyncClient, RequestError, Trust
from longstride.errors import SetupError
from longstride.prompts.reading import ChatPrompt
from longstride.rpc.json_text import dumps
from longstride.rpc.messages import Prompt
from longstride.rpc.secret import bearer

log = logging.getLogger(__name__)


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
_JSON = {"Content-Type": "application/json"}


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
        data = dumps(body).encode()
        sent, arrivals = time.perf_counter(), []
        try:
            async with session.post(path, data=data, headers=_JSON) as response:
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
    send: Send, prompts: Sequence[Prompt | ChatPrompt], options: dict[str, Any], users: int
) -> list[Timing]:
    """Each user takes the next prompt as soon as its last answer ends. In the prompts' order."""
    turn = asyncio.Semaphore(users)

    async def request(prompt: Prompt | ChatPrompt) -> Timing:
        async with turn:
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
    """A prompt's own options and template variables prevail over those for all prompts."""
    merged, name = options | chat.options, "chat_template_kwargs"
    if name in chat.options and isinstance(options.get(name), dict):
        merged[name] = options[name] | chat.options[name]
    try:
        return await send(chat.messages, merged)
    except (RequestError, SetupError):
        if chat.place:
            log.error("the prompt at %s was not answered", chat.place)
        raise
