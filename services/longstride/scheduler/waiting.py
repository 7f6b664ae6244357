"""The waiting requests, in an order that gives each call, not each request, an equal share.

The share that runs the fewest requests goes first (`Share.rank`). Shares that run equally many are
served round-robin, one group of choices at a time.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from longstride.scheduler.priority import PriorityOrder
from longstride.scheduler.request import Request
from longstride.scheduler.share import Share

# The largest group of choices, as a share of the requests that can run at once.
MAX_GROUP_SHARE = 0.125


class Candidate(NamedTuple):
    """A waiting request that is up for admission."""

    request: Request
    preemption_threshold: int  # its share's, once the candidates before it are running


class WaitingQueue:
    """Holds the shares that have waiting requests. Each share holds those requests itself."""

    def __init__(self, max_running_requests: int) -> None:
        self._max_group_size = max(int(MAX_GROUP_SHARE * max_running_requests), 1)
        self._shares: OrderedDict[Share, None] = OrderedDict()  # least recently served first
        self._priorities = PriorityOrder()
        self._num_requests = 0
        self.num_started = 0  # of the waiting requests, those that have run before

    def __len__(self) -> int:
        return self._num_requests

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(share.waiting.values() for share in self._shares)

    def add(self, request: Request) -> None:
        """Queue a request. One that has run goes first in its share, and of all at rank 0."""
        share = request.share
        share.waiting[request.place], self._shares[share] = request, None
        self._num_requests += 1
        if request.started:
            self.num_started += 1
            share.waiting.move_to_end(request.place, last=False)
            if share.rank(len(share.running)) == 0:
                self._shares.move_to_end(share, last=False)
        else:
            share.group_size = min(request.prompt.num_choices, self._max_group_size)
            self._priorities.add(request)

    def discard(self, request: Request) -> None:
        """Remove a request if it is waiting. Its share moves to the back after each whole group."""
        if request.place not in request.share.waiting:
            return
        if request.started:
            self.num_started -= 1
        else:
            self._priorities.remove(request)
        share = request.share
        del share.waiting[request.place]
        self._num_requests -= 1
        share.num_dequeued += not request.started
        if not share.waiting:
            del self._shares[share]
        elif share.num_dequeued % share.group_size == 0:
            self._shares.move_to_end(share)

    def num_ahead_of_call(self, num_requests: int) -> int:
        """Return how many places would be ahead of the last of a new call's."""
        return sum(min(len(share.waiting), num_requests) for share in self._shares)

    def in_fair_order(
        self, widest_share: int, blocks_other_choices: Callable[[Request], bool]
    ) -> Iterator[Candidate]:
        """Yield the requests in order of admission, as if each one yielded had started to run.

        Among shares of equal rank, those go first that could preempt from one that runs
        `widest_share` requests. A share that runs none offers only its first request, if the other
        choices would wait for that request's prefill.
        """

        def heap_entry(share: Share, num_running: int, position: int) -> tuple:
            cannot_preempt = share.preemption_threshold(num_running) >= widest_share
            return share.rank(num_running), cannot_preempt, position, num_running, share

        heap = [heap_entry(share, len(share.running), i) for i, share in enumerate(self._shares)]
        heapq.heapify(heap)
        remaining: dict[Share, Iterator[Request]] = {}
        fill_place = self._priorities.begin_pass()
        while heap:
            _, _, position, num_running, share = heapq.heappop(heap)
            if holder := next(remaining.setdefault(share, iter(share.waiting.values())), None):
                request = fill_place(holder)
                yield Candidate(request, share.preemption_threshold(num_running))
                if num_running or not blocks_other_choices(request):
                    heapq.heappush(heap, heap_entry(share, num_running + 1, position))
