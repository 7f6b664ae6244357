"""The router's stream to one replica's scheduler."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from longstride.router.output import Output
from longstride.rpc.channels import CHANNEL_OPTIONS, PROTOCOL_VERSION
from longstride.rpc.racing import first
from longstride.rpc.secret import Metadata
from longstride.v1.job_pb2 import Replica
from longstride.v1.scheduler_pb2 import Prompt, Submission, Submissions, Update, Updates
from longstride.v1.scheduler_pb2_grpc import SchedulerStub

log = logging.getLogger(__name__)

STATES = ("ready", "draining", "down", "refused")
RETRY_SECONDS = 0.2
CHECK_SECONDS = 1.0  # Between liveness checks.
SILENT_SECONDS = 5.0  # A scheduler that takes longer to answer one is frozen.
MESSAGE_BYTES = 2**22
CHOICE_BYTES = 1024  # A choice takes as long to handle as this much of a prompt.


class Listener(Protocol):
    call_id: int
    output: Output
    weights: str | None  # the only ones that may continue the output

    def update(self, update: Update) -> None: ...

    def lost(self, reason: str) -> None: ...


class SchedulerStream:
    def __init__(self, address: str, on_change: Callable[[], None]) -> None:
        self.address = address
        self.state = "down"
        self.replica = Replica()
        self.listeners: dict[int, Listener] = {}
        self._on_change = on_change
        self._foreign_load = 0
        self._ids = itertools.count(1)
        self._unsent: dict[int, Listener] = {}
        self._cancelled: list[int] = []
        self._has_mail = asyncio.Event()

    @property
    def load(self) -> int:
        """Counts this router's jobs at once, so that a burst spreads before any report of it."""
        return self._foreign_load + len(self.listeners)

    def submit(self, listener: Listener) -> int:
        """Returns the job's id. Jobs of one turn of the event loop share a message."""
        job_id = next(self._ids)
        self.listeners[job_id] = self._unsent[job_id] = listener
        self._has_mail.set()
        return job_id

    def cancel(self, job_id: int) -> None:
        """Does nothing for a job that has ended."""
        if self.listeners.pop(job_id, None) and not self._unsent.pop(job_id, None):
            self._cancelled.append(job_id)
            self._has_mail.set()

    async def run(self, tokenizer: str, secret: Metadata) -> None:
        """Keeps a stream open, whenever the replica lives, until cancelled."""
        async with grpc.aio.insecure_channel(self.address, CHANNEL_OPTIONS) as channel:
            stub, health = SchedulerStub(channel), HealthStub(channel)
            while True:
                if not await _frozen(health):
                    call = stub.Serve(metadata=secret, wait_for_ready=True)
                    sender = asyncio.create_task(self._send(call))
                    try:
                        self._drop(*await first(self._receive(call, tokenizer), _watch(health)))
                    finally:
                        sender.cancel()
                        call.cancel()
                await asyncio.sleep(CHECK_SECONDS if self.state == "refused" else RETRY_SECONDS)

    def _enter(self, state: str, reason: str = "") -> None:
        if state != self.state:
            self.state = state
            level, why = (logging.WARNING, f": {reason}") if reason else (logging.INFO, "")
            log.log(level, "the replica at %s is %s%s", self.address, state, why)
            self._on_change()

    def _drop(self, state: str, reason: str) -> None:
        self._enter(state, reason)
        listeners, self.listeners, self._unsent, self._cancelled = self.listeners, {}, {}, []
        self._has_mail.clear()
        for listener in listeners.values():
            listener.lost(reason)

    async def _receive(self, call: grpc.aio.StreamStreamCall, tokenizer: str) -> tuple[str, str]:
        """Reads until the stream ends. Returns the state that this leaves, and why."""
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                if message.HasField("replica"):
                    if problem := _mismatch(message.replica, tokenizer):
                        return "refused", problem
                    self.replica = message.replica
                self._enter("draining" if message.draining or self.state == "draining" else "ready")
                self._deliver(message)
            return "down", "it closed the stream"
        except grpc.aio.AioRpcError as error:
            refused = error.code() == grpc.StatusCode.UNAUTHENTICATED
            return "refused" if refused else "down", error.details() or error.code().name

    def _deliver(self, message: Updates) -> None:
        for update in message.updates:
            find = self.listeners.pop if update.run.finish else self.listeners.get
            if listener := find(update.id, None):
                listener.update(update)
        self._foreign_load = max(0, message.load - len(self.listeners))

    async def _send(self, call: grpc.aio.StreamStreamCall) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # The reader learns the cause.
            while await self._has_mail.wait():
                self._has_mail.clear()
                await call.write(self._next_message())

    def _next_message(self) -> Submissions:
        """Has each call's settings and each prompt once. Calls past its size go in the next."""
        message, size = Submissions(cancelled=self._cancelled), 0
        self._cancelled = []
        calls: dict[int, Submission] = {}
        prompts: dict[int, Prompt] = {}  # by the identity of their Prepared
        for job_id, listener in list(self._unsent.items()):
            output, prepared = listener.output, listener.output.prepared
            if listener.call_id not in calls:
                if size > MESSAGE_BYTES:
                    self._has_mail.set()
                    break
                submission = message.submissions.add(call=listener.call_id, job=prepared.job)
                calls[listener.call_id], size = submission, size + submission.ByteSize()
            if id(prepared) not in prompts:
                token_ids = prepared.prompt.tobytes()
                prompts[id(prepared)] = calls[listener.call_id].prompts.add(
                    token_ids=token_ids, max_tokens=prepared.max_tokens
                )
                size += len(token_ids)
            prompts[id(prepared)].choices.add(
                id=job_id,
                seed=output.seed,
                output=output.token_ids,
                weights_fingerprint=listener.weights,
            )
            size += CHOICE_BYTES + 4 * len(output.token_ids)
            del self._unsent[job_id]
        return message


def _mismatch(replica: Replica, tokenizer: str) -> str:
    if replica.protocol_version != PROTOCOL_VERSION:
        return f"its protocol version is {replica.protocol_version}, not {PROTOCOL_VERSION}"
    if replica.tokenizer_fingerprint != tokenizer:
        return f"its tokenizer is {replica.tokenizer_fingerprint!r}, not {tokenizer!r}"
    return ""


async def _frozen(health: HealthStub) -> str:
    """Why the replica counts as frozen, if it does. Any other failure shows on the stream."""
    try:
        reply = await health.Check(HealthCheckRequest(service="liveness"), timeout=SILENT_SECONDS)
    except grpc.aio.AioRpcError as error:
        silent = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        return f"it did not answer for {SILENT_SECONDS:g} s" if silent else ""
    return "its liveness check fails" if reply.status == HealthCheckResponse.NOT_SERVING else ""


async def _watch(health: HealthStub) -> tuple[str, str]:
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        if reason := await _frozen(health):
            return "down", reason
