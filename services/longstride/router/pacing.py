"""Cuts long work on the router's loop into short slices, between which other calls run.

A thread would not do: Python code there holds the GIL, which the loop must win back at each write.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from functools import cache
from typing import TypeVar

SLICE_SECONDS = 0.005
SLICE_ITEMS = 128  # What was quick to make may still be long to send.

_Item = TypeVar("_Item")


async def in_slices(items: Iterable[_Item]) -> AsyncIterator[list[_Item]]:
    """Yields what a lazy iterable makes in each slice. Work that fits in one never waits."""
    made, end = [], time.monotonic() + SLICE_SECONDS
    for item in items:
        made.append(item)
        if len(made) == SLICE_ITEMS or time.monotonic() >= end:
            yield made
            async with _turns(asyncio.get_running_loop()):
                await asyncio.sleep(0)
            made, end = [], time.monotonic() + SLICE_SECONDS
    if made:
        yield made


@cache
def _turns(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    """Long work queues here, so a turn of the loop runs one slice however many calls have some."""
    return asyncio.Lock()
