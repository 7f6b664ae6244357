"""The admin API. Weight updates take turns, and the other calls never wait for one."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack

import grpc
from grpc.aio import ServicerContext

from longstride.errors import SetupError
from longstride.scheduler.loop import POLL_SECONDS, SchedulerLoop
from longstride.scheduler.weight_update import has_begun, update_weights
from longstride.scheduler.workers import Workers
from longstride.v1 import admin_pb2_grpc
from longstride.v1.admin_pb2 import (
    PAUSE_MODE_ABORT,
    PAUSE_MODE_WAIT,
    AbortRequest,
    AbortResponse,
    PauseMode,
    PauseRequest,
    ReplicaStatus,
    UpdateWeightsResponse,
)


class AdminService(admin_pb2_grpc.AdminServicer):
    """Serves the calls of `admin.proto`, which describes them."""

    loop: SchedulerLoop | None = None  # set once the replica serves

    def __init__(self, workers: Workers, announce: Callable[[], None]) -> None:
        """`announce` tells the routers that the replica has changed."""
        self._workers, self._announce = workers, announce

    async def UpdateWeights(self, _: object, context: ServicerContext) -> UpdateWeightsResponse:
        loop = await self._serving_loop(context)
        try:
            async with loop.maintenance_lock:
                with ExitStack() as cleanup:
                    return await update_weights(
                        loop, self._workers, self._announce, context, cleanup
                    )
        except SetupError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            raise
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details() or "a worker failed")
            raise

    async def Pause(self, request: PauseRequest, context: ServicerContext) -> ReplicaStatus:
        loop = await self._serving_loop(context)
        if request.mode not in PauseMode.values():
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"unknown mode {request.mode}")
        if loop.draining:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the replica is draining")
        loop.set_paused(True, freeze=request.mode != PAUSE_MODE_WAIT)
        if request.mode == PAUSE_MODE_ABORT:
            loop.abort(has_begun)
        self._announce()
        while loop.paused and not loop.at_rest:
            await asyncio.sleep(POLL_SECONDS)
        return _status(loop)

    async def Resume(self, _: object, context: ServicerContext) -> ReplicaStatus:
        loop = await self._serving_loop(context)
        loop.set_paused(False)
        self._announce()
        return _status(loop)

    async def Abort(self, request: AbortRequest, context: ServicerContext) -> AbortResponse:
        loop, ids = await self._serving_loop(context), set(request.request_ids)
        count = loop.abort(lambda each: request.all or each.call.job.request_id in ids)
        return AbortResponse(aborted=count)

    async def FlushCache(self, _: object, context: ServicerContext) -> ReplicaStatus:
        loop = await self._serving_loop(context)
        loop.scheduler.pool.flush()
        return _status(loop)

    async def GetStatus(self, _: object, context: ServicerContext) -> ReplicaStatus:
        return _status(await self._serving_loop(context))

    async def _serving_loop(self, context: ServicerContext) -> SchedulerLoop:
        if self.loop is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the replica is still starting")
        assert self.loop
        return self.loop


def _status(loop: SchedulerLoop) -> ReplicaStatus:
    return ReplicaStatus(
        weights_version=loop.scheduler.replica.weights_fingerprint,
        paused=loop.paused,
        draining=loop.draining,
        running=len(loop.scheduler.running),
        queued=len(loop.scheduler.queue),
    )
