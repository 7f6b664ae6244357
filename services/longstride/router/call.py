"""One API call's jobs, from submission until their outputs are read or the caller leaves."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator

from longstride.router.errors import ApiError
from longstride.router.output import Output
from longstride.router.pacing import next_turn, take_slice
from longstride.router.placement import Placement
from longstride.router.replicas import Replicas
from longstride.v1.inference_pb2 import GenerateResponse

_IDS = itertools.count(1)


class Call:
    """Has one output for each choice of each prompt. The first error ends them all."""

    def __init__(self, replicas: Replicas, patience: float, on_end: Callable[[], object]) -> None:
        """`on_end` is called when all that remains is for the caller to read."""
        self.id = next(_IDS)
        self.outputs: list[Output] = []
        self.placements: list[Placement] = []
        self._replicas, self._patience, self._on_end = replicas, patience, on_end
        self._readable: OrderedDict[int, None] = OrderedDict()
        self._running = 0
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def submit(self, output: Output) -> None:
        placement = Placement(self, len(self.outputs), output, self._replicas, self._patience)
        self.outputs.append(output)
        self.placements.append(placement)
        self._running += 1
        placement.place()

    def cancel(self) -> None:
        self._on_end = lambda: None
        for placement in self.placements:
            placement.cancel()

    async def stream(self) -> AsyncIterator[list[tuple[int, GenerateResponse]]]:
        """Yields the responses that are ready, each with its output's index."""
        while self._running or self._readable:
            if not self._readable:
                await self._wait()
                continue
            responses = take_slice(self._read())
            behind = bool(self._readable)
            yield responses
            if behind:
                await next_turn()

    def _read(self) -> Iterator[tuple[int, GenerateResponse]]:
        """Takes one response from each readable output in turn."""
        while self._readable:
            index, _ = self._readable.popitem(last=False)
            response = self.outputs[index].read()
            if self.outputs[index].unread:
                self._readable[index] = None
            yield index, response

    async def finished(self) -> None:
        while self._running:
            await self._wait()

    def advance(self, index: int) -> None:
        """Notes that an output has taken an update."""
        output = self.outputs[index]
        if output.finish_reason:
            self._running -= 1
            self.placements[index].cancel()  # A replica knows nothing of stop strings.
            if not self._running:
                self._on_end()
        if output.unread:
            self._readable[index] = None
            self._changed.set()

    def fail(self, error: ApiError) -> None:
        if self._running:
            self._error = self._error or error
            self._on_end()
        self.cancel()
        self._changed.set()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()
