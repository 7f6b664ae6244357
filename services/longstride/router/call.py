"""A call: the jobs of one API request, from submission until they are read or the caller leaves."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass

from longstride.router.errors import ApiError
from longstride.router.jobs import PreparedPrompt, RawPrompt
from longstride.router.output import Output
from longstride.router.replicas.placement import Placement
from longstride.router.replicas.pool import ReplicaPool
from longstride.router.time_slices import take_slice, wait_for_next_slice
from longstride.v1.inference_pb2 import GenerateRequest, GenerateResponse

_CALL_IDS = itertools.count(1)


@dataclass(frozen=True)
class CallSpec:
    """What an API asks the router to generate."""

    request: GenerateRequest
    extra_prompts: Sequence[RawPrompt] = ()  # These run after the request's own, with its options.
    num_choices: int = 1  # For each prompt. With 0, the prompts are only validated and tokenized.
    stream: bool = True  # If False, the outputs are read only at the end, so rounds are merged.
    default_max_tokens: int | None = None  # None is the rest of the context.
    echo: bool = False  # Each choice of the response repeats its prompt, which limits their size.
    request_id: str = ""  # Given in the body. It replaces the one from the header.
    ignored_fields: Sequence[str] = ()  # The paths of the body's unknown fields.


class Call:
    """Has one job and one output for each choice of each prompt. The first error ends them all."""

    def __init__(
        self,
        prompts: Sequence[PreparedPrompt],
        replicas: ReplicaPool,
        failover_seconds: float,
        on_jobs_ended: Callable[[], object],
    ) -> None:
        """`on_jobs_ended` is called when all that remains is for the caller to read."""
        self.id = next(_CALL_IDS)
        self.prompts = prompts
        self.outputs: list[Output] = []
        self.placements: list[Placement] = []  # One for each output.
        self._replicas, self._failover_seconds = replicas, failover_seconds
        self._on_jobs_ended = on_jobs_ended
        self._readable: OrderedDict[int, None] = OrderedDict()  # A queue of outputs' indices.
        self._num_running = 0
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def submit(self, output: Output) -> None:
        """Send the job that fills `output` to a replica."""
        index = len(self.outputs)
        placement = Placement(self, index, output, self._replicas, self._failover_seconds)
        self.outputs.append(output)
        self.placements.append(placement)
        self._num_running += 1
        placement.place()

    def cancel(self) -> None:
        self._on_jobs_ended = lambda: None
        for placement in self.placements:
            placement.cancel()

    async def stream(self) -> AsyncIterator[list[tuple[int, GenerateResponse]]]:
        """Yield the responses that are ready, each with its output's index, until all have come."""
        while self._num_running or self._readable:
            if not self._readable:
                await self._wait_for_change()
                continue
            responses = take_slice(self._read_round_robin())
            has_more = bool(self._readable)
            yield responses
            if has_more:
                await wait_for_next_slice()

    async def wait_until_finished(self) -> None:
        while self._num_running:
            await self._wait_for_change()

    def on_output(self, index: int) -> None:
        """Wake the reader after an output has taken an update, and end its job if it is done."""
        output = self.outputs[index]
        if output.finish_reason:
            self._num_running -= 1
            self.placements[index].cancel()  # A replica knows nothing of stop strings.
            if not self._num_running:
                self._on_jobs_ended()
        if output.unread:
            self._readable[index] = None
            self._changed.set()

    def fail(self, error: ApiError) -> None:
        """Cancel the jobs. Unless all had finished, the reader gets the first such error."""
        if self._num_running:
            self._error = self._error or error
            self._on_jobs_ended()
        self.cancel()
        self._changed.set()

    def _read_round_robin(self) -> Iterator[tuple[int, GenerateResponse]]:
        while self._readable:
            index, _ = self._readable.popitem(last=False)
            response = self.outputs[index].read()
            if self.outputs[index].unread:
                self._readable[index] = None
            yield index, response

    async def _wait_for_change(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()
