"""Preempts requests of a call that runs many, to make room for a call that runs few.

Preemption serves fairness, and counts in `preemptions_total`. It differs from a *retraction*
(`RunningSet.retract`), which gives up a request's KV because the running requests have outgrown the
pool or the draft worker was replaced. Either way, the request waits and later prefills again.
"""

from itertools import islice

from longstride.scheduler import metrics
from longstride.scheduler.kv_cache import KVCacheManager
from longstride.scheduler.request import Request
from longstride.scheduler.running import RunningSet

# A group is split for its pages only by a request that needs less than this share of them.
GROUP_SPLIT_SHARE = 0.25


class Preemptor:
    """Takes requests only from shares that run more than a `Share.preemption_threshold`."""

    def __init__(self, running: RunningSet, kv_cache: KVCacheManager) -> None:
        self._running = running
        self._kv_cache = kv_cache

    def free_future_index(self, threshold: int) -> bool:
        """Preempt one request, and return True, if any share runs more than `threshold`."""
        victim = self._choose_victim(threshold)
        if victim:
            self._preempt(victim)
        return victim is not None

    def free_pages(self, request: Request, num_missing: int, threshold: int) -> None:
        """Preempt for the pages that a waiting request lacks, unless too few could be freed."""
        # Stopping requests are about to free theirs anyway.
        num_missing -= sum(map(self._kv_cache.num_pages_freed_by, self._running.stopping))
        if not 0 < num_missing <= self._max_preemptible_pages(threshold):
            return
        while num_missing > 0:
            victim = self._choose_victim(threshold)
            if not victim or not self._may_take_pages(victim, request):
                return
            num_missing -= max(self._kv_cache.num_pages_freed_by(victim), 1)
            self._preempt(victim)

    def _choose_victim(self, threshold: int) -> Request | None:
        """Return the newest request of the shares that run the most, if over `threshold`."""
        newest_first = reversed(self._running.requests)
        victim = max(newest_first, key=lambda request: len(request.share.running), default=None)
        return victim if victim and len(victim.share.running) > threshold else None

    def _max_preemptible_pages(self, threshold: int) -> int:
        """Return an upper bound on the pages that preemption can free."""
        shares = {request.share for request in self._running.requests}
        victims = (
            request for share in shares for request in islice(share.running, threshold, None)
        )
        return sum(len(request.page_table.pages) for request in victims)

    def _may_take_pages(self, victim: Request, request: Request) -> bool:
        """Return False if that would split the victim's group for a request of similar size."""
        share = victim.share
        if len(share.running) > share.group_size:
            return True
        group_pages = set[int]().union(*(choice.page_table.pages for choice in share.running))
        return self._kv_cache.num_pages_needed(request) < GROUP_SPLIT_SHARE * len(group_pages)

    def _preempt(self, victim: Request) -> None:
        victim.share.group_was_split |= len(victim.share.running) <= victim.share.group_size
        self._running.stop(victim)
        metrics.PREEMPTIONS.inc()
