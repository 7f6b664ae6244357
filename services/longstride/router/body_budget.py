"""Bounds the memory and the threads that requests take before their jobs run."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from longstride.router import limits
from longstride.router.errors import overloaded

_Result = TypeVar("_Result")

# Each size class has its own threads, so a request waits only for others of its size. The largest
# requests take many times their size in memory, so they are worked on one at a time.
_NUM_THREADS_BY_MAX_BYTES = {2**15: 4, 2**20: 4, limits.MAX_REQUEST_BYTES: 1}


class BodyBudget:
    """Tracks the body size of each open request, and gives it threads by that size."""

    def __init__(self) -> None:
        self._reserved_bytes: dict[Hashable, int] = {}
        self._total_bytes = 0
        self._pools = {
            max_bytes: ThreadPoolExecutor(num_threads, "admission")
            for max_bytes, num_threads in _NUM_THREADS_BY_MAX_BYTES.items()
        }

    def reserve(self, request: Hashable, num_bytes: int) -> None:
        """Set a request's size so far. Large requests are refused first, to leave others room."""
        others = self._total_bytes - self._reserved_bytes.get(request, 0)
        if others + limits.HEADROOM_FACTOR * num_bytes > limits.MAX_RESERVED_BYTES:
            raise overloaded("the router's open requests leave no room for one of this size")
        self._reserved_bytes[request], self._total_bytes = num_bytes, others + num_bytes

    def release(self, request: Hashable) -> None:
        self._total_bytes -= self._reserved_bytes.pop(request, 0)

    async def run_in_thread(self, request: Hashable, work: Callable[[], _Result]) -> _Result:
        """Run `work` in the request's size class. If cancelled while queued, it never starts."""
        num_bytes = self._reserved_bytes.get(request, 0)
        pool = self._pools[min(max_bytes for max_bytes in self._pools if num_bytes <= max_bytes)]
        return await asyncio.get_running_loop().run_in_executor(pool, work)
