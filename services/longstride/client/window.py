"""Sends the requests of a batch a window at a time, so that the server is full but not flooded.

A request that the server turns away goes to the back of the line, where it holds up no other. The
window then shrinks to what the server has accepted, and widens again step by step.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from longstride.v1.inference_pb2 import Model

# Half of the window waits in the server's queue, so a free seat never waits for a round trip.
OUTPUTS_PER_SEAT = 2
MIN_WINDOW = 16
WIDEN_SECONDS = 0.25  # How often a window that has shrunk widens by half.
RETRY_SECONDS = 120.0

_Answer = TypeVar("_Answer")


class TryLater(Exception):
    """The server is full or unavailable, so the request may succeed later."""


def window_size(model: Model) -> int:
    """Return the number of open outputs that keeps a server full."""
    return max(MIN_WINDOW, OUTPUTS_PER_SEAT * model.max_running_requests)


def count_outputs(options: Mapping[str, Any]) -> int:
    """Return how many outputs a request asks for. A bad `n` is left for the server to refuse."""
    n = options.get("n")
    return n if isinstance(n, int) and n > 0 else 1


class Window:
    """Runs one batch. A request starts whenever fewer than `size` outputs are open."""

    def __init__(self, size: int, retry_seconds: float, show_progress: bool) -> None:
        if size < 1:
            raise ValueError(f"concurrency must be at least 1, not {size}")
        self._size = self._limit = size
        self._retry_seconds, self._show_progress = retry_seconds, show_progress
        self._waiting: deque[int] = deque()
        self._tasks: dict[asyncio.Future[Any], int] = {}  # The open requests, and their indices.
        self._ended: asyncio.Queue[asyncio.Future[Any] | None] = asyncio.Queue()  # None only wakes.
        self._open_outputs: dict[int, int] = {}  # By the index of the request.
        self._num_open_outputs = 0
        self._stalled_at: float | None = None  # Since when the server has accepted nothing.

    async def run(
        self,
        num_outputs: Sequence[int],
        send: Callable[[int], Awaitable[_Answer]],
        record: Callable[[int, _Answer], bool],
    ) -> None:
        """Run the requests, of which number `i` has `num_outputs[i]` outputs.

        `send(i)` returns its answer or raises TryLater. `record(i, answer)` keeps the answer, and
        returns whether it is a success. If the server accepts nothing for `retry_seconds`, the last
        TryLater is raised. Any error, and cancellation, cancels the open requests.
        """
        self._waiting.extend(range(len(num_outputs)))
        widening, num_failed = asyncio.create_task(self._keep_widening()), 0
        try:
            with _progress_bar(self._show_progress) as progress:
                bar = progress.add_task("Generating", total=len(num_outputs), num_failed=0)
                while self._waiting or self._tasks:
                    while self._waiting and self._num_open_outputs < self._limit:
                        index = self._waiting.popleft()
                        self._start(index, num_outputs[index], send(index))
                    if (task := await self._ended.get()) is None:
                        continue
                    index = self._tasks.pop(task)
                    self._num_open_outputs -= self._open_outputs.pop(index)
                    if isinstance(refusal := task.exception(), TryLater):
                        self._back_off(index, refusal)
                        continue
                    self._stalled_at = None
                    num_failed += not record(index, task.result())
                    progress.update(bar, advance=1, num_failed=num_failed)
        finally:
            for task in (widening, *self._tasks):
                task.cancel()
            await asyncio.gather(widening, *self._tasks, return_exceptions=True)

    def finish_output(self, index: int) -> None:
        """Free the place of a finished output, while its request's other outputs go on."""
        if self._open_outputs[index] > 1:  # The last keeps its place until the request has closed.
            self._open_outputs[index] -= 1
            self._num_open_outputs -= 1
            self._ended.put_nowait(None)

    def _start(self, index: int, num_outputs: int, sending: Awaitable[object]) -> None:
        task = asyncio.ensure_future(sending)
        task.add_done_callback(self._ended.put_nowait)
        self._tasks[task], self._open_outputs[index] = index, num_outputs
        self._num_open_outputs += num_outputs

    def _back_off(self, index: int, refusal: TryLater) -> None:
        self._waiting.append(index)
        self._limit = min(self._limit, self._num_open_outputs)
        if not self._tasks:
            now = asyncio.get_running_loop().time()
            self._stalled_at = self._stalled_at or now
            if now - self._stalled_at >= self._retry_seconds:
                raise refusal

    async def _keep_widening(self) -> None:
        while True:
            await asyncio.sleep(WIDEN_SECONDS)
            self._limit = min(self._size, self._limit + self._limit // 2 + 1)
            self._ended.put_nowait(None)


def _progress_bar(show: bool) -> Progress:
    """Return a bar on standard error, which draws nothing unless that is a terminal."""
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[num_failed]} failed"),
        console=console,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not (show and console.is_terminal),
    )
