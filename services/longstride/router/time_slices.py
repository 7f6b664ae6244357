"""Cuts long work on the router's event loop into short slices, between which other calls run.

A thread would not do: Python code there holds the GIL, which the loop must win back at each write.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from functools import cache
from itertools import chain
from typing import TypeVar

SLICE_SECONDS = 0.005
MAX_SLICE_ITEMS = 128  # Items that were quick to make may still take long to send.

_Item = TypeVar("_Item")


def take_slice(items: Iterator[_Item]) -> list[_Item]:
    """Return the items that a lazy iterator makes within one time slice."""
    made, end = [], time.monotonic() + SLICE_SECONDS
    for item in items:
        made.append(item)
        if len(made) == MAX_SLICE_ITEMS or time.monotonic() >= end:
            break
    return made


async def wait_for_next_slice() -> None:
    """Let other calls run. Each iteration of the event loop wakes only one task that waits here."""
    async with _slice_lock(asyncio.get_running_loop()):
        await asyncio.sleep(0)


async def in_slices(items: Iterator[_Item]) -> AsyncIterator[list[_Item]]:
    """Yield a lazy iterator's items, a slice at a time. Work that fits in one slice never waits."""
    for number, first in enumerate(items):
        if number:
            await wait_for_next_slice()
        yield take_slice(chain([first], items))


@cache
def _slice_lock(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    """Return the lock on which all long work of this event loop queues."""
    return asyncio.Lock()
