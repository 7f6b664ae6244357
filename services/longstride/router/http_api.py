"""The HTTP face of the router: OpenAI's API, health and metrics."""

import asyncio
import time
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic_core import to_json

from longstride.router import limits
from longstride.router.call import Call
from longstride.router.errors import ApiError, unauthorized
from longstride.router.limits import MAX_REQUEST_BYTES
from longstride.router.metrics import metrics_page
from longstride.router.openai_requests import Body, ChatBody, CompletionBody
from longstride.router.openai_responses import Completion, Json
from longstride.router.record import ID_HEADER, Record
from longstride.router.router import Router
from longstride.rpc.secret import Keys
from longstride.v1.inference_pb2 import GenerateRequest

COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions.
_OPEN_PATHS = ("/health", "/live", "/metrics")
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def http_app(router: Router, keys: Keys) -> web.Application:
    api = _Api(router, keys)
    app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[api.guard])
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
        key, record = request.headers.get("Authorization", ""), None
        try:
            if request.path not in _OPEN_PATHS and not self._keys.accept(key):
                with (record := self._record(request)).tracking():
                    raise unauthorized()
            return await handler(request)
        except ApiError as error:
            return _error_response(error, record)
        except web.HTTPClientError as error:
            message = f"{error.reason}: {request.method} {request.raw_path}"
            body = _error(ApiError(StatusCode.NOT_FOUND, message))
            return web.json_response(body, status=error.status)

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

    def _record(self, http: web.Request) -> Record:
        return Record("http", http.headers.get(ID_HEADER, ""), self._router.config.request_log)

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
        record = self._record(http)
        events = web.StreamResponse(headers=_EVENT_HEADERS | {ID_HEADER: record.id})
        try:
            with self._router.admit(record):
                body, request = await asyncio.to_thread(_parse, kind, await _read(http))
                self._check_model(body.model)
                key = self._keys.identify(http.headers.get("Authorization", ""))
                running = self._router.call(
                    record,
                    key,
                    request,
                    body.more_prompts(),
                    body.n,
                    body.stream,
                    default_max_tokens,
                )
                async with running as call:
                    jobs = [output.prepared for output in call.outputs]
                    completion = Completion(body, self._name, jobs, record.id)
                    if not body.stream:
                        return await _whole(http, call, completion, record.id)
                    await _stream(http, events, call, completion, body)
        except ApiError as error:
            if error.status == StatusCode.DEADLINE_EXCEEDED and record.call and http.transport:
                http.transport.abort()  # The caller does not read, so no error would reach it.
            if not events.prepared:
                return _error_response(error, record)
            with suppress(ConnectionError):
                await events.write_eof(_event(_error(error)))
        except ConnectionError:
            pass  # The caller has left.
        return events


async def _read(http: web.Request) -> bytes:
    try:
        return await asyncio.wait_for(http.read(), limits.SEND_SECONDS)
    except TimeoutError:
        message = f"the body must arrive within {limits.SEND_SECONDS:g} s"
        raise ApiError(StatusCode.DEADLINE_EXCEEDED, message) from None
    except web.HTTPRequestEntityTooLarge:
        message = f"the body may have at most {MAX_REQUEST_BYTES} bytes"
        raise ApiError(StatusCode.RESOURCE_EXHAUSTED, message) from None


def _parse(kind: type[Body], data: bytes) -> tuple[Body, GenerateRequest]:
    body = kind.parse(data)
    return body, body.request()


async def _whole(
    http: web.Request, call: Call, completion: Completion, request_id: str
) -> web.Response:
    await call.finished()
    responses = (output.read() for output in call.outputs)
    body = await asyncio.to_thread(lambda: to_json(completion.whole(responses)))
    response = web.Response(body=body, content_type="application/json")
    response.headers[ID_HEADER] = request_id
    await response.prepare(http)  # Here, so that the request stays open until it has been read.
    await response.write_eof()
    return response


async def _stream(
    http: web.Request, events: web.StreamResponse, call: Call, completion: Completion, body: Body
) -> None:
    async for responses in call.stream():
        if not events.prepared:  # Not earlier, so that a job that fails at once gets its status.
            await events.prepare(http)
            await events.write(b"".join(map(_event, completion.opening())))
        await events.write(b"".join([_event(completion.chunk(*each)) for each in responses]))
    usage = _event(completion.whole([])) if body.stream_options.include_usage else b""
    await events.write_eof(usage + b"data: [DONE]\n\n")


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)  # Some readers split at U+2028.


def _error(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    details = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


def _error_response(error: ApiError, record: Record | None = None) -> web.Response:
    status = error.http_status
    headers = _ERROR_HEADERS.get(status, {}) | ({ID_HEADER: record.id} if record else {})
    return web.json_response(_error(error), status=status, headers=headers)
