"""Sends a call's outputs or an error over HTTP, in the bytes that the request's API writes."""

from aiohttp import web

from longstride.router.api.base import HttpApi, ResponseWriter
from longstride.router.call import Call
from longstride.router.errors import ApiError
from longstride.router.request_log import ID_HEADER, RequestRecord
from longstride.router.time_slices import in_slices

# A longer whole response is sent while it is being made, so it has no Content-Length.
MAX_BUFFERED_BYTES = 2**20
EVENT_STREAM = "text/event-stream"
_STREAM_HEADERS = {
    "Content-Type": f"{EVENT_STREAM}; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


async def send_stream(
    request: web.Request, response: web.StreamResponse, call: Call, writer: ResponseWriter
) -> None:
    """Send a call's outputs as server-sent events while they are generated."""
    async for parts in call.stream():
        if not response.prepared:  # Not earlier, so that a job that fails at once gets its status.
            response.headers.update(_STREAM_HEADERS)
            await response.prepare(request)
            await response.write(writer.opening_events())
        if len(parts) == 1:  # Most rounds have one part, and slicing would only slow them down.
            await response.write(writer.events(*parts[0]))
            continue
        async for events in in_slices(writer.events(*part) for part in parts):
            await response.write(b"".join(events))
    await response.write_eof(writer.closing_events())


async def send_whole(
    request: web.Request, response: web.StreamResponse, call: Call, writer: ResponseWriter
) -> None:
    """Wait for a call's outputs to finish, and send them as one JSON body."""
    await call.wait_until_finished()
    outputs = ((output.read() for _ in range(len(output.unread))) for output in call.outputs)
    response.content_type, unsent = "application/json", bytearray()
    async for pieces in in_slices(writer.whole(outputs)):
        unsent += b"".join(pieces)
        if len(unsent) > MAX_BUFFERED_BYTES:
            await response.prepare(request)
            await response.write(unsent)
            unsent = bytearray()
    if not response.prepared:
        response.content_length = len(unsent)
        await response.prepare(request)
    # Not left to aiohttp, so that the request counts as open until the caller has read it.
    await response.write_eof(bytes(unsent))


def error_response(
    api: HttpApi, error: ApiError, record: RequestRecord | None = None
) -> web.Response:
    status = error.http_status
    headers = _ERROR_HEADERS.get(status, {}) | ({ID_HEADER: record.id} if record else {})
    return web.json_response(api.error_body(error), status=status, headers=headers)
