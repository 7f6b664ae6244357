"""Decides which requests run, and gives each its future index and its pages.

Calls, not requests, get equal shares. The call with the fewest running requests is admitted first,
and takes the place of a choice from a call that has at least two more. But the choices of a prompt
take their turn as a group, which only a narrower call may split.
"""

import time
from collections.abc import Iterator
from itertools import islice

from longstride.scheduler import metrics
from longstride.scheduler.kv_cache import CacheHit, KVCacheManager
from longstride.scheduler.request import Prompt, Request
from longstride.scheduler.waiting import WaitingQueue
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Plan

# A request waits for another's prefill if that saves it this many tokens.
WORTH_WAITING_TOKENS = 64
# Once a plan has looked up or sent this much of prompts and settings, the others wait a round.
ADMISSION_BYTES = 2**21
# Later requests may pass one that waits for pages, while they hold this share of its need.
PASSING_SHARE = 0.25
# The most of the seats that one turn gives to the choices of a prompt.
GROUP_SHARE = 0.125
# A group gives up pages only to a request that needs less than this share of what it holds.
SPLITTING_SHARE = 0.25


class Seating:
    def __init__(self, replica: Replica) -> None:
        self.kv_cache = KVCacheManager(replica)
        self.pool = self.kv_cache.pool
        self.running: dict[Request, None] = {}  # an ordered set, oldest admission first
        # No more requests run than a round has rows for, so no decoding request misses a round.
        self._seats = min(
            replica.max_running_requests, replica.max_batch_tokens, replica.max_logit_rows
        )
        self.queue = WaitingQueue(max(int(GROUP_SHARE * self._seats), 1))
        self._future_indices = list(reversed(range(self._seats)))
        self._page_size = replica.page_size
        self._leaving: set[Request] = set()  # not running, but named by a round in flight
        # Of the plan being made.
        self._prefilling: list[Request] = []
        self._next: Request | None = None  # the first in line that has not been admitted
        self._kept_pages = self._bytes_left = 0  # for that one; of ADMISSION_BYTES

    def unseat(self, request: Request) -> None:
        """It returns to the queue unless it has ended. Rounds in flight keep its seat and pages."""
        del self.running[request], request.call.running[request]
        self._leaving.add(request)
        self.settle(request)

    def settle(self, request: Request) -> None:
        """Completes `unseat`, if no round in flight names the request any more."""
        if not request.in_flight and request in self._leaving:
            self._leaving.remove(request)
            self.kv_cache.free(request)
            self._future_indices.append(request.future_index)
            if not request.ended:
                self.queue.add(request)

    def retract(self) -> None:
        """Unseats the newest request of the calls that have the most. A group counts as one."""
        self.unseat(max(reversed(self.running), key=lambda r: r.call.rank(len(r.call.running) - 1)))
        metrics.RETRACTIONS.inc()

    def reserve(self, may_retract: bool) -> bool:
        """Tops up the pages of every running request. False if that takes a retraction."""
        for request in list(self.running):
            while request in self.running and not self.kv_cache.grow(request):
                if not may_retract:
                    return False
                self.retract()
        return True

    def candidates(self, admitting: bool) -> list[Request]:
        """Begins a plan. Returns a waiting request for each free seat, and makes room for more.

        Unless `admitting`, only requests that have run before are considered.
        """
        free = len(self._future_indices)
        if not self.queue:
            return []
        widest = max((len(request.call.running) for request in self.running), default=0)
        if not free and widest < 2:
            return []
        self._prefilling = [r for r in self.running if r.committed < r.prefill_end]
        self._next, self._kept_pages, self._bytes_left = None, 0, ADMISSION_BYTES
        line: list[tuple[int, Request]] = []
        coming = free + len(self._leaving)
        seats_are_scarce = free < GROUP_SHARE * self._seats
        for claim, request in self._line(admitting, widest if seats_are_scarce else 0):
            if len(line) >= coming and not self._preempt(claim):
                break
            line.append((claim, request))
        free = len(self._future_indices)
        if line and free:
            claim, head = line[0]
            shortage = self._keep_pages(head, self.kv_cache.find_cache_hit(head))
            shortage -= sum(
                self.pool.unshared(request.page_table.pages) for request in self._leaving
            )
            if 0 < shortage <= self._preemptible_pages(claim):
                while shortage > 0 and self._owes_pages(head) and (freed := self._preempt(claim)):
                    shortage -= freed
        return [request for _, request in line[:free]]

    def tokens_to_prefill(self, request: Request) -> int:
        """For a waiting request, an estimate."""
        if request in self.running:
            return request.prefill_end - request.prefill_planned
        return request.length - self.kv_cache.estimate_hit_tokens(request)

    def admit(self, request: Request, plan: Plan) -> bool:
        """Seats one of the candidates, unless it must wait."""
        # Others' attempts must not use up the turn of the first in line: none may be able to run.
        if self._bytes_left <= 0 and request is not self._next:
            return False
        kept = 0 if self._may_pass(request) else self._kept_pages
        if kept > self.pool.available() or self._awaits_prefill(request):
            return False
        self._bytes_left -= 4 * request.length + request.call.job_bytes
        cached = self.kv_cache.find_cache_hit(request)
        if self._shortage(request, cached) + kept > 0:
            if self._next is None:
                self._keep_pages(request, cached)
            return False
        if request is self._next:
            self._next, self._kept_pages = None, 0
        self.queue.discard(request)
        self.running[request] = request.call.running[request] = None
        self._prefilling.append(request)
        plan.admissions.append(request.admit(self._future_indices.pop(), cached.page_table()))
        self.kv_cache.allocate(request, cached)
        if not request.started:
            request.started = True
            request.cached_tokens = min(request.committed, request.prompt_length)
            metrics.QUEUE_TIME.observe(time.monotonic() - request.arrived)
            metrics.PROMPT_TOKENS.inc(request.prompt_length)
            metrics.CACHED_TOKENS.inc(request.cached_tokens)
        return True

    def _line(self, admitting: bool, widest: int) -> Iterator[tuple[int, Request]]:
        """The front of the queue, without the requests that would not take a seat now."""
        order = self.queue.in_fair_order(widest, self._leads)
        order = (each for each in order if admitting or each[1].started)
        hashed, prompts = 0, set[Prompt]()
        for claim, request in list(islice(order, 2 * self._seats)):
            known = len(request.prompt.page_keys)
            if not self._awaits_prefill(request, request.prompt in prompts):
                prompts.add(request.prompt)
                yield claim, request
            hashed += 4 * self._page_size * (len(request.prompt.page_keys) - known)
            if hashed > ADMISSION_BYTES:
                return

    def _leads(self, request: Request) -> bool:
        """Whether other choices of its prompt will wait for its prefill."""
        return (
            self.kv_cache.prefix_caching
            and request.prompt.choices > 1
            and (self.tokens_to_prefill(request) > WORTH_WAITING_TOKENS + self._page_size)
        )

    def _awaits_prefill(self, request: Request, follows_choice: bool = False) -> bool:
        """Whether a prefill will publish enough of this request's pages.

        With `follows_choice`, another choice of its prompt is about to begin one.
        """
        wanted = self.kv_cache.find_wanted_page(request, WORTH_WAITING_TOKENS)
        return wanted is not None and (
            follows_choice or any(self.kv_cache.will_publish(r, *wanted) for r in self._prefilling)
        )

    def _shortage(self, request: Request, cached: CacheHit) -> int:
        # A page of headroom for each running request, or the next round would retract this one.
        missing = self.kv_cache.num_pages_needed(request) - cached.num_pages + len(self.running)
        return missing - self.pool.available(keeping=cached.pages)

    def _keep_pages(self, request: Request, cached: CacheHit) -> int:
        """Keeps from later requests what this one needs. Returns its shortage."""
        shortage = self._shortage(request, cached)
        self._next, self._kept_pages = request, shortage + self.pool.available()
        return shortage

    def _may_pass(self, request: Request) -> bool:
        """A small request may take pages that are kept for a large one, but not for ever."""
        if (first := self._next) is None or request is first:
            return True
        if request.call.rank(len(request.call.running)) > first.call.rank(len(first.call.running)):
            return False
        need = self.kv_cache.num_pages_needed(first)
        room = (
            min(PASSING_SHARE * need, self.pool.size - need)
            - self.kv_cache.num_pages_needed(request)
            - 1
        )
        later = (each for each in self.running if each.arrived > first.arrived)
        return room >= 0 and sum(len(each.page_table.pages) + 1 for each in later) <= room

    def _victim(self) -> Request:
        return max(reversed(self.running), key=lambda request: len(request.call.running))

    def _preemptible_pages(self, claim: int) -> int:
        """An upper bound on what `_preempt` can free."""
        calls = {request.call for request in self.running}
        return sum(
            len(each.page_table.pages)
            for call in calls
            for each in islice(call.running, claim, None)
        )

    def _owes_pages(self, request: Request) -> bool:
        """Whether the widest call must give up pages, though that may split its group."""
        call = self._victim().call
        if len(call.running) > call.group:
            return True
        held = set[int]().union(*(each.page_table.pages for each in call.running))
        return self.kv_cache.num_pages_needed(request) < SPLITTING_SHARE * len(held)

    def _preempt(self, claim: int) -> int:
        """Unseats a request of a call with more seats than `claim`. Returns the pages freed."""
        if not self.running or len((victim := self._victim()).call.running) <= claim:
            return 0
        victim.call.split |= len(victim.call.running) <= victim.call.group
        freed = self.pool.unshared(victim.page_table.pages)
        self.unseat(victim)
        metrics.PREEMPTIONS.inc()
        return max(freed, 1)
