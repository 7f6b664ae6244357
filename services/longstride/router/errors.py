"""The error that a caller of either API sees."""

import logging
import traceback
from typing import Any

from grpc import StatusCode
from pydantic_core import from_json

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.NOT_FOUND: 404,
    StatusCode.DEADLINE_EXCEEDED: 408,
    StatusCode.RESOURCE_EXHAUSTED: 413,
    StatusCode.INTERNAL: 500,
    StatusCode.UNAVAILABLE: 503,
}
_OVERLOADED = "rate_limit_exceeded"


class ApiError(Exception):
    """`param` names the field at fault, and `code` is OpenAI's name for the error."""

    def __init__(
        self, status: StatusCode, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        # A message may quote the caller, and gRPC drops a status of more than 8 KB.
        super().__init__(message[:600])
        self.status, self.param, self.code = status, param, code
        self.http_status = 429 if code == _OVERLOADED else _HTTP_STATUS[status]


def invalid(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(StatusCode.INVALID_ARGUMENT, f"{param} {problem}", param, code)


def unavailable(message: str) -> ApiError:
    return ApiError(StatusCode.UNAVAILABLE, message)


def overloaded(message: str) -> ApiError:
    return ApiError(StatusCode.RESOURCE_EXHAUSTED, message, code=_OVERLOADED)


def unauthorized() -> ApiError:
    message = "the API key is missing or wrong: send `Authorization: Bearer KEY`"
    return ApiError(StatusCode.UNAUTHENTICATED, message, code="invalid_api_key")


def internal(error: Exception) -> ApiError:
    """Logs a fault of the router's own, without its message, which could quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logging.getLogger(__name__).error("a call failed with %s:\n%s", type(error).__name__, frames)
    return ApiError(StatusCode.INTERNAL, "the router failed; its log has the cause")


def json_object(param: str, text: str | bytes) -> dict[str, Any]:
    """Parses a field that holds a JSON object."""
    try:
        value = from_json(text, allow_inf_nan=False)  # Limits nesting, unlike `json`.
    except ValueError as error:
        raise invalid(param, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid(param, "must be a JSON object")
    return value
