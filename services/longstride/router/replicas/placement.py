"""Failover: keeps one output's job running on some replica until it ends.

All state that depends on the text stays in the Output. A new replica rebuilds the rest, such as
grammar state and penalties, from the job and the tokens so far.

A job may be what crashes its replicas, but every job beside it loses them too. So a job that loses
two in a row becomes a suspect, and is retried through the SuspectQueue. A further loss counts
against it only if it was the only suspect running.
"""

import asyncio
import time
from functools import partial
from typing import Protocol

from longstride.router import metrics
from longstride.router.errors import ApiError, internal, overloaded, unavailable
from longstride.router.output import Output
from longstride.router.replicas.pool import ReplicaPool, choose_replica
from longstride.router.replicas.scheduler_stream import SchedulerStream
from longstride.v1.scheduler_pb2 import Update

SUSPECT_LOSSES = 2  # A job becomes a suspect when this many lost replicas count against it.
MAX_LOSSES = 4  # A job fails when this many do.
CLEARING_ROUNDS = 4  # Once a job has emitted in this many rounds, its earlier losses do not count.
RETRY_SECONDS = 0.25


class Owner(Protocol):
    """The part of a Call that its placements use."""

    id: int

    def on_output(self, index: int) -> None: ...

    def fail(self, error: ApiError) -> None: ...


class Placement:
    """Places the job of the output at `index` in its call, and places it again after a loss."""

    def __init__(
        self,
        owner: Owner,
        index: int,
        output: Output,
        replicas: ReplicaPool,
        failover_seconds: float,
    ) -> None:
        self.call_id, self.output = owner.id, output
        self.stream: SchedulerStream | None = None  # The replica that was tried last.
        self.weights_fingerprint: str | None = None  # Fixed by the first token.
        self.num_losses = 0
        self._owner, self._index = owner, index
        self._replicas, self._failover_seconds = replicas, failover_seconds
        self._job_id = 0
        self._num_rounds = 0  # Rounds with tokens on this replica, up to CLEARING_ROUNDS.
        self._num_counted_losses = 0  # The losses that count against the job.
        self._runs_with_other_suspects = False
        self._full_replicas: set[SchedulerStream] = set()
        self._failover_deadline = 0.0
        self._cancelled = False
        self._retry_timer: asyncio.TimerHandle | None = None

    def place(self, reason: str = "") -> None:
        """Submit the job to a replica. `reason` says why the previous replica does not have it.

        If no replica can take it, a new job fails at once, and one that lost its replica waits.
        """
        if self._cancelled:
            return
        suitable = [stream for stream in self._replicas.ready if self._can_run_on(stream)]
        if free := [stream for stream in suitable if stream not in self._full_replicas]:
            prepared = self.output.prepared
            best = [stream for stream in free if not stream.paused] or free
            self.stream = choose_replica(best, prepared.job.cache_salt, prepared.prompt)
            self.output.restart()
            self._job_id, self._num_rounds = self.stream.submit(self), 0
        elif not self.num_losses:
            busy = overloaded(f"every replica is full: {reason}")
            self._owner.fail(busy if suitable else unavailable("no replica is ready"))
        elif time.monotonic() >= self._failover_deadline:
            message = f"the replica was lost, and none with its weights took over: {reason}"
            self._owner.fail(unavailable(message))
        else:
            self._full_replicas.clear()
            loop = asyncio.get_running_loop()
            self._retry_timer = loop.call_later(RETRY_SECONDS, self.place, reason)

    def cancel(self) -> None:
        self._cancelled = True
        if self._retry_timer:
            self._retry_timer.cancel()
        if self.stream:
            self.stream.cancel(self._job_id)
        self._replicas.suspects.remove(self)

    def on_update(self, update: Update) -> None:
        """Pass a round's tokens to the output, or move the job if the replica turned it away."""
        assert self.stream
        if update.busy:
            self._full_replicas.add(self.stream)
            if self._num_rounds or self.stream.state != "ready":
                return self.on_replica_lost(update.run.error)
            return self.place(update.run.error)
        if self.weights_fingerprint is None:
            self.output.weights_version = self.stream.replica.weights_fingerprint
        try:
            self.output.add(update)
        except ApiError as error:
            return self._owner.fail(error)
        except Exception as error:  # This runs in the stream's reader, which serves every call.
            return self._owner.fail(internal(error))
        if self._num_rounds < CLEARING_ROUNDS and update.run.token_ids:
            self._num_rounds += 1
            if self._num_rounds == 1:
                self.weights_fingerprint = self.output.weights_version
                metrics.FAILOVERS.inc(self.num_losses > 0)
            elif self._num_rounds == CLEARING_ROUNDS:
                self._num_counted_losses, self._runs_with_other_suspects = 0, False
                self._replicas.suspects.remove(self)
        self._owner.on_output(self._index)

    def on_replica_lost(self, reason: str) -> None:
        """Place the job again, queue it as a suspect, or fail it, by how many it has lost."""
        if self._cancelled:  # Another choice of the call failed on the same loss.
            return
        self.num_losses += 1
        if not self._runs_with_other_suspects:
            self._num_counted_losses += 1
        if self._num_counted_losses == MAX_LOSSES:
            message = f"the request lost {MAX_LOSSES} replicas in turn: {reason}"
            return self._owner.fail(unavailable(message))
        self._failover_deadline = time.monotonic() + self._failover_seconds
        if self._num_counted_losses < SUSPECT_LOSSES:
            self.place(reason)
        else:
            self._replicas.suspects.add(self, self.call_id, partial(self._retry_as_suspect, reason))

    def _retry_as_suspect(self, reason: str, alone: bool) -> None:
        self._runs_with_other_suspects = not alone
        self.place(reason)

    def _can_run_on(self, stream: SchedulerStream) -> bool:
        prepared, replica = self.output.prepared, stream.replica
        length = max(len(prepared.prompt) + prepared.max_tokens, len(prepared.job.prediction))
        same_weights = self.weights_fingerprint in (None, replica.weights_fingerprint)
        return same_weights and length <= replica.max_model_len
