"""Cuts long work on the router's loop into short slices, between which other calls run.

A thread would not do: Python code there holds the GIL, which the loop must win back at each write.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from functools import cache
from itertools import chain
from typing import TypeVar

SLICE_SECONDS = 0.005
SLICE_ITEMS = 128  # What was quick to make may still be long to send.

_Item = TypeVar("_Item")


def take_slice(items: Iterator[_Item]) -> list[_Item]:
    """What a lazy iterator makes in one slice of time."""
    made, end = [], time.monotonic() + SLICE_SECONDS
    for item in items:
        made.append(item)
        if len(made) == SLICE_ITEMS or time.monotonic() >= end:
            break
    return made


async def next_turn() -> None:
    """Comes between two slices."""
    async with _turns(asyncio.get_running_loop()):
        await asyncio.sleep(0)


async def in_slices(items: Iterator[_Item]) -> AsyncIterator[list[_Item]]:
    """Work that fits in one slice never waits."""
    for number, first in enumerate(items):
        if number:
            await next_turn()
        yield take_slice(chain([first], items))


@cache
def _turns(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    """Long work queues here, so a turn of the loop runs one slice however many calls have some."""
    return asyncio.Lock()
