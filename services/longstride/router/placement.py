"""Keeps one output's job running on some replica until it ends.

All that depends on the text stays in the Output. A replica rebuilds the rest, such as grammar state
and penalties, from the job and the tokens so far.
"""

import asyncio
import time
from typing import Protocol

from longstride.router import metrics
from longstride.router.errors import ApiError, internal, overloaded, unavailable
from longstride.router.output import Output
from longstride.router.replicas import Replicas, choose
from longstride.router.scheduler_stream import SchedulerStream
from longstride.v1.scheduler_pb2 import Update

# A job that loses this many replicas may be what brings them down.
MAX_LOSSES = 4
RETRY_SECONDS = 0.25


class Owner(Protocol):
    def advance(self, index: int) -> None: ...

    def fail(self, error: ApiError) -> None: ...


class Placement:
    def __init__(
        self, owner: Owner, index: int, output: Output, replicas: Replicas, patience: float
    ) -> None:
        self.stream: SchedulerStream | None = None  # The last that was tried.
        self.losses = 0
        self._owner, self._index, self._output = owner, index, output
        self._replicas, self._patience = replicas, patience
        self._job_id = 0
        self._weights: str | None = None  # Fixed by the first token.
        self._emitting = False  # Whether the current replica has given a token.
        self._full: set[SchedulerStream] = set()
        self._deadline = 0.0
        self._cancelled = False
        self._retry: asyncio.TimerHandle | None = None

    def place(self, reason: str = "") -> None:
        """A new job is refused at once if no replica takes it. One that lost its replica waits."""
        fitting = [stream for stream in self._replicas.ready if self._fits(stream)]
        if free := [stream for stream in fitting if stream not in self._full]:
            prepared = self._output.prepared
            self._submit(choose(free, prepared.job.cache_salt, prepared.prompt))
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

    def update(self, update: Update) -> None:
        assert self.stream
        if update.busy:
            self._full.add(self.stream)
            if self._emitting or self.stream.state != "ready":
                return self.lost(update.run.error)
            return self.place(update.run.error)
        try:
            self._output.add(update)
        except ApiError as error:
            return self._owner.fail(error)
        except Exception as error:  # This runs in the loop that serves every call.
            return self._owner.fail(internal(error))
        if not self._emitting and update.run.token_ids:
            self._emitting = True
            if self._weights is None:
                self._weights = self.stream.replica.weights_fingerprint
            metrics.FAILOVERS.inc(self.losses > 0)
        self._owner.advance(self._index)

    def lost(self, reason: str) -> None:
        if self._cancelled:  # Another choice of the call failed on the same loss.
            return
        self.losses += 1
        if self.losses == MAX_LOSSES:
            message = f"the request lost {MAX_LOSSES} replicas in turn: {reason}"
            return self._owner.fail(unavailable(message))
        self._deadline = time.monotonic() + self._patience
        self.place(reason)

    def _fits(self, stream: SchedulerStream) -> bool:
        prepared, replica = self._output.prepared, stream.replica
        length = max(len(prepared.prompt) + prepared.max_tokens, len(prepared.job.prediction))
        same = self._weights in (None, replica.weights_fingerprint)
        return same and length <= replica.max_model_len

    def _submit(self, stream: SchedulerStream) -> None:
        submission = stream.submit(self)
        self.stream, self._job_id, self._emitting = stream, submission.id, False
        submission.weights_fingerprint = self._weights or ""
        output, job = self._output, submission.job
        output.restart()
        job.CopyFrom(output.prepared.job)
        job.prompt.extend(output.prepared.prompt)
        job.max_tokens, job.seed = output.prepared.max_tokens, output.seed
        submission.output.extend(output.token_ids)
        if output.token_ids:  # The prompt's scores all come before the first token.
            job.ClearField("prompt_logprobs")
