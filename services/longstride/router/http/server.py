"""The HTTP face of the router: OpenAI's API, health and metrics."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic_core import to_json

from longstride.router import limits
from longstride.router.api.openai_requests import Body, ChatBody, CompletionBody
from longstride.router.api.openai_responses import Completion, Json
from longstride.router.call import Call
from longstride.router.errors import ApiError, unauthorized
from longstride.router.http.body import read_body
from longstride.router.http.errors import error_body, error_response
from longstride.router.http.port import Connection
from longstride.router.metrics import metrics_page
from longstride.router.pacing import in_slices
from longstride.router.record import ID_HEADER, Record
from longstride.router.router import Router
from longstride.rpc.secret import Keys

COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions.
WHOLE_BYTES = 2**20  # A longer reply is sent while it is made, so it has no Content-Length.
_OPEN_PATHS = ("/health", "/live", "/metrics")
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def http_app(router: Router, keys: Keys) -> web.Application:
    api = _Api(router, keys)
    app = web.Application(middlewares=[api.guard])
    app.add_routes(
        [
            web.get("/health", api.health),
            web.get("/live", api.live),
            web.get("/metrics", api.metrics),
            web.get("/v1/models", api.models),
            web.get("/v1/models/{name:.+}", api.model),
            web.post("/v1/chat/completions", api.chat),
            web.post("/v1/completions", api.completions),
        ]
    )
    return app


class _Api:
    def __init__(self, router: Router, keys: Keys) -> None:
        self._router, self._keys = router, keys
        self._name = router.config.model_name
        self._created = int(time.time())

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key, and gives every error OpenAI's shape."""
        connection = _connection(request)
        probe, key = request.path in _OPEN_PATHS, request.headers.get("Authorization", "")
        try:
            with connection.serving(request):
                if not probe and not self._keys.accept(key):
                    raise unauthorized()
                return await handler(request)
        except ApiError as error:
            return error_response(error) if probe else connection.refuse(request, error)

    async def live(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def health(self, _: web.Request) -> web.Response:
        self._router.model()  # Raises the reason why requests cannot be served.
        return web.json_response({"status": "ok"})

    async def metrics(self, _: web.Request) -> web.Response:
        page = await metrics_page(self._router.config)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model()]})

    async def model(self, http: web.Request) -> web.Response:
        self._check_model(http.match_info["name"])
        return web.json_response(self._model())

    async def chat(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, ChatBody, None)

    async def completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, CompletionBody, COMPLETION_MAX_TOKENS)

    def _model(self) -> Json:
        return {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "longstride",
            "max_model_len": self._router.model().max_model_len,
        }

    def _check_model(self, name: str) -> None:
        if name not in ("", self._name):
            message = f"this server has only the model {self._name!r}, not {name!r}"
            raise ApiError(StatusCode.NOT_FOUND, message, "model", "model_not_found")

    async def _generate(
        self, http: web.Request, kind: type[Body], default_max_tokens: int | None
    ) -> web.StreamResponse:
        connection = _connection(http)
        record = connection.record(http)
        reply = web.StreamResponse(headers={ID_HEADER: record.id})
        try:
            with self._router.admit(record), connection.calling():
                body = await self._body(http, kind, record)
                self._check_model(body.model)
                key = self._keys.identify(http.headers.get("Authorization", ""))
                running = self._router.call(
                    record,
                    key,
                    body.request(),
                    body.more_prompts(),
                    body.n,
                    body.stream,
                    default_max_tokens,
                    body.echo,
                )
                async with running as call:
                    completion = await self._completion(body, call, record.id)
                    if body.stream:
                        await _stream(http, reply, call, completion, body)
                    else:
                        await _whole(http, reply, call, completion)
        except ApiError as error:
            if error.status == StatusCode.DEADLINE_EXCEEDED and record.call:
                connection.abort()  # The caller does not read, so no error would reach it.
            if not reply.prepared:
                return error_response(error, record)
            await _break_off(connection, reply, error)
        except ConnectionError:
            connection.abort()  # The caller has left.
        return reply

    async def _body(self, http: web.Request, kind: type[Body], record: Record) -> Body:
        data = await read_body(http, partial(self._router.hold, record))
        _connection(http).watch()
        return await self._router.parse(record, kind.parse, data)

    async def _completion(self, body: Body, call: Call, request_id: str) -> Completion:
        arguments = body, self._name, [output.prepared for output in call.outputs], request_id
        if body.echo:
            return await asyncio.to_thread(Completion, *arguments)
        return Completion(*arguments)


def _connection(http: web.Request) -> Connection:
    return cast(Connection, http.protocol)


async def _whole(
    http: web.Request, reply: web.StreamResponse, call: Call, completion: Completion
) -> None:
    await call.finished()
    outputs = ((output.read() for _ in range(len(output.unread))) for output in call.outputs)
    reply.content_type, unsent = "application/json", bytearray()
    async for parts in in_slices(completion.whole(outputs)):
        unsent += b"".join(parts)
        if len(unsent) > WHOLE_BYTES:
            await reply.prepare(http)
            await reply.write(unsent)
            unsent = bytearray()
    if not reply.prepared:
        reply.content_length = len(unsent)
        await reply.prepare(http)
    await reply.write_eof(bytes(unsent))  # Here, so that the request is open until it is read.


async def _stream(
    http: web.Request, reply: web.StreamResponse, call: Call, completion: Completion, body: Body
) -> None:
    async for responses in call.stream():
        if not reply.prepared:  # Not earlier, so that a job that fails at once gets its status.
            reply.headers.update(_EVENT_HEADERS)
            await reply.prepare(http)
            await reply.write(b"".join(map(_event, completion.opening())))
        if len(responses) == 1:  # As in most rounds, which slicing would only slow down.
            await reply.write(_event(completion.chunk(*responses[0])))
            continue
        async for events in in_slices(_event(completion.chunk(*each)) for each in responses):
            await reply.write(b"".join(events))
    usage = _event(completion.usage_chunk()) if body.stream_options.include_usage else b""
    await reply.write_eof(usage + b"data: [DONE]\n\n")


async def _break_off(connection: Connection, reply: web.StreamResponse, error: ApiError) -> None:
    """Ends a reply that has begun: a stream with an error event, any other without its end."""
    if reply.content_type == "text/event-stream":
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(limits.SEND_SECONDS):
                return await reply.write_eof(_event(error_body(error)))
    connection.abort()


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)  # Some readers split at U+2028.
