"""The scheduler's streams to its two workers."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

import grpc

from longstride.config import Config
from longstride.errors import SetupError
from longstride.hub import locate, tokenizer_fingerprint
from longstride.rpc.auth import with_service_secret
from longstride.rpc.channels import CHANNEL_OPTIONS, PROTOCOL_VERSION
from longstride.scheduler.updates import OwnHead
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import (
    DescribeRequest,
    DraftReady,
    Plan,
    RescueRequest,
)
from longstride.v1.worker_pb2_grpc import DraftWorkerStub, TargetWorkerStub, WeightsStub

log = logging.getLogger(__name__)

# A worker counts as stalled once this many plans wait to be sent to it.
MAX_UNSENT_PLANS = 1024
RESCUE_SECONDS = 2.0


class WorkerLost(Exception):
    """A worker's stream has ended. The message says whose, and why."""


class PlanStream:
    """One worker's stream. Sending never waits, so neither worker can hold up the other's plans."""

    def __init__(self, name: str, method: grpc.aio.StreamStreamMultiCallable) -> None:
        self._name = name
        self._drop_reason = ""
        self._unsent: asyncio.Queue[Plan | None] = asyncio.Queue()
        self._call = method(self._plans(), wait_for_ready=True)
        self._call.add_done_callback(lambda _: self._unsent.put_nowait(None))

    async def _plans(self) -> AsyncIterator[Plan]:
        while (plan := await self._unsent.get()) is not None:
            yield plan

    def send(self, plan: Plan) -> None:
        if self._unsent.qsize() < MAX_UNSENT_PLANS:
            self._unsent.put_nowait(plan)
        else:
            self.drop("stopped reading plans")

    def drop(self, reason: str) -> None:
        """End the stream, which makes the worker exit."""
        self._drop_reason = reason
        self._call.cancel()

    async def receive(self) -> Any:
        """Return the worker's next message, or raise WorkerLost."""
        try:
            message = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise WorkerLost(f"the {self._name} stopped: {error.details()}") from error
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not self._drop_reason or (task and task.cancelling()):
                raise
            raise WorkerLost(f"the {self._name} {self._drop_reason}") from None
        if message is grpc.aio.EOF:
            raise WorkerLost(f"the {self._name} stopped: it closed its stream")
        return message


class Workers:
    """The connections to a replica's target worker and, while it has one, its draft worker."""

    replica: Replica
    target: PlanStream
    draft: PlanStream | None = None
    _link_id = 0
    weights_stubs: dict[str, WeightsStub]  # under "target" and "drafter"

    def __init__(self) -> None:
        self.own_head = OwnHead()

    async def connect(self, config: Config, channels: AsyncExitStack) -> None:
        """Return once both workers take plans. Closing `channels` ends the streams."""

        def channel(address: str) -> grpc.aio.Channel:
            opened = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
            channels.push_async_callback(opened.close)
            return opened

        log.info("waiting for the target worker at %s", config.target_address)
        target = channel(config.target_address)
        self._target_stub = with_service_secret(TargetWorkerStub(target), config)
        self.weights_stubs = {"target": with_service_secret(WeightsStub(target), config)}
        try:
            self.replica = await self._target_stub.Describe(DescribeRequest(), wait_for_ready=True)
            self.replica.protocol_version = PROTOCOL_VERSION
            folder = await asyncio.to_thread(locate, config.model, config.revision)
            self.replica.tokenizer_fingerprint = tokenizer_fingerprint(folder)
            self.target = PlanStream("target worker", self._target_stub.Verify)
            await self.target.receive()
            self.own_head.is_served = bool(self.replica.drafter and not config.draft)
            if config.can_draft(bool(self.replica.drafter)):
                draft = channel(config.draft_address)
                self._draft_stub = with_service_secret(DraftWorkerStub(draft), config)
                self.weights_stubs["drafter"] = with_service_secret(WeightsStub(draft), config)
                log.info("waiting for the draft worker at %s", config.draft_address)
                self.attach_drafter(*await self.await_drafter())
        except grpc.aio.AioRpcError as error:
            raise SetupError(f"the target worker did not start: {error.details()}") from error
        except WorkerLost as error:
            raise SetupError(f"during start-up, {error}") from error

    async def await_drafter(self) -> tuple[PlanStream, DraftReady]:
        """Return the stream of a draft worker once it is linked to the target."""
        stream = PlanStream("draft worker", self._draft_stub.Draft)
        return stream, await stream.receive()

    def attach_drafter(self, stream: PlanStream, ready: DraftReady) -> None:
        """Send the plans from now on to this draft worker too."""
        self.draft, self._link_id = stream, ready.link_id
        log.info("the draft worker is on the %s link", ready.link)

    async def rescue(self) -> bool:
        """Cut the drafter off from the target if it holds up a round. Return whether it did."""
        try:
            reply = await self._target_stub.Rescue(RescueRequest(), timeout=RESCUE_SECONDS)
        except grpc.aio.AioRpcError:
            return False
        if reply.released and self.draft:
            self.draft.drop("has stalled")
        return bool(reply.released)

    def send(self, plan: Plan) -> None:
        # The drafter's work comes first in a round.
        if self.draft:
            plan.link_id = self._link_id
            self.draft.send(plan)
        self.target.send(plan)
