"""Drives the core: jobs and results go in, plans and updates come out."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from longstride.config import Config
from longstride.rpc.metrics import set_info
from longstride.rpc.racing import first
from longstride.scheduler import metrics
from longstride.scheduler.request import Request
from longstride.scheduler.scheduler import InvalidJob, Scheduler
from longstride.scheduler.workers import WorkerLost, Workers
from longstride.v1.job_pb2 import FINISH_ERROR, Run

log = logging.getLogger(__name__)

STALL_SECONDS = {"cuda": 10.0, "cpu": 120.0}
# The watchdog counts its own ticks, so a pause of the scheduler is not held against the workers.
TICKS_TO_STALL, TICKS_OF_GRACE = 10, 2
RETRY_SECONDS = 0.2
POLL_SECONDS = 0.005

Refusal = Literal["invalid", "busy"] | None  # as in Update
# Takes a request and its next run. It must not wait.
Listener = Callable[[Request, Run, Refusal], None]


class SchedulerLoop:
    def __init__(self, config: Config, workers: Workers) -> None:
        self.core = Scheduler(config, workers.replica)
        self.draining = False
        self.turn = asyncio.Lock()  # held by a weight update, or while a drafter joins
        self._config, self._workers = config, workers
        self._paused = False
        self._listeners: dict[Request, Listener] = {}
        self._planned_at: deque[float] = deque()
        set_info(weights=workers.replica.weights_fingerprint)

    @property
    def load(self) -> int:
        return len(self._listeners)

    def submit(self, requests: list[Request], listener: Listener) -> None:
        """Takes a call's requests. Call `dispatch` after a batch of these, or of cancellations."""
        obstacle = self._obstacle(len(requests))
        for request in requests:
            self._listeners[request] = listener
            if obstacle:
                self._fail(request, obstacle, "busy")
            elif request.weights not in ("", self.core.replica.weights_fingerprint):
                self._fail(request, "the replica has other weights", "busy")
            else:
                try:
                    self.core.submit(request)
                except InvalidJob as error:
                    self._fail(request, str(error), "invalid")
        if self._config.request_log and requests:
            known = sum(request.length for request in requests)
            news = f"refused: {obstacle}" if obstacle else f"{known} tokens known"
            log.info("request %s: %s", requests[0].call.job.request_id, news)

    def _obstacle(self, choices: int) -> str:
        if self.draining:
            return "the replica is draining"
        queue, limit = self.core.queue, self._config.max_queued_requests
        if len(queue) >= limit:
            self.dispatch()  # Some may not have to wait.
            if queue.ahead_of(choices) >= limit:
                return f"{limit} requests are waiting"
        return ""

    def set_weights(self, fingerprint: str) -> None:
        """Gives up the waiting requests that other weights began."""
        self.core.replica.weights_fingerprint = fingerprint
        set_info(weights=fingerprint)
        for request in list(self._listeners):
            if request.weights not in ("", fingerprint):
                self._fail(request, "the replica's weights were replaced", "busy")

    def cancel(self, request: Request) -> None:
        self._listeners.pop(request, None)
        self.core.end(request)

    def dispatch(self) -> None:
        while not self._paused and (plan := self.core.plan()):
            self._workers.send(plan)
            self._planned_at.append(time.monotonic())

    async def run(self) -> None:
        """Runs rounds until the target is lost or the task is cancelled, then fails every job."""
        reason = "the scheduler has stopped"
        try:
            await first(self._run_rounds(), self._watch_rounds(), self._keep_drafter())
        except WorkerLost as error:
            reason = str(error)
            raise
        finally:
            self._paused = self.draining = True
            for request in list(self._listeners):
                self._fail(request, reason, "busy")

    async def _run_rounds(self) -> None:
        previous = 0.0
        while True:
            result = await self._workers.target.receive()
            now = time.monotonic()
            seconds, previous = now - max(previous, self._planned_at[0]), now
            news = self.core.apply(result, seconds)
            self.dispatch()
            await asyncio.sleep(0)  # lets the plans leave before the updates
            for request, run in news:
                if listener := self._listeners.get(request):
                    listener(request, run, "invalid" if run.invalid else None)
                    if request.ended:
                        del self._listeners[request]
            self._planned_at.popleft()
            metrics.ROUND_TIME.observe(seconds)

    async def _watch_rounds(self) -> None:
        """Frees the target from a stalled drafter, and gives up on a target that is stuck."""
        stall = self._config.stall_seconds or STALL_SECONDS[self.core.replica.device_type]
        watched, ticks = None, 0
        while True:
            await asyncio.sleep(stall / TICKS_TO_STALL)
            oldest = self._planned_at[0] if self._planned_at else None
            watched, ticks = oldest, ticks + 1 if oldest and oldest == watched else 0
            if ticks == TICKS_TO_STALL and await self._workers.rescue():
                ticks = 0
            elif ticks == TICKS_TO_STALL + TICKS_OF_GRACE:
                raise WorkerLost(f"the target worker is stuck: a round took over {stall:g} s")

    async def _keep_drafter(self) -> None:
        if not self._workers.draft:
            await asyncio.Future()
        while True:
            try:
                while self._workers.draft:
                    await self._workers.draft.receive()
            except WorkerLost as error:
                log.warning("%s; decoding goes on without drafts", error)
                self._workers.draft = None
                self.core.budget.drafting = False
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(WorkerLost):
                await self._join_drafter()

    async def _join_drafter(self) -> None:
        """A new drafter has no KV, so nothing that is cached or running can be kept."""
        stream, ready = await self._workers.await_drafter()
        async with self.turn:
            if ready.weights_fingerprint not in ("", self.core.replica.weights_fingerprint):
                log.warning("the new draft worker missed a weight update, and must start again")
                return stream.drop("is outdated")
            self._paused = True
            while self._planned_at:
                await asyncio.sleep(POLL_SECONDS)
            self.core.forget_kv()
            self._workers.adopt(stream, ready)
            self.core.budget.drafting, self._paused = True, False
            self.dispatch()

    def _fail(self, request: Request, error: str, refusal: Refusal) -> None:
        self._listeners[request](request, Run(finish=FINISH_ERROR, error=error), refusal)
        self.cancel(request)
