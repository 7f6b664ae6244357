"""The error that a failed gRPC call raises in the Python clients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc


class RequestError(grpc.RpcError):
    """A call failed. `str(error)` is the server's message, and `code()` is its gRPC status.

    `retryable` is True if the server was full or unavailable, so the same call may succeed later.
    """

    def __init__(
        self, code: grpc.StatusCode, details: str, request_id: str = "", overloaded: bool = False
    ) -> None:
        super().__init__(code, details)
        self.request_id = request_id
        self.retryable = overloaded or code == grpc.StatusCode.UNAVAILABLE

    def __str__(self) -> str:
        return self.details()

    def code(self) -> grpc.StatusCode:
        return self.args[0]

    def details(self) -> str:
        return self.args[1]


@contextmanager
def managed_call(call: Any) -> Iterator[Any]:
    """Raise a gRPC call's failure as a RequestError, and cancel the call when the block ends."""
    try:
        yield call
    except grpc.RpcError as error:
        code, trailers = error.code(), dict(tuple(error.trailing_metadata() or ()))
        details, request_id = error.details() or code.name, trailers.get("x-request-id", "")
        raise RequestError(code, details, request_id, "retry-after" in trailers) from None
    finally:
        call.cancel()
