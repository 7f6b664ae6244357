"""Drives the core: jobs and results go in, plans and updates come out."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

import grpc

from longstride.config import Config
from longstride.scheduler import metrics
from longstride.scheduler.core import Core, InvalidJob
from longstride.scheduler.request import Request
from longstride.scheduler.workers import WorkerLost, Workers
from longstride.v1.job_pb2 import FINISH_ERROR, Run

log = logging.getLogger(__name__)

# Takes a request, its next run, and whether the job is to blame for an error. It must not wait.
Listener = Callable[[Request, Run, bool], None]


class Engine:
    def __init__(self, config: Config, workers: Workers) -> None:
        self.core = Core(config, workers.replica)
        self._workers = workers
        self._listeners: dict[Request, Listener] = {}
        self._compiling: dict[Request, asyncio.Task[None]] = {}
        self._planned_at: deque[float] = deque()

    def submit(self, request: Request, listener: Listener) -> None:
        """Takes a request. Call `dispatch` after a batch of these, or of cancellations."""
        self._listeners[request] = listener
        if request.has_grammar:
            self._compiling[request] = asyncio.create_task(self._compile(request))
        else:
            self._enqueue(request)

    def cancel(self, request: Request) -> None:
        self._listeners.pop(request, None)
        if task := self._compiling.pop(request, None):
            task.cancel()
        self.core.end(request)

    def dispatch(self) -> None:
        while plan := self.core.plan():
            self._workers.send(plan)
            self._planned_at.append(time.monotonic())

    async def run(self) -> None:
        """Runs rounds until the target is lost or the task is cancelled, then fails every job."""
        watcher = asyncio.create_task(self._watch_drafter())
        reason = "the scheduler has stopped"
        try:
            await self._run_rounds()
        except WorkerLost as error:
            reason = str(error)
            raise
        finally:
            watcher.cancel()
            for request in list(self._listeners):
                self._fail(request, reason, invalid=False)

    async def _run_rounds(self) -> None:
        previous = 0.0
        while True:
            result = await self._workers.target.receive()
            now = time.monotonic()
            news = self.core.apply(result)
            self.dispatch()
            await asyncio.sleep(0)  # lets the plans leave before the updates
            for request, run in news:
                if listener := self._listeners.get(request):
                    listener(request, run, False)
                    if request.ended:
                        del self._listeners[request]
            metrics.ROUND_TIME.observe(now - max(previous, self._planned_at.popleft()))
            previous = now

    async def _watch_drafter(self) -> None:
        try:
            while self._workers.draft:
                await self._workers.draft.receive()
        except WorkerLost as error:
            log.warning("%s; decoding goes on without drafts", error)
            self._workers.draft = None
            self.core.budget.drafting = False

    async def _compile(self, request: Request) -> None:
        try:
            await self._workers.compile_grammar(request.job.grammar)
        except grpc.aio.AioRpcError as error:
            invalid = error.code() == grpc.StatusCode.INVALID_ARGUMENT
            cause = "" if invalid else "the target worker could not compile the grammar: "
            self._fail(request, f"{cause}{error.details()}", invalid)
        else:
            del self._compiling[request]
            self._enqueue(request)
            self.dispatch()

    def _enqueue(self, request: Request) -> None:
        try:
            self.core.submit(request)
        except InvalidJob as error:
            self._fail(request, str(error), invalid=True)

    def _fail(self, request: Request, error: str, invalid: bool) -> None:
        self._listeners[request](request, Run(finish=FINISH_ERROR, error=error), invalid)
        self.cancel(request)
