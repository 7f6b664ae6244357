"""One API call's jobs, from submission until their outputs are read or the caller leaves."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from longstride.router.errors import ApiError, internal
from longstride.router.output import Output
from longstride.router.scheduler_stream import SchedulerStream
from longstride.v1.inference_pb2 import GenerateResponse
from longstride.v1.scheduler_pb2 import Update


class Call:
    """Has one output for each choice of each prompt. The first error ends them all."""

    def __init__(self, scheduler: SchedulerStream) -> None:
        self.outputs: list[Output] = []
        self._scheduler = scheduler
        self._job_ids: list[int] = []
        self._readable: set[int] = set()
        self._running = 0
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def submit(self, output: Output, seed: int) -> None:
        listener = _Choice(self, len(self.outputs))
        self._job_ids.append(self._scheduler.submit(output.prepared.job, seed, listener))
        self.outputs.append(output)
        self._running += 1

    def cancel(self) -> None:
        for job_id in self._job_ids:
            self._scheduler.cancel(job_id)

    async def stream(self) -> AsyncIterator[list[tuple[int, GenerateResponse]]]:
        """Yields the responses that are ready, each with its output's index."""
        while self._running or self._readable:
            if not self._readable:
                await self._wait()
                continue
            readable, self._readable = self._readable, set()
            yield [
                (index, self.outputs[index].read())
                for index in readable
                for _ in range(len(self.outputs[index].unread))
            ]

    async def finished(self) -> None:
        while self._running:
            await self._wait()

    def update(self, index: int, update: Update) -> None:
        output = self.outputs[index]
        try:
            output.add(update)
        except ApiError as error:
            return self.fail(error)
        except Exception as error:  # This runs in the loop that serves every call.
            return self.fail(internal(error))
        if output.finish_reason:
            self._running -= 1
            self._scheduler.cancel(self._job_ids[index])  # It knows nothing of stop strings.
        if output.unread:
            self._readable.add(index)
            self._changed.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self.cancel()
        self._changed.set()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()


@dataclass(frozen=True)
class _Choice:
    call: Call
    index: int

    def update(self, update: Update) -> None:
        self.call.update(self.index, update)

    def fail(self, error: ApiError) -> None:
        self.call.fail(error)
