"""The gRPC face of the router."""

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from longstride.router.errors import ApiError
from longstride.router.limits import MAX_REQUEST_BYTES
from longstride.router.metrics import track_call
from longstride.router.router import Router
from longstride.rpc.channels import SERVER_OPTIONS
from longstride.v1 import inference_pb2_grpc
from longstride.v1.inference_pb2 import GenerateRequest, GetModelRequest, Model

INFERENCE = "longstride.v1.Inference"


class _Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: GenerateRequest, context: grpc.aio.ServicerContext) -> None:
        # gRPC cancels this task when the caller leaves or its deadline passes.
        try:
            with track_call("grpc"):
                async with self._router.call([request]) as call:
                    async for responses in call.stream():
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


def grpc_server(router: Router, checks: health.aio.HealthServicer) -> grpc.aio.Server:
    options = dict(SERVER_OPTIONS) | {"grpc.max_receive_message_length": MAX_REQUEST_BYTES}
    server = grpc.aio.server(options=list(options.items()))
    inference_pb2_grpc.add_InferenceServicer_to_server(_Inference(router), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    services = [INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    return server
