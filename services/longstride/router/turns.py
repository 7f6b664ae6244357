"""A line whose members act one at a time, and several at a time once many have done no harm."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable

# A member may act for each this many that have left since the last one joined.
LEAVERS_PER_TURN = 4

Start = Callable[[bool], None]  # It is told whether its member acts alone.


class Turns:
    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, dict[Hashable, Start]] = OrderedDict()
        self._group_of: dict[Hashable, Hashable] = {}  # for the members that wait
        self._acting: set[Hashable] = set()
        self._leavers = 0

    def join(self, member: Hashable, group: Hashable, start: Start) -> None:
        """Groups take turns, and a group's turn goes to the member that joined last."""
        self.leave(member)
        self._groups.setdefault(group, {})[member] = start
        self._group_of[member], self._leavers = group, 0
        asyncio.get_running_loop().call_soon(self._advance)

    def leave(self, member: Hashable) -> None:
        if member in self._acting:
            self._acting.remove(member)
            self._leavers += 1
            asyncio.get_running_loop().call_soon(self._advance)
        elif member in self._group_of:
            group = self._group_of.pop(member)
            del self._groups[group][member]
            if not self._groups[group]:
                del self._groups[group]

    def _advance(self) -> None:
        turns = max(self._leavers // LEAVERS_PER_TURN, 1)
        while self._groups and len(self._acting) < turns:
            group, members = self._groups.popitem(last=False)
            member, start = members.popitem()
            if members:
                self._groups[group] = members
            del self._group_of[member]
            self._acting.add(member)
            start(turns == 1)
