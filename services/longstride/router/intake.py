"""Bounds the memory and the threads that requests take before their jobs run."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from longstride.router import limits
from longstride.router.errors import overloaded

_Result = TypeVar("_Result")

# Threads for the requests of up to so many bytes. A request waits only for others of its size, and
# the largest, which take many times their size in memory, are worked on one at a time.
_THREADS = {2**15: 4, 2**20: 4, limits.MAX_REQUEST_BYTES: 1}


class Intake:
    def __init__(self) -> None:
        self._sizes: dict[Hashable, int] = {}
        self._total = 0
        self._pools = {
            size: ThreadPoolExecutor(threads, "intake") for size, threads in _THREADS.items()
        }

    def hold(self, request: Hashable, size: int) -> None:
        """Notes a request's bytes so far. Large ones are refused first, to leave others room."""
        others = self._total - self._sizes.get(request, 0)
        if others + limits.HEADROOM * size > limits.MAX_HELD_BYTES:
            raise overloaded("the router's open requests leave no room for one of this size")
        self._sizes[request], self._total = size, others + size

    def release(self, request: Hashable) -> None:
        self._total -= self._sizes.pop(request, 0)

    async def run(self, request: Hashable, work: Callable[[], _Result]) -> _Result:
        """Runs `work` in a thread. If cancelled before its turn, it never starts."""
        size = self._sizes.get(request, 0)
        pool = self._pools[min(most for most in self._pools if size <= most)]
        return await asyncio.get_running_loop().run_in_executor(pool, work)
