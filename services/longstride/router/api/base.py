"""The interface between an HTTP API and the HTTP server.

An API owns its wire format: routes, request bodies, events, whole responses and error bodies. The
server owns the rest: key checks, size and time limits, status codes, logging and cancellation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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


def sse_event(data: Json) -> bytes:
    """Encode a server-sent event. To name the event, put an `event:` line before the result."""
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)  # Some readers split at U+2028.
