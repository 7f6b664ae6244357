"""Weight updates: the workers stage them while serving, and commit once no request is running."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from longstride.errors import SetupError
from longstride.scheduler.loop import POLL_SECONDS, SchedulerLoop
from longstride.scheduler.workers import Workers
from longstride.v1 import admin_pb2_grpc
from longstride.v1.admin_pb2 import UpdateWeightsRequest, UpdateWeightsResponse
from longstride.v1.worker_pb2 import Done, WeightReply, WeightStep

log = logging.getLogger(__name__)

SILENT_SECONDS = 300  # after which an upload is dropped, so that others get their turn


class Admin(admin_pb2_grpc.AdminServicer):
    engine: SchedulerLoop | None = None  # set once the replica serves

    def __init__(self, workers: Workers, announce: Callable[[], None]) -> None:
        """`announce` tells the routers that the replica has changed."""
        self._workers, self._announce = workers, announce

    async def UpdateWeights(
        self, _: object, context: grpc.aio.ServicerContext
    ) -> UpdateWeightsResponse:
        if self.engine is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the replica is still starting")
        assert self.engine
        try:
            async with self.engine.turn:
                with ExitStack() as cleanup:
                    return await self._update(self.engine, context, cleanup)
        except SetupError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            raise
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details() or "a worker failed")
            raise

    async def _update(
        self, engine: SchedulerLoop, context: grpc.aio.ServicerContext, cleanup: ExitStack
    ) -> UpdateWeightsResponse:
        def open_call(worker: str) -> Any:
            call = self._workers.weights[worker].Replace()
            cleanup.callback(call.cancel)  # The worker then drops what it has staged.
            return call

        request = await _read(context)
        owner = "drafter" if request.drafter else "target"
        drafts = bool(self._workers.draft and engine.core.replica.drafter)
        if request.drafter and not drafts:
            raise SetupError("this server has no draft model running")
        call = open_call(owner)
        await _upload(request, context, call)
        # A head borrows the target's embedding and head, so it takes part in the target's update.
        borrower = open_call("drafter") if drafts and not request.drafter else None
        reply = await _ask(call, WeightStep(end=Done()))
        while reply.HasField("lent"):
            if borrower:
                await _ask(borrower, WeightStep(lent=reply.lent))
            reply = await call.read()
        if not reply.tensors:
            raise SetupError("the update holds none of the model's tensors")

        engine.core.admitting = False
        cleanup.callback(_resume, engine)
        while not engine.core.drained:
            await asyncio.sleep(POLL_SECONDS)
        engine.core.pool.flush()
        commit = asyncio.create_task(_commit(call, borrower))
        try:
            await asyncio.shield(commit)
        finally:
            # It is too late to cancel: no round may see half of the new weights.
            committed = await commit
            if not request.drafter:
                engine.set_weights(committed.weights_fingerprint)
                self._announce()
            log.info("replaced %d of the %s's tensors", reply.tensors, owner)
        return UpdateWeightsResponse(tensors=reply.tensors)


async def _read(context: grpc.aio.ServicerContext) -> UpdateWeightsRequest:
    try:
        request = await asyncio.wait_for(context.read(), SILENT_SECONDS)
    except TimeoutError:
        raise SetupError(f"the upload was silent for {SILENT_SECONDS} s") from None
    except DecodeError:
        raise SetupError("the upload is not valid protobuf") from None
    if request is grpc.aio.EOF or not request.WhichOneof("kind"):
        raise SetupError("the upload is incomplete: give a folder, or tensors and then `end`")
    return request


async def _upload(
    request: UpdateWeightsRequest, context: grpc.aio.ServicerContext, call: Any
) -> None:
    if request.HasField("folder"):
        await _ask(call, WeightStep(folder=request.folder))
        return
    while request.HasField("tensor"):
        await _ask(call, WeightStep(tensor=request.tensor))
        request = await _read(context)
    if request.HasField("folder"):
        raise SetupError("an update is a folder or tensors, not both")


async def _ask(call: Any, step: WeightStep) -> WeightReply:
    with suppress(asyncio.InvalidStateError):  # The call has ended, and reading says why.
        await call.write(step)
    return await call.read()


async def _commit(call: Any, borrower: Any) -> WeightReply:
    reply = await _ask(call, WeightStep(commit=Done()))
    if borrower:
        with suppress(grpc.aio.AioRpcError):  # Decoding goes on without a drafter that has died.
            await _ask(borrower, WeightStep(commit=Done()))
    return reply


def _resume(engine: SchedulerLoop) -> None:
    engine.core.admitting = True
    engine.dispatch()
