"""A weight update: the workers stage it while serving, and commit once no request is running."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from longstride.errors import SetupError
from longstride.scheduler.loop import POLL_SECONDS, SchedulerLoop
from longstride.scheduler.request import Request
from longstride.scheduler.updates import OwnHead, send_step
from longstride.scheduler.workers import Workers
from longstride.v1.admin_pb2 import UpdateWeightsRequest, UpdateWeightsResponse
from longstride.v1.worker_pb2 import Done, WeightReply, WeightStep

log = logging.getLogger(__name__)

# An upload that is silent for this long is dropped, so that it cannot block other updates.
UPLOAD_TIMEOUT_SECONDS = 300


async def update_weights(
    loop: SchedulerLoop,
    workers: Workers,
    announce: Callable[[], None],
    context: grpc.aio.ServicerContext,
    cleanup: ExitStack,
) -> UpdateWeightsResponse:
    """Stage the upload in the workers, wait for the started requests to end, and commit."""

    def open_call(worker: str) -> Any:
        call = workers.weights_stubs[worker].Replace()
        cleanup.callback(call.cancel)  # The worker then drops what it has staged.
        return call

    request = await _read_request(context)
    if not request.abort:
        await _refuse_if_frozen(loop, context)
    updated = "drafter" if request.drafter else "target"
    has_draft_model = bool(workers.draft and loop.scheduler.replica.drafter)
    if request.drafter and not has_draft_model:
        raise SetupError("this server has no draft model running")
    call = open_call(updated)
    # A draft model uses the target's embedding and LM head, so it joins the target's update.
    drafter_call = open_call("drafter") if has_draft_model and not request.drafter else None
    own_head = OwnHead() if request.drafter else workers.own_head
    head_tensors = await _upload(request, context, call, own_head, drafter_call)
    reply = await send_step(call, WeightStep(end=Done()))
    while reply.HasField("target_table"):
        if drafter_call:
            await send_step(drafter_call, WeightStep(target_table=reply.target_table))
        reply = await call.read()
    if not (tensors := reply.tensors + head_tensors):
        raise SetupError("the update holds none of the model's tensors")

    loop.updating = True
    cleanup.callback(_resume_admission, loop)
    if request.abort:
        loop.abort(has_begun)
    while not loop.scheduler.drained:
        await _refuse_if_frozen(loop, context)
        await asyncio.sleep(POLL_SECONDS)
    loop.scheduler.pool.flush()
    commit = asyncio.create_task(_commit(call, drafter_call))
    try:
        await asyncio.shield(commit)
    finally:
        # It is too late to cancel: no round may see half of the new weights.
        committed, reached_drafter = await commit
        if own_head.is_served and request.folder:
            own_head.missed_folder = "" if reached_drafter else request.folder
        if not request.drafter:
            loop.set_weights(committed.weights_fingerprint)
            announce()
        log.info("replaced %d of the %s's tensors", tensors, updated)
    version = loop.scheduler.replica.weights_fingerprint
    return UpdateWeightsResponse(tensors=tensors, weights_version=version)


def has_begun(request: Request) -> bool:
    """Return whether a request is tied to the present weights, by running here or elsewhere."""
    return request.started or bool(request.output)


async def _refuse_if_frozen(loop: SchedulerLoop, context: grpc.aio.ServicerContext) -> None:
    if loop.at_rest and not loop.scheduler.drained:
        await context.abort(
            grpc.StatusCode.FAILED_PRECONDITION,
            "the pause holds requests that began on the old weights: abort them, or resume",
        )


async def _read_request(context: grpc.aio.ServicerContext) -> UpdateWeightsRequest:
    try:
        request = await asyncio.wait_for(context.read(), UPLOAD_TIMEOUT_SECONDS)
    except TimeoutError:
        raise SetupError(f"the upload was silent for {UPLOAD_TIMEOUT_SECONDS} s") from None
    except DecodeError:
        raise SetupError("the upload is not valid protobuf") from None
    if request is grpc.aio.EOF or not request.WhichOneof("kind"):
        raise SetupError("the upload is incomplete: give a folder, or tensors and then `end`")
    return request


async def _upload(
    request: UpdateWeightsRequest,
    context: grpc.aio.ServicerContext,
    call: Any,
    own_head: OwnHead,
    drafter_call: Any,
) -> int:
    """Relay a folder's name, or the tensors up to `end`, to the workers that stage them.

    What belongs to `own_head` goes to `drafter_call`. Return the number of those tensors.
    """
    updates_head = False
    if request.HasField("folder"):
        await send_step(call, WeightStep(folder=request.folder))
        if updates_head := bool(own_head.is_served and drafter_call):
            await send_step(drafter_call, WeightStep(folder=request.folder))
    while request.HasField("tensor"):
        is_head = own_head.holds(request.tensor)
        if is_head and not drafter_call:
            raise SetupError("the draft worker is not running, so the MTP head cannot be updated")
        updates_head |= is_head
        await send_step(drafter_call if is_head else call, WeightStep(tensor=request.tensor))
        request = await _read_request(context)
        if request.HasField("folder"):
            raise SetupError("an update is a folder or tensors, not both")
    return (await send_step(drafter_call, WeightStep(end=Done()))).tensors if updates_head else 0


async def _commit(call: Any, drafter_call: Any) -> tuple[WeightReply, bool]:
    """Return the reply of `call`, and whether `drafter_call` has committed too."""
    reply = await send_step(call, WeightStep(commit=Done()))
    if drafter_call:
        with suppress(grpc.aio.AioRpcError):  # Decoding goes on without a drafter that has died.
            await send_step(drafter_call, WeightStep(commit=Done()))
            return reply, True
    return reply, False


def _resume_admission(loop: SchedulerLoop) -> None:
    loop.updating = False
    loop.dispatch()
