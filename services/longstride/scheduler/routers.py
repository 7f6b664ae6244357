"""Serves each router's stream."""

import asyncio
import logging
from collections.abc import AsyncIterator
from copy import copy
from weakref import WeakValueDictionary

import grpc

from longstride.scheduler.loop import Refusal, SchedulerLoop
from longstride.scheduler.request import Call, Prompt, Request
from longstride.v1.job_pb2 import Run
from longstride.v1.scheduler_pb2 import Submission, Submissions, Updates

log = logging.getLogger(__name__)

# Unsent updates at which a router counts as stalled, and loses its stream.
MAX_UNSENT_UPDATES = 2**17


class RouterStream:
    """One router's jobs. Updates gather while a write is pending, so rounds never wait for it."""

    def __init__(self, engine: SchedulerLoop, context: grpc.aio.ServicerContext) -> None:
        self._engine = engine
        self._context = context
        self._requests: dict[int, Request] = {}
        self._ids: dict[Request, int] = {}
        self._calls: WeakValueDictionary[int, Call] = WeakValueDictionary()
        self._unsent = Updates(replica=engine.core.replica)
        self._wake = asyncio.Event()
        self._closing = False
        self._told_load = 0
        self._writer = asyncio.create_task(self._write())

    async def serve(self, messages: AsyncIterator[Submissions]) -> None:
        """Returns when either side ends the stream, with the router's jobs cancelled."""
        reader = asyncio.create_task(self._read(messages))
        try:
            await asyncio.wait([reader, self._writer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in reader, self._writer:
                if not task.cancel() and not task.cancelled() and task.exception():
                    log.warning("a router's stream broke: %r", task.exception())
            for request in self._ids:
                self._engine.cancel(request)
            self._engine.dispatch()

    def announce(self) -> None:
        """Sends the replica's description and state again."""
        self._unsent.replica.CopyFrom(self._engine.core.replica)
        self._wake.set()

    def tell_load(self) -> None:
        if self._told_load != self._engine.load:
            self._unsent.load = -1  # Not empty, so it is sent.
            self._wake.set()

    def close(self) -> None:
        """Takes no more jobs, and ends the stream after the updates so far."""
        self._closing = True
        self._wake.set()

    async def _read(self, messages: AsyncIterator[Submissions]) -> None:
        async for message in messages:
            for submission in message.submissions:
                if self._take(submission) > 1:
                    await asyncio.sleep(0)  # Rounds go on between wide calls.
            for job_id in message.cancelled:
                if cancelled := self._requests.pop(job_id, None):
                    del self._ids[cancelled]
                    self._engine.cancel(cancelled)
            self._engine.dispatch()

    def _take(self, submission: Submission) -> int:
        """Returns how many requests it holds."""
        if self._closing:
            return 0
        if (call := self._calls.get(submission.call)) is None:
            job = copy(submission.job)  # A part of a message would keep the whole of it alive.
            call = self._calls[submission.call] = Call(job, self._engine.core.replica)
        requests = []
        for given in submission.prompts:
            prompt = Prompt(call, given.token_ids, given.max_tokens)
            for choice in given.choices:
                request = Request(prompt, choice.seed, choice.output)
                request.weights = choice.weights_fingerprint
                self._requests[choice.id], self._ids[request] = request, choice.id
                requests.append(request)
        self._engine.submit(requests, self._report)
        return len(requests)

    def _report(self, request: Request, run: Run, refusal: Refusal) -> None:
        job_id, updates = self._ids[request], self._unsent.updates
        update = updates.add(id=job_id, run=run, cached_tokens=request.cached_tokens)
        if run.finish:
            update.invalid, update.busy = refusal == "invalid", refusal == "busy"
            del self._ids[request]
            self._requests.pop(job_id, None)
        self._wake.set()
        if len(updates) == MAX_UNSENT_UPDATES:
            log.warning("dropping a router that does not read its updates")
            self._context.set_code(grpc.StatusCode.RESOURCE_EXHAUSTED)
            self._context.set_details(f"{MAX_UNSENT_UPDATES} updates were left unread")
            self._writer.cancel()

    async def _write(self) -> None:
        while True:
            if self._unsent.updates or self._unsent.load or self._unsent.HasField("replica"):
                message, self._unsent = self._unsent, Updates()
                message.load = self._told_load = self._engine.load
                message.draining = self._engine.draining
                await self._context.write(message)
            elif self._closing:
                return
            else:
                self._wake.clear()
                await self._wake.wait()
