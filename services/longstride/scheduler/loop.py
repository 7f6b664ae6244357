"""Drives the scheduler from an event loop: jobs and results go in, plans and updates come out."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from longstride.config import Config
from longstride.rpc.metrics import set_info
from longstride.rpc.tasks import first_completed
from longstride.scheduler import metrics
from longstride.scheduler.request import Request
from longstride.scheduler.scheduler import InvalidJob, Scheduler
from longstride.scheduler.workers import WorkerLost, Workers
from longstride.v1.job_pb2 import FINISH_ABORT, FINISH_ERROR, Run

log = logging.getLogger(__name__)

STALL_SECONDS = {"cuda": 10.0, "cpu": 120.0}
# The watchdog counts its own ticks, so a pause of the scheduler is not held against the workers.
TICKS_TO_STALL, TICKS_OF_GRACE = 10, 2
RETRY_SECONDS = 0.2
POLL_SECONDS = 0.005

Refusal = Literal["invalid", "busy"] | None  # why a request failed; see those fields of Update
# A listener is given each run of its requests, and must not block.
Listener = Callable[[Request, Run, Refusal], None]


class SchedulerLoop:
    """Sends plans to the workers, hands their results to listeners, and watches for stalls."""

    def __init__(self, config: Config, workers: Workers) -> None:
        self.scheduler = Scheduler(config, workers.replica)
        self.draining = False
        self.paused = False  # by the operator: no new request is admitted
        self.frozen = False  # by a pause that also holds the started requests still
        self.updating = False  # A weight update admits no new request either.
        self.maintenance_lock = asyncio.Lock()  # held by a weight update, or while a drafter joins
        self._config, self._workers = config, workers
        self._halted = False  # while a drafter joins, and once the loop has ended
        self._listeners: dict[Request, Listener] = {}
        self._dispatch_times: deque[float] = deque()  # of the rounds in flight
        set_info(weights=workers.replica.weights_fingerprint)
        metrics.PAUSED.set(False)

    @property
    def load(self) -> int:
        """The number of waiting and running requests, by which routers choose a replica."""
        return len(self._listeners)

    @property
    def at_rest(self) -> bool:
        """Whether every round's output has been passed on, and no started request will run."""
        return not self._dispatch_times and (self.frozen or self.scheduler.drained)

    def submit(self, requests: list[Request], listener: Listener) -> None:
        """Take a call's requests. Call `dispatch` after a batch of calls, or of cancellations."""
        busy_reason = self._busy_reason(len(requests))
        fingerprint = self.scheduler.replica.weights_fingerprint
        for request in requests:
            self._listeners[request] = listener
            if busy_reason:
                self._fail(request, busy_reason, "busy")
            elif request.weights_fingerprint not in ("", fingerprint):
                self._fail(request, "the replica has other weights", "busy")
            else:
                try:
                    self.scheduler.submit(request)
                except InvalidJob as error:
                    self._fail(request, str(error), "invalid")
        if self._config.request_log and requests:
            num_tokens = sum(request.num_tokens for request in requests)
            status = f"refused: {busy_reason}" if busy_reason else f"{num_tokens} tokens known"
            log.info("request %s: %s", requests[0].call.job.request_id, status)

    def _busy_reason(self, num_requests: int) -> str:
        """Return why a new call of that size must be refused, or "" if it need not be."""
        if self.draining:
            return "the replica is draining"
        queue, limit = self.scheduler.queue, self._config.max_queued_requests
        if len(queue) >= limit:
            self.dispatch()  # Some may not have to wait.
            if queue.num_ahead_of_call(num_requests) >= limit:
                return f"{limit} requests are waiting"
        return ""

    def set_weights(self, fingerprint: str) -> None:
        """Record new weights, and fail the waiting requests that other weights began."""
        self.scheduler.replica.weights_fingerprint = fingerprint
        set_info(weights=fingerprint)
        for request in list(self._listeners):
            if request.weights_fingerprint not in ("", fingerprint):
                self._fail(request, "the replica's weights were replaced", "busy")

    def set_paused(self, paused: bool, freeze: bool = False) -> None:
        """Stop or resume admission. With `freeze`, started requests get no more rounds either."""
        if paused != self.paused:
            log.info("%s with %d requests", "paused" if paused else "resumed", self.load)
        self.paused, self.frozen = paused, freeze
        metrics.PAUSED.set(paused)
        self.dispatch()

    def abort(self, is_chosen: Callable[[Request], bool]) -> int:
        """End the chosen requests with the tokens that they have got, and return their number."""
        # One that has ended is about to get its last run.
        requests = [each for each in self._listeners if not each.ended and is_chosen(each)]
        for request in requests:
            if not request.started:
                request.queue_seconds = time.monotonic() - request.arrival_time
            self._listeners[request](request, Run(finish=FINISH_ABORT), None)
            self.cancel(request)
        metrics.ABORTS.inc(len(requests))
        log.info("aborted %d requests", len(requests))
        self.dispatch()
        return len(requests)

    def cancel(self, request: Request) -> None:
        self._listeners.pop(request, None)
        self.scheduler.end(request)

    def dispatch(self) -> None:
        """Plan and send as many rounds as may be in flight."""
        self.scheduler.admitting = not (self.paused or self.updating)
        while not (self.frozen or self._halted) and (plan := self.scheduler.plan()):
            self._workers.send(plan)
            self._dispatch_times.append(time.monotonic())

    async def run(self) -> None:
        """Run rounds until the target is lost or the task is cancelled, then fail every job."""
        reason = "the scheduler has stopped"
        try:
            await first_completed(
                self._run_rounds(), self._watch_rounds(), self._supervise_drafter()
            )
        except WorkerLost as error:
            reason = str(error)
            raise
        finally:
            self._halted = self.draining = True
            for request in list(self._listeners):
                self._fail(request, reason, "busy")

    async def _run_rounds(self) -> None:
        last_result_time = 0.0
        while True:
            result = await self._workers.target.receive()
            now = time.monotonic()
            seconds = now - max(last_result_time, self._dispatch_times[0])
            last_result_time = now
            updates = self.scheduler.apply(result, seconds)
            self.dispatch()
            await asyncio.sleep(0)  # lets the plans leave before the updates
            for request, run in updates:
                if listener := self._listeners.get(request):
                    listener(request, run, "invalid" if run.invalid else None)
                    if request.ended:
                        del self._listeners[request]
            self._dispatch_times.popleft()
            metrics.ROUND_TIME.observe(seconds)

    async def _watch_rounds(self) -> None:
        """Free the target from a stalled drafter, and give up on a target that is stuck."""
        stall = self._config.stall_seconds or STALL_SECONDS[self.scheduler.replica.device_type]
        watched, ticks = None, 0
        while True:
            await asyncio.sleep(stall / TICKS_TO_STALL)
            oldest = self._dispatch_times[0] if self._dispatch_times else None
            watched, ticks = oldest, ticks + 1 if oldest and oldest == watched else 0
            if ticks == TICKS_TO_STALL and await self._workers.rescue():
                ticks = 0
            elif ticks == TICKS_TO_STALL + TICKS_OF_GRACE:
                raise WorkerLost(f"the target worker is stuck: a round took over {stall:g} s")

    async def _supervise_drafter(self) -> None:
        """Go on without drafts if the draft worker is lost, until a new one has joined."""
        if not self._workers.draft:
            await asyncio.Future()
        while True:
            try:
                while self._workers.draft:
                    await self._workers.draft.receive()
            except WorkerLost as error:
                log.warning("%s; decoding goes on without drafts", error)
                self._workers.draft = None
                self.scheduler.budget.drafting = False
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(WorkerLost):
                await self._join_drafter()

    async def _join_drafter(self) -> None:
        """Wait for a new draft worker. It has no KV, so nothing cached or running can be kept."""
        stream, ready = await self._workers.await_drafter()
        async with self.maintenance_lock:
            if ready.weights_fingerprint not in ("", self.scheduler.replica.weights_fingerprint):
                log.warning("the new draft worker missed a weight update, and must start again")
                return stream.drop("is outdated")
            await self._workers.own_head.catch_up(self._workers.weights_stubs["drafter"])
            self._halted = True
            while self._dispatch_times:
                await asyncio.sleep(POLL_SECONDS)
            self.scheduler.reset_kv_cache()
            self._workers.attach_drafter(stream, ready)
            self.scheduler.budget.drafting, self._halted = True, False
            self.dispatch()

    def _fail(self, request: Request, error: str, refusal: Refusal) -> None:
        self._listeners[request](request, Run(finish=FINISH_ERROR, error=error), refusal)
        self.cancel(request)
