"""The waiting requests, in an order that shares the seats among calls."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain

from longstride.scheduler.request import Call, Request


class WaitingQueue:
    def __init__(self, largest_group: int) -> None:
        self._largest_group = largest_group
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
        """One that has run goes first in its call, and first of all if that call has rank 0."""
        call = request.call
        call.waiting[request] = self._calls[call] = None
        call.group = min(request.prompt.choices, self._largest_group)
        self._count += 1
        if request.started:
            call.waiting.move_to_end(request, last=False)
            if not call.rank(len(call.running)):
                self._calls.move_to_end(call, last=False)

    def discard(self, request: Request) -> None:
        call = request.call
        if request in call.waiting:
            del call.waiting[request]
            self._count -= 1
            call.dequeued += not request.started
            if not call.waiting:
                del self._calls[call]
            elif call.dequeued % call.group == 0:
                self._calls.move_to_end(call)

    def ahead_of(self, choices: int) -> int:
        """How many requests a new call would wait for, as calls take turns."""
        return sum(min(len(call.waiting), choices) for call in self._calls)

    def in_fair_order(
        self, widest: int, leads: Callable[[Request], bool]
    ) -> Iterator[tuple[int, Request]]:
        """Each request with its call's claim by its turn.

        Within a rank, calls go first that could preempt one which holds `widest` seats. A call that
        holds none offers only its first request, if that `leads` others which must wait for it.
        """

        def place(call: Call, seats: int, turn: int) -> tuple[int, bool, int, int, Call]:
            return call.rank(seats), call.claim(seats) >= widest, turn, seats, call

        heap = [place(call, len(call.running), turn) for turn, call in enumerate(self._calls)]
        heapq.heapify(heap)
        rest: dict[Call, Iterator[Request]] = {}
        while heap:
            _, _, turn, seats, call = heapq.heappop(heap)
            if request := next(rest.setdefault(call, iter(call.waiting)), None):
                yield call.claim(seats), request
                if seats or not leads(request):
                    heapq.heappush(heap, place(call, seats + 1, turn))
