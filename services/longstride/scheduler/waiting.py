"""The waiting requests, in an order that gives each call, not each request, an equal share.

The call that runs the fewest requests goes first (`Call.priority`). Calls that run equally many
are served round-robin, one group of choices at a time.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from longstride.scheduler.request import Call, Request

# The largest group of choices, as a share of the requests that can run at once.
MAX_GROUP_SHARE = 0.125


class Candidate(NamedTuple):
    """A waiting request that is up for admission."""

    request: Request
    preemption_threshold: int  # its call's, once the candidates before it are running


class WaitingQueue:
    """Holds the calls that have waiting requests. Each call holds those requests itself."""

    def __init__(self, max_running_requests: int) -> None:
        self._max_group_size = max(int(MAX_GROUP_SHARE * max_running_requests), 1)
        self._calls: OrderedDict[Call, None] = OrderedDict()  # least recently served first
        self._num_requests = 0

    def __len__(self) -> int:
        return self._num_requests

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(call.waiting for call in self._calls)

    @property
    def has_started_requests(self) -> bool:
        """Whether any waiting request has run before. Such a request is the first of its call."""
        return any(next(iter(call.waiting)).started for call in self._calls)

    def add(self, request: Request) -> None:
        """Queue a request. One that has run goes first in its call, and of all at priority 0."""
        call = request.call
        call.waiting[request] = self._calls[call] = None
        call.group_size = min(request.prompt.num_choices, self._max_group_size)
        self._num_requests += 1
        if request.started:
            call.waiting.move_to_end(request, last=False)
            if call.priority(len(call.running)) == 0:
                self._calls.move_to_end(call, last=False)

    def discard(self, request: Request) -> None:
        """Remove a request if it is waiting. Its call moves to the back after each whole group."""
        call = request.call
        if request in call.waiting:
            del call.waiting[request]
            self._num_requests -= 1
            call.num_dequeued += not request.started
            if not call.waiting:
                del self._calls[call]
            elif call.num_dequeued % call.group_size == 0:
                self._calls.move_to_end(call)

    def num_ahead_of_call(self, num_requests: int) -> int:
        """Return how many requests would be admitted before the last of a new call's."""
        return sum(min(len(call.waiting), num_requests) for call in self._calls)

    def in_fair_order(
        self, widest_call: int, blocks_other_choices: Callable[[Request], bool]
    ) -> Iterator[Candidate]:
        """Yield the requests in order of admission, as if each one yielded had started to run.

        Among calls of equal priority, those go first that could preempt from a call that runs
        `widest_call` requests. A call that runs none offers only its first request, if the other
        choices would wait for that request's prefill.
        """

        def heap_entry(call: Call, num_running: int, position: int) -> tuple:
            cannot_preempt = call.preemption_threshold(num_running) >= widest_call
            return call.priority(num_running), cannot_preempt, position, num_running, call

        heap = [heap_entry(call, len(call.running), i) for i, call in enumerate(self._calls)]
        heapq.heapify(heap)
        remaining: dict[Call, Iterator[Request]] = {}
        while heap:
            _, _, position, num_running, call = heapq.heappop(heap)
            if request := next(remaining.setdefault(call, iter(call.waiting)), None):
                yield Candidate(request, call.preemption_threshold(num_running))
                if num_running or not blocks_other_choices(request):
                    heapq.heappush(heap, heap_entry(call, num_running + 1, position))
