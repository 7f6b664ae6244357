"""A line in which only the first may act."""

import asyncio
from collections.abc import Callable, Hashable


class Turns:
    def __init__(self) -> None:
        self._line: dict[Hashable, Callable[[], None]] = {}

    def join(self, member: Hashable, start: Callable[[], None]) -> None:
        """Puts `member` last, even if it was in line. `start` is called when its turn comes."""
        self.leave(member)
        self._line[member] = start
        if len(self._line) == 1:
            asyncio.get_running_loop().call_soon(start)

    def leave(self, member: Hashable) -> None:
        had_turn = next(iter(self._line), None) is member
        self._line.pop(member, None)
        if had_turn and self._line:
            asyncio.get_running_loop().call_soon(next(iter(self._line.values())))
