"""The HTTP port: accepts connections within their limit, and notices when a caller leaves."""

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

from longstride.router.descriptors import ConnectionLimit
from longstride.router.errors import ApiError, internal
from longstride.router.http.errors import error_response
from longstride.router.record import ID_HEADER, Record

log = logging.getLogger(__name__)

BACKLOG = 4096
SILENT_SECONDS = 60  # For so long, a connection that has sent nothing is left with the kernel.
# For so long, an idle connection keeps its place on a full port. A TLS handshake counts as idle.
GRACE_SECONDS, TLS_GRACE_SECONDS = 0.2, 1.0
RETRY_SECONDS = 0.01


def listeners(host: str, port: int) -> list[socket.socket]:
    """One for each address of `host`."""
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    sockets = []
    for family, *_, address in set(found):
        sockets.append(listener := socket.create_server(address, family=family, backlog=BACKLOG))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, SILENT_SECONDS)
        listener.setblocking(False)
    return sockets


class HttpPort:
    """Stands in for the loop's own server, which accepts until no descriptor is left."""

    def __init__(self, server: web.Server, tls: ssl.SSLContext | None, logged: bool) -> None:
        self.server, self.tls, self.logged = server, tls, logged
        self.limit = ConnectionLimit("HTTP")
        self.open: set[Connection] = set()
        self.idle: dict[Connection, float] = {}  # Since when, the longest first.

    async def accept(self, listener: socket.socket) -> None:
        """Runs until cancelled."""
        while True:
            await self._make_room()
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(1)
            else:
                self.open.add(connection := Connection(self, accepted))
                self.idle[connection] = time.monotonic()

    def close(self) -> None:
        for connection in list(self.open):
            connection.abort()

    async def _make_room(self) -> None:
        grace = TLS_GRACE_SECONDS if self.tls else GRACE_SECONDS
        while len(self.open) >= self.limit.most:
            oldest = next(iter(self.idle), None)
            if oldest and time.monotonic() - self.idle[oldest] >= grace:
                oldest.abort()
            else:
                await asyncio.sleep(RETRY_SECONDS)


class Connection(web.RequestHandler):
    """aiohttp's protocol. Losing the connection cancels its request."""

    def __init__(self, port: HttpPort, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(port.server, loop=loop, access_log=None, auto_decompress=False)  # type: ignore[arg-type]
        self._port = port
        self._request: web.BaseRequest | None = None
        self._watching = False
        self._wire: asyncio.Transport | None = None  # aiohttp drops its own before it has closed.
        self._opening = loop.create_task(self._open(accepted))

    def abort(self) -> None:
        """Closes at once, even if the caller does not read."""
        self._forget()
        self._opening.cancel()
        if self._wire:
            self._wire.abort()

    @contextmanager
    def serving(self, request: web.BaseRequest) -> Iterator[None]:
        """Keeps the connection from counting as idle."""
        self._request = request
        self._port.idle.pop(self, None)
        try:
            self._notice_bad_chunks()
            yield
        finally:
            self._request, self._watching = None, False
            if self in self._port.open:
                self._port.idle[self] = time.monotonic()

    def calling(self) -> AbstractContextManager[None]:
        return self._port.limit.calling(self)

    def watch(self) -> None:
        """For a request whose body has been read: makes sure that its caller's leaving is seen."""
        self._watching = True
        if not self.transport or self.transport.is_closing():
            self.abort()
        elif not self.transport.is_reading():
            # Pipelined requests fill the buffer, and the end would be stuck behind them.
            self.close()  # Drops them, and closes after this reply; a client then sends them again.
            self.transport.resume_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wire = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._notice_bad_chunks()
        if self._watching:
            self.watch()

    def eof_received(self) -> None:
        if self._request:  # Closing would wait until the caller has read what was written.
            self.abort()

    def connection_lost(self, error: BaseException | None) -> None:
        self._forget()
        self._wire = None
        super().connection_lost(error)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log a malformed request's bytes, which may hold a prompt or a key."""
        if isinstance(exc, HttpProcessingError):
            reason = "the request is not valid HTTP"
            error = ApiError(StatusCode.INVALID_ARGUMENT, f"{reason}: {message}", reason=reason)
        else:
            error = internal(exc if isinstance(exc, Exception) else TimeoutError())
        response = self.refuse(request, error)
        response.force_close()
        return response

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        """Gives aiohttp's own refusals, such as 404 and 405, our shape and a log line."""
        if isinstance(resp, web.HTTPException):
            message = f"{resp.reason}: {request.method} {request.raw_path}"
            error = ApiError(StatusCode.NOT_FOUND, message, reason=resp.reason.lower())
            error.http_status = resp.status
            resp = self.refuse(request, error)
        if not resp.prepared and len(self._port.open) > self._port.limit.most_busy:
            resp.force_close()
        if self._messages:  # From Python 3.12, pipelined requests would all run in one turn.
            await asyncio.sleep(0)
        return await super().finish_response(request, resp, start_time)

    def record(self, request: web.BaseRequest) -> Record:
        return Record("http", request.headers.get(ID_HEADER, ""), self._port.logged)

    def refuse(self, request: web.BaseRequest, error: ApiError) -> web.Response:
        record = self.record(request)
        record.fail(error)
        return error_response(error, record)

    async def _open(self, accepted: socket.socket) -> None:
        loop, tls = asyncio.get_running_loop(), self._port.tls
        try:
            await loop.connect_accepted_socket(lambda: self, accepted, ssl=tls)
        except OSError:  # The TLS handshake failed.
            self._forget()

    def _forget(self) -> None:
        self._port.open.discard(self)
        self._port.idle.pop(self, None)

    def _notice_bad_chunks(self) -> None:
        """aiohttp queues their error as if it were the next request, and lets the body wait."""
        request, queued = self._request, self._messages
        malformed = queued and not isinstance(queued[0][0], RawRequestMessage)
        if malformed and request and not request.content.is_eof():
            request.content.set_exception(web.RequestPayloadError())
            request.content.feed_eof()  # Or aiohttp would read on, and log the exception.
            self.close()
