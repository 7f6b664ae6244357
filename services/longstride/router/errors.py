"""The error that a caller of any API sees, and a constructor for each common cause."""

import logging
import traceback
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from grpc import StatusCode

from longstride.rpc import json_text
from longstride.v1.inference_pb2 import GenerateRequest

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.UNIMPLEMENTED: 404,
    StatusCode.DEADLINE_EXCEEDED: 408,
    StatusCode.RESOURCE_EXHAUSTED: 413,
    StatusCode.INTERNAL: 500,
    StatusCode.UNAVAILABLE: 503,
}
CONTEXT_EXCEEDED = "context_length_exceeded"
_OVERLOADED_CODE = "rate_limit_exceeded"
# Only these field names are logged, since an unknown field's name is the caller's own text.
_LOGGABLE_FIELDS = {
    *GenerateRequest.DESCRIPTOR.fields_by_name,
    *("body", "model", "n", "stream", "stream_options", "echo", "max_completion_tokens"),
    *("response_format", "top_logprobs", "structured_outputs", "tokens"),
}


class ApiError(Exception):
    """A failure that is reported to the caller. Each API writes it in its own shape.

    `param` names the field at fault, and `code` is OpenAI's name for the error. The message goes
    to the caller, and may quote the request. `reason` goes to the log, and never quotes it.
    """

    def __init__(
        self,
        status: StatusCode,
        message: str,
        param: str | None = None,
        code: str | None = None,
        *,
        reason: str | None = None,
    ) -> None:
        super().__init__(message[:600])  # gRPC drops a status of more than 8 KB.
        self.status, self.param, self.code = status, param and param[:200], code
        self.reason = reason or (code or status.name.lower()).replace("_", " ")
        self.http_status = 429 if code == _OVERLOADED_CODE else _HTTP_STATUS[status]


def invalid(
    param: str, problem: str, code: str | None = None, *, reason: str = "is not valid"
) -> ApiError:
    """Report a bad field. `problem` may quote the request, so the log gets `reason` instead."""
    field, nested, _ = param.partition(".")
    name = field if field in _LOGGABLE_FIELDS else "a field"
    reason = f"{'a part of ' if nested else ''}{name} {reason}"
    message = f"{param[:200]} {problem}"
    return ApiError(StatusCode.INVALID_ARGUMENT, message, param, code, reason=reason)


def refused(param: str, rule: str, given: object = None) -> ApiError:
    """Report that a field's value, `given`, breaks `rule`. Only `rule` is logged.

    So `rule` must not quote the request.
    """
    if isinstance(given, str):
        given = repr(given[:100])
    return invalid(param, rule if given is None else f"{rule}, not {given}", reason=rule)


def unsupported(param: str, advice: str = "") -> ApiError:
    """Report a field that would change the output and cannot be followed."""
    problem = f"is not supported: {advice}" if advice else "is not supported"
    return invalid(param, problem, "unsupported_parameter", reason="is not supported")


def too_long(param: str, problem: str, context: int) -> ApiError:
    """Report a context overflow in OpenAI's words, which make clients shorten a conversation."""
    message = f"This model's maximum context length is {context} tokens. However, {param} {problem}"
    reason = f"{param} exceeds the context"
    return ApiError(StatusCode.INVALID_ARGUMENT, message, param, CONTEXT_EXCEEDED, reason=reason)


def unavailable(message: str) -> ApiError:
    """Report that no replica can serve. `message` is logged, so it must not quote the request."""
    return ApiError(StatusCode.UNAVAILABLE, message, reason=message)


def overloaded(message: str) -> ApiError:
    """Report that a limit is reached. `message` is logged, so it must not quote the request."""
    return ApiError(StatusCode.RESOURCE_EXHAUSTED, message, code=_OVERLOADED_CODE, reason=message)


def unauthorized() -> ApiError:
    reason = "the API key is missing or wrong"
    message = f"{reason}: send `Authorization: Bearer KEY`"
    return ApiError(StatusCode.UNAUTHENTICATED, message, code="invalid_api_key", reason=reason)


def internal(error: Exception) -> ApiError:
    """Log and report a bug in the router, without its message, which could quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logging.getLogger(__name__).error("a call failed with %s:\n%s", type(error).__name__, frames)
    reason = f"the router failed with {type(error).__name__}"
    return ApiError(StatusCode.INTERNAL, "the router failed; its log has the cause", reason=reason)


def json_object(
    param: str, text: str | bytes, long_number: Callable[[Decimal], Any] = float
) -> dict[str, Any]:
    """Parse a field that holds a JSON object. `long_number` is as in `json_text.loads`."""
    try:
        value = json_text.loads(text.encode() if isinstance(text, str) else text, long_number)
    except json_text.JsonTooLarge as error:
        raise refused(param, str(error)) from None
    except ValueError as error:
        raise invalid(param, f"is not valid JSON: {error}", reason="is not valid JSON") from None
    if not isinstance(value, dict):
        raise refused(param, "must be a JSON object")
    return value
