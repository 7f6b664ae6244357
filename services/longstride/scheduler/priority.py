"""Orders each tenant's waiting requests by priority, by having them trade places.

The queue picks the next place without regard to priority, and only then is the place given to its
tenant's most urgent request. That request also runs on the place's share. So no priority changes
which tenant has the next turn, or who may preempt whom. A request that has run no longer trades.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable

from longstride.scheduler.request import Request


class PriorityOrder:
    """Holds each tenant's waiting requests that have never run, most urgent first."""

    def __init__(self) -> None:
        self._by_tenant: defaultdict[bytes, list[Request]] = defaultdict(list)

    def add(self, request: Request) -> None:
        insort(self._by_tenant[request.call.tenant], request, key=_urgency)

    def remove(self, request: Request) -> None:
        """Forget a request. One that is cancelled gives up its own place, if that is unused."""
        requests = self._by_tenant[request.call.tenant]
        del requests[bisect_left(requests, _urgency(request), key=_urgency)]
        if not requests:
            del self._by_tenant[request.call.tenant]
        holder = request.own_place.share.waiting.get(request.own_place)
        if request.ended and holder and not holder.started:
            _trade_places(request, holder)

    def begin_pass(self) -> Callable[[Request], Request]:
        """Return a function to call with the holder of each place, from the front of the queue.

        It returns the request that holds the place afterwards.
        """
        placed: set[Request] = set()
        first_unplaced: defaultdict[bytes, int] = defaultdict(int)

        def fill_place(holder: Request) -> Request:
            if holder.started:
                return holder
            tenant = holder.call.tenant
            while (first := self._by_tenant[tenant][first_unplaced[tenant]]) in placed:
                first_unplaced[tenant] += 1
            # Equal priorities keep the fair order, so one that has lost its place takes the next.
            if first.call.priority < holder.call.priority or first.place is not first.own_place:
                _trade_places(first, holder)
                holder = first
            placed.add(holder)
            return holder

        return fill_place


def _urgency(request: Request) -> tuple[int, int]:
    return request.call.priority, request.own_place.number


def _trade_places(first: Request, second: Request) -> None:
    first.place, second.place = second.place, first.place
    for request in first, second:
        request.share.waiting[request.place] = request
