"""Errors in OpenAI's shape."""

from aiohttp import web

from longstride.router.api.openai_responses import Json
from longstride.router.errors import ApiError
from longstride.router.record import ID_HEADER, Record

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    details = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


def error_response(error: ApiError, record: Record | None = None) -> web.Response:
    status = error.http_status
    headers = _HEADERS.get(status, {}) | ({ID_HEADER: record.id} if record else {})
    return web.json_response(error_body(error), status=status, headers=headers)
