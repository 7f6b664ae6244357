"""The gRPC face of the router."""

from functools import partial

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from longstride.router.errors import ApiError, unauthorized
from longstride.router.limits import MAX_REQUEST_BYTES
from longstride.router.record import ID_HEADER, Record
from longstride.router.router import Router
from longstride.rpc.channels import SERVER_OPTIONS
from longstride.rpc.secret import AsyncGuard, Keys
from longstride.v1 import inference_pb2_grpc
from longstride.v1.inference_pb2 import GenerateRequest, GetModelRequest, Model

INFERENCE = "longstride.v1.Inference"
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    # By default gRPC cancels part of a burst of over 1,000 calls, before the router can answer.
    "grpc.server.max_pending_requests": 2**15,
    "grpc.server.max_pending_requests_hard_limit": 2**15,
}


def _record(router: Router, context: grpc.aio.ServicerContext) -> Record:
    given = dict(context.invocation_metadata()).get(ID_HEADER, "")
    record = Record("grpc", given, router.config.request_log)
    context.set_trailing_metadata(((ID_HEADER, record.id),))
    return record


async def _refuse(router: Router, _: object, context: grpc.aio.ServicerContext) -> None:
    try:
        with _record(router, context).tracking():
            raise unauthorized()
    except ApiError as error:
        await context.abort(error.status, str(error))


class _Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, router: Router, keys: Keys) -> None:
        self._router, self._keys = router, keys

    async def Generate(self, request: GenerateRequest, context: grpc.aio.ServicerContext) -> None:
        # gRPC cancels this task when the caller leaves or its deadline passes.
        record = _record(self._router, context)
        key = self._keys.identify(dict(context.invocation_metadata()).get("authorization", ""))
        unsent_id = record.id
        try:
            with self._router.admit(record):
                async with self._router.call(record, key, request) as call:
                    async for responses in call.stream():
                        if unsent_id:
                            responses[0][1].request_id, unsent_id = unsent_id, ""
                        for _, response in responses:
                            await context.write(response)
        except ApiError as error:
            await context.abort(error.status, str(error))
        except grpc.aio.InternalError:
            pass  # The caller left during a write.

    async def GetModel(self, _: GetModelRequest, context: grpc.aio.ServicerContext) -> Model:
        try:
            return self._router.model()
        except ApiError as error:
            await context.abort(error.status, str(error))
            raise


def grpc_server(router: Router, keys: Keys, checks: health.aio.HealthServicer) -> grpc.aio.Server:
    server = grpc.aio.server(
        interceptors=[AsyncGuard(keys, partial(_refuse, router))],
        options=list((dict(SERVER_OPTIONS) | _OPTIONS).items()),
    )
    inference_pb2_grpc.add_InferenceServicer_to_server(_Inference(router, keys), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    services = [INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    return server
