"""Reads one streamed reply through each of the HTTP APIs that take a conversation."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

Event = dict[str, Any]


@dataclass(frozen=True)
class StreamedApi:
    path: str
    body: Callable[[list[dict[str, str]]], dict[str, Any]]  # given the messages
    output_tokens: Callable[[list[Event]], int]

    async def read(
        self, session: aiohttp.ClientSession, text: str, **options: Any
    ) -> tuple[int, int]:
        """Send `text` as a user's message. Return the number of tokens and of events."""
        body = self.body([{"role": "user", "content": text}]) | options | {"stream": True}
        async with session.post(self.path, json=body, raise_for_status=True) as response:
            events = [json.loads(line[6:]) async for line in response.content if line[6:7] == b"{"]
        return self.output_tokens(events), len(events)


HTTP_APIS = {
    "chat": StreamedApi(
        "/v1/chat/completions",
        lambda messages: {"messages": messages, "stream_options": {"include_usage": True}},
        lambda events: events[-1]["usage"]["completion_tokens"],
    ),
    "Responses": StreamedApi(
        "/v1/responses",
        lambda messages: {"input": messages},
        lambda events: events[-1]["response"]["usage"]["output_tokens"],
    ),
    "Messages": StreamedApi(
        "/v1/messages",
        lambda messages: {"messages": messages},
        lambda events: events[-2]["usage"]["output_tokens"],
    ),
}
