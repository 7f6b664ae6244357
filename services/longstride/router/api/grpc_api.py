"""The gRPC API, `longstride.v1.Inference`, and the server that carries it.

Its messages are the router's own, so it translates nothing and is not in the HTTP registry.
"""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from longstride.router import limits
from longstride.router.api.protobuf_body import decode, decode_request
from longstride.router.call import Call, CallSpec
from longstride.router.connection_limit import ConnectionLimit
from longstride.router.errors import ApiError, refused, unauthorized
from longstride.router.request_log import ID_HEADER, RequestRecord
from longstride.router.router import Router
from longstride.rpc.auth import AsyncAuthInterceptor, Keys
from longstride.rpc.channels import SERVER_OPTIONS
from longstride.v1.inference_pb2 import GenerateRequest, GenerateResponse, GetModelRequest, Model

SERVICE_NAME = "longstride.v1.Inference"
_MAX_N = 128
_OPTIONS = {
    "grpc.max_receive_message_length": limits.MAX_REQUEST_BYTES,
    # By default gRPC cancels part of a burst of over 1,000 calls, before the router can answer.
    "grpc.server.max_pending_requests": 2**15,
    "grpc.server.max_pending_requests_hard_limit": 2**15,
    "grpc.server_handshake_timeout_ms": 10_000,  # Frees a connection that never speaks.
}


def _new_record(router: Router, context: grpc.aio.ServicerContext) -> RequestRecord:
    record = RequestRecord("grpc", dict(context.invocation_metadata()), router.config.request_log)
    context.set_trailing_metadata(((ID_HEADER, record.id),))
    return record


async def _abort(error: ApiError, record: RequestRecord, context: grpc.aio.ServicerContext) -> None:
    if error.http_status == 429:  # Its gRPC status is also that of a request that is too large.
        context.set_trailing_metadata(((ID_HEADER, record.id), ("retry-after", "1")))
    await context.abort(error.status, str(error))


async def _refuse(
    router: Router, error: ApiError, _: object, context: grpc.aio.ServicerContext
) -> None:
    """Count, log and end a request that failed without being admitted."""
    record = _new_record(router, context)
    record.fail(error)
    await _abort(error, record, context)


async def _receive(context: grpc.aio.ServicerContext) -> bytes:
    """Read the bytes of a request within the limits on its size and time."""
    try:
        async with asyncio.timeout(limits.SEND_SECONDS):
            data = await context.read()
    except TimeoutError:
        message = f"the request must arrive within {limits.SEND_SECONDS:g} s"
        raise ApiError(grpc.StatusCode.DEADLINE_EXCEEDED, message, reason=message) from None
    if data is grpc.aio.EOF:  # gRPC withholds a message that is too large, and answers it itself.
        message = f"the request has more than {limits.MAX_REQUEST_BYTES} bytes, or is missing"
        raise ApiError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, reason=message)
    return data


def _call_spec(request: GenerateRequest) -> CallSpec:
    if not 0 <= request.n <= _MAX_N:
        raise refused("n", f"must be from 1 to {_MAX_N}", request.n)
    return CallSpec(request, num_choices=request.n or 1)


async def _send(call: Call, request_id: str, context: grpc.aio.ServicerContext) -> None:
    """Write a call's responses. An output's first has the id and all that describes the prompt."""
    (prepared,) = call.prompts
    # For each output that has sent nothing yet, its first response so far.
    firsts = {index: GenerateResponse(request_id=request_id) for index in range(len(call.outputs))}
    async for responses in call.stream():
        for index, response in responses:
            if index in firsts:  # The prompt's log-probabilities come in parts, before any token.
                firsts[index].MergeFrom(response)
                if not (response.token_ids or response.finish_reason):
                    continue
                response = firsts.pop(index)
                if prepared.request.return_prompt_token_ids:
                    response.prompt_token_ids.extend(prepared.prompt)
            response.index = index
            await context.write(response)


class _InferenceService:
    def __init__(self, router: Router, keys: Keys, connections: ConnectionLimit) -> None:
        self._router, self._keys, self._connections = router, keys, connections

    def handlers(self) -> grpc.GenericRpcHandler:
        """Return the handlers. Generate takes a stream, to be admitted before it is read."""
        methods = {
            "Generate": grpc.stream_stream_rpc_method_handler(
                self._generate, None, GenerateResponse.SerializeToString
            ),
            "GetModel": grpc.unary_unary_rpc_method_handler(
                self._get_model, GetModelRequest.FromString, Model.SerializeToString
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _generate(self, _: object, context: grpc.aio.ServicerContext) -> None:
        # gRPC cancels this task when the caller leaves or its deadline passes.
        record = _new_record(self._router, context)
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        key_digest = self._keys.identify(authorization)
        try:
            with self._router.admit(record), self._connections.running_call(context.peer()):
                request = await self._router.parse(record, decode_request, await _receive(context))
                async with self._router.call(record, key_digest, _call_spec(request)) as call:
                    await _send(call, record.id, context)
        except ApiError as error:
            await _abort(error, record, context)
        except grpc.aio.InternalError:
            pass  # The caller left during a write.

    async def _get_model(
        self, request: GetModelRequest, context: grpc.aio.ServicerContext
    ) -> Model:
        try:
            return self._router.model()
        except ApiError as error:
            await _refuse(self._router, error, request, context)
            raise


class _DecodingInterceptor(grpc.aio.ServerInterceptor):
    """Refuses and logs unknown methods and bad protobuf. gRPC would give the latter UNKNOWN."""

    def __init__(self, router: Router) -> None:
        self._router = router
        unknown = ApiError(grpc.StatusCode.UNIMPLEMENTED, "no such method", reason="no such method")
        self._unknown = grpc.stream_stream_rpc_method_handler(partial(_refuse, router, unknown))

    async def intercept_service(self, proceed: Any, call: grpc.HandlerCallDetails) -> Any:
        handler = await proceed(call)
        if handler is None:
            return self._unknown
        if handler.request_deserializer is None:
            return handler

        async def decode_or_refuse(data: bytes, context: grpc.aio.ServicerContext) -> Any:
            try:
                return decode(handler.request_deserializer, data)
            except ApiError as error:
                await _refuse(self._router, error, data, context)

        async def unary_request(data: bytes, context: grpc.aio.ServicerContext) -> Any:
            method = handler.unary_unary or handler.unary_stream
            return await method(await decode_or_refuse(data, context), context)

        async def streamed_requests(
            stream: AsyncIterator[bytes], context: grpc.aio.ServicerContext
        ) -> None:
            requests = (await decode_or_refuse(data, context) async for data in stream)
            async for response in handler.stream_stream(requests, context):
                await context.write(response)

        return handler._replace(
            request_deserializer=None,
            unary_unary=unary_request,
            unary_stream=unary_request,
            stream_stream=streamed_requests,
        )


def _reflection_handlers() -> list[grpc.GenericRpcHandler]:
    """Serve reflection v1 and v1alpha, which differ only in name. grpcio has just the latter."""
    services = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    method = grpc.stream_stream_rpc_method_handler(
        reflection.aio.ReflectionServicer(services).ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return [
        grpc.method_handlers_generic_handler(name, {"ServerReflectionInfo": method})
        for name in ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)
    ]


def grpc_server(
    router: Router, keys: Keys, health_service: health.aio.HealthServicer
) -> grpc.aio.Server:
    """Build the server, with health checks and reflection. The caller adds ports and starts it."""
    connections = ConnectionLimit("gRPC")
    options = _OPTIONS | {"grpc.max_allowed_incoming_connections": connections.max_open}
    guard = AsyncAuthInterceptor(keys, partial(_refuse, router, unauthorized()))
    server = grpc.aio.server(
        handlers=[_InferenceService(router, keys, connections).handlers()],
        interceptors=[guard, _DecodingInterceptor(router)],
        options=list((dict(SERVER_OPTIONS) | options).items()),
    )
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    server.add_generic_rpc_handlers(_reflection_handlers())
    return server
