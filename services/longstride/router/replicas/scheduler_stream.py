"""The router's gRPC stream to one replica's scheduler: jobs go out, and their tokens come back."""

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
from longstride.rpc.auth import Metadata
from longstride.rpc.channels import CHANNEL_OPTIONS, PROTOCOL_VERSION
from longstride.rpc.tasks import first_completed
from longstride.v1.job_pb2 import Replica
from longstride.v1.scheduler_pb2 import Prompt, Submission, Submissions, Update, Updates
from longstride.v1.scheduler_pb2_grpc import SchedulerStub

log = logging.getLogger(__name__)

STATES = ("ready", "draining", "down", "refused")
RETRY_SECONDS = 0.2  # Between attempts to connect.
CHECK_SECONDS = 1.0  # Between liveness checks.
CHECK_TIMEOUT_SECONDS = 5.0  # A scheduler that takes longer to answer one is frozen.
CHECK_TIMEOUT_STEPS = 5
MESSAGE_BYTES = 2**22  # Once a message is larger than this, further calls go in the next one.
CHOICE_BYTES = 1024  # A choice counts as this many bytes of prompt, which take as long to handle.


class Listener(Protocol):
    """The part of a Placement that the stream uses."""

    call_id: int
    output: Output
    weights_fingerprint: str | None  # If set, only these weights may continue the output.

    def on_update(self, update: Update) -> None: ...

    def on_replica_lost(self, reason: str) -> None: ...


class SchedulerStream:
    """Carries all of this router's jobs on one replica. `on_change` reports a new `state`."""

    def __init__(self, address: str, on_change: Callable[[], None]) -> None:
        self.address = address
        self.state = "down"  # One of STATES.
        self.paused = False  # A ready replica that is paused takes jobs, but makes them wait.
        self.replica = Replica()  # The scheduler's description of its replica.
        self.listeners: dict[int, Listener] = {}  # By job id.
        self._on_change = on_change
        self._other_routers_load = 0
        self._job_ids = itertools.count(1)
        self._unsent: dict[int, Listener] = {}
        self._cancelled_ids: list[int] = []
        self._has_unsent = asyncio.Event()

    @property
    def load(self) -> int:
        """The number of jobs on the replica.

        This router's jobs are counted at once, so that a burst spreads before it is reported.
        """
        return self._other_routers_load + len(self.listeners)

    def submit(self, listener: Listener) -> int:
        """Queue a job and return its id. Jobs of one event loop iteration share a message."""
        job_id = next(self._job_ids)
        self.listeners[job_id] = self._unsent[job_id] = listener
        self._has_unsent.set()
        return job_id

    def cancel(self, job_id: int) -> None:
        """Stop a job, or do nothing if it has ended."""
        if self.listeners.pop(job_id, None) and not self._unsent.pop(job_id, None):
            self._cancelled_ids.append(job_id)
            self._has_unsent.set()

    async def run(self, tokenizer_fingerprint: str, secret: Metadata) -> None:
        """Keep a stream open whenever the replica is alive, until cancelled."""
        async with grpc.aio.insecure_channel(self.address, CHANNEL_OPTIONS) as channel:
            stub, health = SchedulerStub(channel), HealthStub(channel)
            while True:
                if not await _check_frozen(health):
                    call = stub.Serve(metadata=secret, wait_for_ready=True)
                    sender = asyncio.create_task(self._send(call))
                    try:
                        receiver = self._receive(call, tokenizer_fingerprint)
                        self._on_closed(
                            *await first_completed(receiver, _wait_until_frozen(health))
                        )
                    finally:
                        sender.cancel()
                        call.cancel()
                await asyncio.sleep(CHECK_SECONDS if self.state == "refused" else RETRY_SECONDS)

    def _set_state(self, state: str, reason: str = "") -> None:
        if state != self.state:
            self.state = state
            level, why = (logging.WARNING, f": {reason}") if reason else (logging.INFO, "")
            log.log(level, "the replica at %s is %s%s", self.address, state, why)
            self._on_change()

    def _on_closed(self, state: str, reason: str) -> None:
        """Tell every job on the stream that it has lost its replica."""
        self._set_state(state, reason)
        listeners, self.listeners, self._unsent, self._cancelled_ids = self.listeners, {}, {}, []
        self._has_unsent.clear()
        for listener in listeners.values():
            listener.on_replica_lost(reason)

    async def _receive(
        self, call: grpc.aio.StreamStreamCall, tokenizer_fingerprint: str
    ) -> tuple[str, str]:
        """Deliver updates until the stream ends. Return the replica's new state and the reason."""
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                if message.HasField("replica"):
                    if problem := _mismatch(message.replica, tokenizer_fingerprint):
                        return "refused", problem
                    self.replica = message.replica
                self.paused = message.paused
                draining = message.draining or self.state == "draining"
                self._set_state("draining" if draining else "ready")
                self._deliver(message)
            return "down", "it closed the stream"
        except grpc.aio.AioRpcError as error:
            refused = error.code() == grpc.StatusCode.UNAUTHENTICATED
            return "refused" if refused else "down", error.details() or error.code().name

    def _deliver(self, message: Updates) -> None:
        for update in message.updates:
            find = self.listeners.pop if update.run.finish else self.listeners.get
            if listener := find(update.id, None):
                listener.on_update(update)
        self._other_routers_load = max(0, message.load - len(self.listeners))

    async def _send(self, call: grpc.aio.StreamStreamCall) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # `_receive` gets the cause.
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                await call.write(self._next_message())

    def _next_message(self) -> Submissions:
        """Pack cancellations and unsent jobs, with each call's settings and each prompt once."""
        message, size = Submissions(cancelled=self._cancelled_ids), 0
        self._cancelled_ids = []
        calls: dict[int, Submission] = {}
        prompts: dict[int, Prompt] = {}  # By the identity of their PreparedPrompt.
        for job_id, listener in list(self._unsent.items()):
            output, prepared = listener.output, listener.output.prepared
            if listener.call_id not in calls:
                if size > MESSAGE_BYTES:
                    self._has_unsent.set()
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
                weights_fingerprint=listener.weights_fingerprint,
            )
            size += CHOICE_BYTES + 4 * len(output.token_ids)
            del self._unsent[job_id]
        return message


def _mismatch(replica: Replica, tokenizer_fingerprint: str) -> str:
    """Return why the replica cannot serve this router, or "" if it can."""
    if replica.protocol_version != PROTOCOL_VERSION:
        return f"its protocol version is {replica.protocol_version}, not {PROTOCOL_VERSION}"
    if replica.tokenizer_fingerprint != tokenizer_fingerprint:
        return f"its tokenizer is {replica.tokenizer_fingerprint!r}, not {tokenizer_fingerprint!r}"
    return ""


async def _check_frozen(health: HealthStub) -> str:
    """Return why the replica counts as frozen, or "". Any other failure shows on the stream."""
    return await first_completed(_check_liveness(health), _time_out())


async def _check_liveness(health: HealthStub) -> str:
    try:
        reply = await health.Check(HealthCheckRequest(service="liveness"))
    except grpc.aio.AioRpcError:
        return ""
    return "its liveness check fails" if reply.status == HealthCheckResponse.NOT_SERVING else ""


async def _time_out() -> str:
    """Sleep in steps, so that a pause of the router itself uses up only one of them."""
    for _ in range(CHECK_TIMEOUT_STEPS):
        await asyncio.sleep(CHECK_TIMEOUT_SECONDS / CHECK_TIMEOUT_STEPS)
    return f"it did not answer for {CHECK_TIMEOUT_SECONDS:g} s"


async def _wait_until_frozen(health: HealthStub) -> tuple[str, str]:
    """Check the replica until it freezes. Return its new state and the reason."""
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        if reason := await _check_frozen(health):
            return "down", reason
