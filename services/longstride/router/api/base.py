"""The interface between an HTTP API and the HTTP server.

An API owns its wire format: routes, request bodies, events, whole responses and error bodies. The
server owns the rest: key checks, size and time limits, status codes, logging and cancellation.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from grpc import StatusCode
from pydantic_core import to_json

from longstride.router.call import CallSpec
from longstride.router.errors import ApiError
from longstride.router.jobs import PreparedPrompt
from longstride.router.router import Router
from longstride.v1.inference_pb2 import GenerateResponse

Json = dict[str, Any]


class ResponseWriter(ABC):
    """Turns the outputs of one call into the bytes of one HTTP response.

    The server calls `start`, and then either `whole` or, for a stream, the four event methods.
    Those return any number of server-sent events, or b"" for none. All methods run on the event
    loop that serves every caller, so each must be quick.
    """

    @abstractmethod
    async def start(self, request_id: str, prompts: Sequence[PreparedPrompt]) -> None:
        """Take the call's tokenized prompts. Slow preparation belongs here, in a thread."""

    @abstractmethod
    def opening_events(self) -> bytes:
        """Return the events that come before the first output."""

    @abstractmethod
    def events(self, index: int, response: GenerateResponse) -> bytes:
        """Return the events for the next part of an output.

        Choice `c` of prompt `p` has the index `p * num_choices + c`.
        """

    @abstractmethod
    def closing_events(self) -> bytes:
        """Return the events that end the stream after every output has finished."""

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes:
        """Return the events that end a stream that fails after it has begun."""

    @abstractmethod
    def whole(self, outputs: Iterable[Iterable[GenerateResponse]]) -> Iterator[bytes]:
        """Yield the JSON of a response that is not streamed, given each finished output's parts.

        Other calls run between two yields, so a long response must come in many pieces.
        """


class PromptWriter(ResponseWriter):
    """Answers a call of no choices, which only has its prompt tokenized and is never streamed."""

    @abstractmethod
    def describe(self, prompt: PreparedPrompt) -> Json:
        """Return the response's body. This runs in a thread."""

    async def start(self, request_id: str, prompts: Sequence[PreparedPrompt]) -> None:
        self._body = await asyncio.to_thread(lambda: to_json(self.describe(prompts[0])))

    def whole(self, outputs: Iterable[Iterable[GenerateResponse]]) -> Iterator[bytes]:
        yield self._body

    def opening_events(self) -> bytes:
        return b""

    def events(self, index: int, response: GenerateResponse) -> bytes:
        return b""

    def closing_events(self) -> bytes:
        return b""

    def error_events(self, error: ApiError) -> bytes:
        return b""


@dataclass(frozen=True)
class GetRoute:
    """A route without a body. `answer` gets the path's variables, such as `name` in `/a/{name}`."""

    path: str
    answer: Callable[[Mapping[str, str]], Json]


@dataclass(frozen=True)
class PostRoute:
    """A route that runs a call. `parse` gets the body, and runs in a thread if that is large."""

    path: str
    parse: Callable[[bytes], tuple[CallSpec, ResponseWriter]]


class HttpApi(ABC):
    """One HTTP API. The router makes one instance of each class in `registry.HTTP_APIS`.

    To refuse a request, a route raises ApiError.
    """

    def __init__(self, router: Router) -> None:
        self.router = router
        self.model_name = router.config.model_name

    @abstractmethod
    def routes(self) -> Sequence[GetRoute | PostRoute]: ...

    @abstractmethod
    def authorization(self, headers: Mapping[str, str]) -> str:
        """Return the caller's API key in the form "Bearer KEY", or "" if it sent none."""

    @abstractmethod
    def error_body(self, error: ApiError) -> Json:
        """Return the JSON that reports an error. The server sets the status and the headers."""

    def check_model(self, name: str) -> None:
        """Refuse a request that names another model."""
        if name and name not in self.router.config.model_names:
            message = f"this server has only the model {self.model_name!r}, not {name!r}"
            raise ApiError(StatusCode.NOT_FOUND, message, "model", "model_not_found")


def sse_event(data: Json) -> bytes:
    """Encode a server-sent event. To name the event, put an `event:` line before the result."""
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)  # Some readers split at U+2028.


def merge_responses(responses: Sequence[GenerateResponse]) -> GenerateResponse:
    """Merge the parts of a finished output, leaving out its log-probabilities."""
    merged = GenerateResponse(
        text="".join(response.text for response in responses),
        reasoning_content="".join(response.reasoning_content for response in responses),
        finish_reason=responses[-1].finish_reason,
        stop_string=responses[-1].stop_string,
        usage=responses[-1].usage,
    )
    for response in responses:
        merged.token_ids.extend(response.token_ids)
    parts = (part for response in responses for part in response.tool_calls)
    for index, group in groupby(parts, lambda part: part.index):
        call = list(group)
        arguments = "".join(part.arguments for part in call)
        merged.tool_calls.add(index=index, id=call[0].id, name=call[0].name, arguments=arguments)
    return merged
