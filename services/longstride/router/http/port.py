"""The HTTP port: accepts connections within their limit, and notices when a caller disconnects."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from grpc import StatusCode

from longstride.router.api.base import HttpApi
from longstride.router.connection_limit import ConnectionLimit
from longstride.router.errors import ApiError, internal
from longstride.router.http.responses import error_response
from longstride.router.request_log import RequestRecord

log = logging.getLogger(__name__)

BACKLOG = 4096
DEFER_ACCEPT_SECONDS = 60  # The kernel keeps a connection that has sent nothing for this long.
# A full port closes a connection once it has been idle for this long. A TLS handshake is idle time.
GRACE_SECONDS, TLS_GRACE_SECONDS = 0.2, 1.0
RETRY_SECONDS = 0.01


def open_listeners(host: str, port: int) -> list[socket.socket]:
    """Return a listening socket for each address of `host`."""
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    sockets = []
    for family, *_, address in set(found):
        sockets.append(listener := socket.create_server(address, family=family, backlog=BACKLOG))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, DEFER_ACCEPT_SECONDS)
        listener.setblocking(False)
    return sockets


class HttpPort:
    """Replaces the event loop's own server, which would accept until no file descriptor is left."""

    def __init__(
        self,
        server: web.Server,
        default_api: HttpApi,
        tls: ssl.SSLContext | None,
        log_requests: bool,
    ) -> None:
        self.server, self.tls, self.log_requests = server, tls, log_requests
        self.default_api = default_api  # Writes the errors that arise outside any route.
        self.limit = ConnectionLimit("HTTP")
        self.connections: set[Connection] = set()
        self.idle_since: dict[Connection, float] = {}  # The longest idle comes first.

    async def accept(self, listener: socket.socket) -> None:
        """Accept connections until cancelled."""
        while True:
            await self._make_room()
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(1)
            else:
                self.connections.add(connection := Connection(self, accepted))
                self.idle_since[connection] = time.monotonic()

    def close(self) -> None:
        for connection in list(self.connections):
            connection.abort()

    async def _make_room(self) -> None:
        """Wait until one more connection fits, closing the longest idle ones if need be."""
        grace = TLS_GRACE_SECONDS if self.tls else GRACE_SECONDS
        while len(self.connections) >= self.limit.max_open:
            oldest = next(iter(self.idle_since), None)
            if oldest and time.monotonic() - self.idle_since[oldest] >= grace:
                oldest.abort()
            else:
                await asyncio.sleep(RETRY_SECONDS)


class Connection(web.RequestHandler):
    """Extends aiohttp's protocol for one connection. Losing the connection cancels its request."""

    def __init__(self, port: HttpPort, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(port.server, loop=loop, access_log=None, auto_decompress=False)  # type: ignore[arg-type]
        self._port = port
        self._request: web.BaseRequest | None = None
        self._watches_for_disconnect = False
        # aiohttp drops its own reference to the transport before that has closed.
        self._open_transport: asyncio.Transport | None = None
        self._opening = loop.create_task(self._open(accepted))

    def abort(self) -> None:
        """Close the connection at once, even if the caller does not read."""
        self._unregister()
        self._opening.cancel()
        if self._open_transport:
            self._open_transport.abort()

    @contextmanager
    def handling(self, request: web.BaseRequest) -> Iterator[None]:
        """Keep the connection from counting as idle during the block."""
        self._request = request
        self._port.idle_since.pop(self, None)
        try:
            self._check_chunks()
            yield
        finally:
            self._request, self._watches_for_disconnect = None, False
            if self in self._port.connections:
                self._port.idle_since[self] = time.monotonic()

    def running_call(self) -> AbstractContextManager[None]:
        """Count the connection as busy during the block, or refuse the call if too many are."""
        return self._port.limit.running_call(self)

    def watch_for_disconnect(self) -> None:
        """Make sure that a disconnect is noticed. Call this once the body has been read."""
        self._watches_for_disconnect = True
        if not self.transport or self.transport.is_closing():
            self.abort()
        elif not self.transport.is_reading():
            # Pipelined requests fill the buffer, and the EOF would be stuck behind them.
            self.close()  # Drops them, and closes after this response; a client sends them again.
            self.transport.resume_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._open_transport = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._check_chunks()
        if self._watches_for_disconnect:
            self.watch_for_disconnect()

    def eof_received(self) -> None:
        if self._request:  # Closing would wait until the caller has read what was written.
            self.abort()

    def connection_lost(self, error: BaseException | None) -> None:
        self._unregister()
        self._open_transport = None
        super().connection_lost(error)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Answer malformed HTTP or a failed handler. aiohttp would log prompts and keys here."""
        if isinstance(exc, HttpProcessingError):
            reason = "the request is not valid HTTP"
            error = ApiError(StatusCode.INVALID_ARGUMENT, f"{reason}: {message}", reason=reason)
        else:
            error = internal(exc if isinstance(exc, Exception) else TimeoutError())
        response = self.refuse(request, self._port.default_api, error)
        response.force_close()
        return response

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        """Give the default API's shape to errors that come before any route, such as 417."""
        if isinstance(resp, web.HTTPException):
            resp = self.refuse_for_aiohttp(request, self._port.default_api, resp)
        if not resp.prepared and len(self._port.connections) > self._port.limit.max_busy:
            resp.force_close()
        if self._messages:  # From Python 3.12, pipelined requests would run without yielding.
            await asyncio.sleep(0)
        return await super().finish_response(request, resp, start_time)

    def new_record(self, request: web.BaseRequest) -> RequestRecord:
        return RequestRecord("http", request.headers, self._port.log_requests)

    def refuse(self, request: web.BaseRequest, api: HttpApi, error: ApiError) -> web.Response:
        """Count, log and answer a request that failed without being admitted."""
        record = self.new_record(request)
        record.fail(error)
        return error_response(api, error, record)

    def refuse_for_aiohttp(
        self, request: web.BaseRequest, api: HttpApi, refusal: web.HTTPException
    ) -> web.Response:
        """Count, log and answer one of aiohttp's own errors, such as 404 or 405."""
        message = f"{refusal.reason}: {request.method} {request.raw_path}"
        error = ApiError(StatusCode.NOT_FOUND, message, reason=refusal.reason.lower())
        error.http_status = refusal.status
        response = self.refuse(request, api, error)
        if isinstance(refusal, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = refusal.headers["Allow"]
        return response

    async def _open(self, accepted: socket.socket) -> None:
        loop, tls = asyncio.get_running_loop(), self._port.tls
        try:
            await loop.connect_accepted_socket(lambda: self, accepted, ssl=tls)
        except OSError:  # The TLS handshake failed.
            self._unregister()

    def _unregister(self) -> None:
        self._port.connections.discard(self)
        self._port.idle_since.pop(self, None)

    def _check_chunks(self) -> None:
        """Fail a body that has malformed chunks.

        aiohttp queues that error as if it were the next request, and leaves the body waiting.
        """
        request, queued = self._request, self._messages
        malformed = queued and not isinstance(queued[0][0], RawRequestMessage)
        if malformed and request and not request.content.is_eof():
            request.content.set_exception(web.RequestPayloadError())
            request.content.feed_eof()  # Or aiohttp would read on, and log the exception.
            self.close()
