"""The waiting requests, in an order that shares the seats among calls."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

from longstride.scheduler.request import Call, Request


class WaitingQueue:
    def __init__(self) -> None:
        self._calls: OrderedDict[Call, None] = OrderedDict()  # the longest without a turn first
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(call.waiting for call in self._calls)

    @property
    def has_started(self) -> bool:
        """Whether any request has run before. Such a one is at the head of its call."""
        return any(next(iter(call.waiting)).started for call in self._calls)

    def add(self, request: Request) -> None:
        """One that has run goes first in its call, and first of all if none of that call runs."""
        call = request.call
        call.waiting[request] = self._calls[call] = None
        self._count += 1
        if request.started:
            call.waiting.move_to_end(request, last=False)
            if not call.running:
                self._calls.move_to_end(call, last=False)

    def discard(self, request: Request) -> None:
        call = request.call
        if request in call.waiting:
            del call.waiting[request]
            self._count -= 1
            if call.waiting:
                self._calls.move_to_end(call)
            else:
                del self._calls[call]

    def ahead_of(self, choices: int) -> int:
        """How many requests a new call would wait for, as calls take turns."""
        return sum(min(len(call.waiting), choices) for call in self._calls)

    def in_fair_order(self) -> Iterator[tuple[int, Request]]:
        """Each request with the seats that its call holds by its turn, fewest first."""
        heap = [(len(call.running), turn, call) for turn, call in enumerate(self._calls)]
        heapq.heapify(heap)
        rest: dict[Call, Iterator[Request]] = {}
        while heap:
            seats, turn, call = heapq.heappop(heap)
            if request := next(rest.setdefault(call, iter(call.waiting)), None):
                yield seats, request
                heapq.heappush(heap, (seats + 1, turn, call))
