"""The scheduler's end of the stream on which a router sends jobs and gets their updates."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator
from copy import copy
from weakref import WeakValueDictionary

import grpc

from longstride.scheduler.loop import Refusal, SchedulerLoop
from longstride.scheduler.request import Call, Prompt, Request
from longstride.v1.job_pb2 import Run
from longstride.v1.scheduler_pb2 import Submission, Submissions, Updates

log = logging.getLogger(__name__)

# A router counts as stalled, and loses its stream, once this many updates wait to be sent to it.
MAX_UNSENT_UPDATES = 2**17


class RouterStream:
    """One router's jobs. Updates gather while a write is pending, so rounds never wait for it."""

    def __init__(self, loop: SchedulerLoop, context: grpc.aio.ServicerContext) -> None:
        self._loop = loop
        self._context = context
        self._requests: dict[int, Request] = {}
        self._job_ids: dict[Request, int] = {}
        self._calls: WeakValueDictionary[int, Call] = WeakValueDictionary()
        self._unsent = Updates(replica=loop.scheduler.replica)
        self._earlier: deque[Updates] = deque()  # unsent messages from before an announcement
        self._wake = asyncio.Event()
        self._closing = False
        self._reported_load = 0
        self._writer = asyncio.create_task(self._write())

    async def serve(self, messages: AsyncIterator[Submissions]) -> None:
        """Return when either side ends the stream, with the router's jobs cancelled."""
        reader = asyncio.create_task(self._read(messages))
        try:
            await asyncio.wait([reader, self._writer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in reader, self._writer:
                if not task.cancel() and not task.cancelled() and task.exception():
                    log.warning("a router's stream broke: %r", task.exception())
            for request in self._job_ids:
                self._loop.cancel(request)
            self._loop.dispatch()

    def announce(self) -> None:
        """Send the replica's description and state again, after the updates so far.

        A router credits each update to the weights that it last heard of.
        """
        if self._unsent.updates:
            self._earlier.append(self._unsent)
            self._unsent = Updates()
        self._unsent.replica.CopyFrom(self._loop.scheduler.replica)
        self._wake.set()

    def report_load(self) -> None:
        """Send the replica's load if it has changed since the last message."""
        if self._reported_load != self._loop.load:
            self._unsent.load = -1  # This makes `_write` send a message, with the true load.
            self._wake.set()

    def close(self) -> None:
        """Take no more jobs, and end the stream after the updates so far."""
        self._closing = True
        self._wake.set()

    async def _read(self, messages: AsyncIterator[Submissions]) -> None:
        async for message in messages:
            for submission in message.submissions:
                if self._submit(submission) > 1:
                    await asyncio.sleep(0)  # Rounds go on between wide calls.
            for job_id in message.cancelled:
                if cancelled := self._requests.pop(job_id, None):
                    del self._job_ids[cancelled]
                    self._loop.cancel(cancelled)
            self._loop.dispatch()

    def _submit(self, submission: Submission) -> int:
        """Submit a request for each choice of each prompt, and return how many there are."""
        if self._closing:
            return 0
        if (call := self._calls.get(submission.call)) is None:
            job = copy(submission.job)  # A part of a message would keep the whole of it alive.
            call = self._calls[submission.call] = Call(job)
        requests = []
        for message in submission.prompts:
            prompt = Prompt(call, message.token_ids, message.max_tokens)
            for choice in message.choices:
                request = Request(prompt, choice.seed, choice.output)
                request.weights_fingerprint = choice.weights_fingerprint
                self._requests[choice.id], self._job_ids[request] = request, choice.id
                requests.append(request)
        self._loop.submit(requests, self._add_update)
        return len(requests)

    def _add_update(self, request: Request, run: Run, refusal: Refusal) -> None:
        job_id, updates = self._job_ids[request], self._unsent.updates
        update = updates.add(
            id=job_id,
            run=run,
            cached_tokens=request.num_cached_tokens,
            queue_seconds=request.queue_seconds,
        )
        if run.finish:
            update.invalid, update.busy = refusal == "invalid", refusal == "busy"
            del self._job_ids[request]
            self._requests.pop(job_id, None)
        self._wake.set()
        if len(updates) == MAX_UNSENT_UPDATES:
            log.warning("dropping a router that does not read its updates")
            self._context.set_code(grpc.StatusCode.RESOURCE_EXHAUSTED)
            self._context.set_details(f"{MAX_UNSENT_UPDATES} updates were left unread")
            self._writer.cancel()

    async def _write(self) -> None:
        while True:
            if self._earlier:
                await self._send(self._earlier.popleft())
            elif self._unsent.updates or self._unsent.load or self._unsent.HasField("replica"):
                message, self._unsent = self._unsent, Updates()
                await self._send(message)
            elif self._closing:
                return
            else:
                self._wake.clear()
                await self._wake.wait()

    async def _send(self, message: Updates) -> None:
        message.load = self._reported_load = self._loop.load
        message.draining, message.paused = self._loop.draining, self._loop.paused
        await self._context.write(message)
