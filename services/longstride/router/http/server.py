"""Routes HTTP requests to the APIs, and serves the health checks and the metrics."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from longstride.router import limits
from longstride.router.api.base import GetRoute, HttpApi, PostRoute, ResponseWriter
from longstride.router.call import CallSpec
from longstride.router.errors import ApiError, unauthorized
from longstride.router.http.body import read_body
from longstride.router.http.cors import Cors
from longstride.router.http.ignored_fields import ignored_fields_header
from longstride.router.http.port import Connection
from longstride.router.http.responses import EVENT_STREAM, error_response, send_stream, send_whole
from longstride.router.metrics import metrics_page
from longstride.router.request_log import ID_HEADER, RequestRecord
from longstride.router.router import Router
from longstride.rpc.auth import Keys

_PROBE_PATHS = ("/health", "/live", "/metrics")  # These need no key, and are not logged.


class HttpServer:
    """Builds `app`, the aiohttp application that serves `apis`. The first API is the default."""

    def __init__(self, router: Router, keys: Keys, apis: Sequence[HttpApi]) -> None:
        self.app = web.Application(middlewares=[self._guard])
        self.default_api = apis[0]
        self._router, self._keys = router, keys
        self._cors = Cors(router.config.allowed_origins)
        self._api_by_handler: dict[Handler, HttpApi] = {}
        self._api_by_path: dict[str, HttpApi] = {}
        self.app.on_response_prepare.append(self._cors.add_headers)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/live", self._live)
        self.app.router.add_get("/metrics", self._metrics)
        for api in apis:
            for route in api.routes():
                self._add_route(api, route)

    def _add_route(self, api: HttpApi, route: GetRoute | PostRoute) -> None:
        if isinstance(route, GetRoute):
            added = self.app.router.add_get(route.path, partial(self._get, route))
        else:
            added = self.app.router.add_post(route.path, partial(self._post, api, route))
        self._api_by_handler[added.handler] = self._api_by_path[route.path] = api

    def _find_api(self, request: web.Request) -> HttpApi:
        """Return the API of the request's route, or else of the longest route above its path."""
        if api := self._api_by_handler.get(request.match_info.handler):
            return api
        above = [path for path in self._api_by_path if f"{request.path}/".startswith(f"{path}/")]
        return self._api_by_path[max(above, key=len)] if above else self.default_api

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the origin and the API key, and answer errors in the shape of the route's API."""
        connection = _connection(request)
        api = self._find_api(request)
        is_probe = request.path in _PROBE_PATHS
        try:
            with connection.handling(request):
                if (preflight := self._cors.answer_preflight(request)) is not None:
                    return preflight  # A browser sends no key with a preflight.
                self._cors.check_simple_request(request)
                if not is_probe and not self._keys.accept(api.authorization(request.headers)):
                    raise unauthorized()
                return await handler(request)
        except ApiError as error:
            if is_probe:
                return error_response(api, error)
            return connection.refuse(request, api, error)
        except web.HTTPException as refusal:
            return connection.refuse_for_aiohttp(request, api, refusal)

    async def _live(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _health(self, _: web.Request) -> web.Response:
        self._router.model()  # Raises the reason why requests cannot be served.
        return web.json_response({"status": "ok"})

    async def _metrics(self, _: web.Request) -> web.Response:
        page = await metrics_page(self._router.config)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _get(self, route: GetRoute, request: web.Request) -> web.Response:
        return web.json_response(route.answer(request.match_info))

    async def _post(
        self, api: HttpApi, route: PostRoute, request: web.Request
    ) -> web.StreamResponse:
        """Take a request through the whole path that `router.py` describes."""
        connection = _connection(request)
        record = connection.new_record(request)
        response = web.StreamResponse()
        ignored_header: dict[str, str] = {}
        try:
            with self._router.admit(record), connection.running_call():
                spec, writer, ignored_header = await self._read_and_parse(request, route, record)
                record.use_id(spec.request_id)
                response.headers.update({ID_HEADER: record.id} | ignored_header)
                key_digest = self._keys.identify(api.authorization(request.headers))
                async with self._router.call(record, key_digest, spec) as call:
                    await writer.start(record.id, call.prompts)
                    send = send_stream if spec.stream else send_whole
                    await send(request, response, call, writer)
        except ApiError as error:
            if error.status == StatusCode.DEADLINE_EXCEEDED and record.call:
                connection.abort()  # The caller does not read, so no error would reach it.
            if not response.prepared:
                refusal = error_response(api, error, record)
                refusal.headers.update(ignored_header)
                return refusal
            await _end_with_error(connection, response, writer, error)
        except ConnectionError:
            connection.abort()  # The caller has disconnected.
        return response

    async def _read_and_parse(
        self, request: web.Request, route: PostRoute, record: RequestRecord
    ) -> tuple[CallSpec, ResponseWriter, dict[str, str]]:
        """Return what the route makes of the body, and the header that lists ignored fields."""

        def parse(data: bytes) -> tuple[CallSpec, ResponseWriter, dict[str, str]]:
            spec, writer = route.parse(data)  # In a thread if the body is large, like the header.
            return spec, writer, ignored_fields_header(spec.ignored_fields)

        data = await read_body(request, partial(self._router.reserve_bytes, record))
        _connection(request).watch_for_disconnect()
        return await self._router.parse(record, parse, data)


def _connection(request: web.Request) -> Connection:
    return cast(Connection, request.protocol)


async def _end_with_error(
    connection: Connection, response: web.StreamResponse, writer: ResponseWriter, error: ApiError
) -> None:
    """End a response whose status has been sent: a stream with an error, any other by aborting."""
    if response.content_type == EVENT_STREAM:
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(limits.SEND_SECONDS):
                return await response.write_eof(writer.error_events(error))
    connection.abort()
