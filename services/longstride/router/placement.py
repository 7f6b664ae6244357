"""Keeps one output's job running on some replica until it ends.

All that depends on the text stays in the Output. A replica rebuilds the rest, such as grammar state
and penalties, from the job and the tokens so far.

A job may be what brings its replicas down, but everything beside it loses them too. So a job that
loses two in a row is a suspect, suspects are tried in turn, and only one that is on trial alone is
charged for a further loss.
"""

import asyncio
import time
from functools import partial
from typing import Protocol

from longstride.router import metrics
from longstride.router.errors import ApiError, internal, overloaded, unavailable
from longstride.router.output import Output
from longstride.router.replicas import Replicas, choose
from longstride.router.scheduler_stream import SchedulerStream
from longstride.v1.scheduler_pb2 import Update

SUSPECT_LOSSES, MAX_LOSSES = 2, 4
CLEARING_ROUNDS = 4  # A job that emits in this many rounds is cleared of its losses so far.
RETRY_SECONDS = 0.25


class Owner(Protocol):
    id: int

    def advance(self, index: int) -> None: ...

    def fail(self, error: ApiError) -> None: ...


class Placement:
    def __init__(
        self, owner: Owner, index: int, output: Output, replicas: Replicas, patience: float
    ) -> None:
        self.call_id, self.output = owner.id, output
        self.stream: SchedulerStream | None = None  # The last that was tried.
        self.weights: str | None = None  # Fixed by the first token.
        self.losses = 0
        self._owner, self._index = owner, index
        self._replicas, self._patience = replicas, patience
        self._job_id = 0
        self._rounds = 0  # in which the current replica has given tokens
        self._charges = 0  # losses since it was last cleared
        self._in_company = False  # on trial beside other suspects
        self._full: set[SchedulerStream] = set()
        self._deadline = 0.0
        self._cancelled = False
        self._retry: asyncio.TimerHandle | None = None

    def place(self, reason: str = "") -> None:
        """A new job is refused at once if no replica takes it. One that lost its replica waits."""
        if self._cancelled:
            return
        fitting = [stream for stream in self._replicas.ready if self._fits(stream)]
        if free := [stream for stream in fitting if stream not in self._full]:
            prepared = self.output.prepared
            self.stream = choose(free, prepared.job.cache_salt, prepared.prompt)
            self.output.restart()
            self._job_id, self._rounds = self.stream.submit(self), 0
        elif not self.losses:
            busy = overloaded(f"every replica is full: {reason}")
            self._owner.fail(busy if fitting else unavailable("no replica is ready"))
        elif time.monotonic() >= self._deadline:
            message = f"the replica was lost, and none with its weights took over: {reason}"
            self._owner.fail(unavailable(message))
        else:
            self._full.clear()
            self._retry = asyncio.get_running_loop().call_later(RETRY_SECONDS, self.place, reason)

    def cancel(self) -> None:
        self._cancelled = True
        if self._retry:
            self._retry.cancel()
        if self.stream:
            self.stream.cancel(self._job_id)
        self._replicas.suspects.leave(self)

    def update(self, update: Update) -> None:
        assert self.stream
        if update.busy:
            self._full.add(self.stream)
            if self._rounds or self.stream.state != "ready":
                return self.lost(update.run.error)
            return self.place(update.run.error)
        try:
            self.output.add(update)
        except ApiError as error:
            return self._owner.fail(error)
        except Exception as error:  # This runs in the loop that serves every call.
            return self._owner.fail(internal(error))
        if self._rounds < CLEARING_ROUNDS and update.run.token_ids:
            self._rounds += 1
            if self._rounds == 1:
                if self.weights is None:
                    self.weights = self.stream.replica.weights_fingerprint
                metrics.FAILOVERS.inc(self.losses > 0)
            elif self._rounds == CLEARING_ROUNDS:
                self._charges, self._in_company = 0, False
                self._replicas.suspects.leave(self)
        self._owner.advance(self._index)

    def lost(self, reason: str) -> None:
        if self._cancelled:  # Another choice of the call failed on the same loss.
            return
        self.losses += 1
        self._charges += not self._in_company
        if self._charges == MAX_LOSSES:
            message = f"the request lost {MAX_LOSSES} replicas in turn: {reason}"
            return self._owner.fail(unavailable(message))
        self._deadline = time.monotonic() + self._patience
        if self._charges < SUSPECT_LOSSES:
            self.place(reason)
        else:
            self._replicas.suspects.join(self, self.call_id, partial(self._stand_trial, reason))

    def _stand_trial(self, reason: str, alone: bool) -> None:
        self._in_company = not alone
        self.place(reason)

    def _fits(self, stream: SchedulerStream) -> bool:
        prepared, replica = self.output.prepared, stream.replica
        length = max(len(prepared.prompt) + prepared.max_tokens, len(prepared.job.prediction))
        same = self.weights in (None, replica.weights_fingerprint)
        return same and length <= replica.max_model_len
