"""Decides which waiting requests start to run.

For each plan, `select_candidates` takes requests from the queue in its fair order, and the
scheduler calls `try_admit` on those for which the round has tokens left. A candidate goes on
waiting if its pages are not available, if a running prefill is about to cache much of its prompt,
or if the plan has already done its share of admission work.
"""

from collections.abc import Iterator
from itertools import islice

from longstride.scheduler.kv_cache import CacheHit, KVCacheManager
from longstride.scheduler.preemption import Preemptor
from longstride.scheduler.request import Prompt, Request
from longstride.scheduler.running import RunningSet
from longstride.scheduler.waiting import MAX_GROUP_SHARE, Candidate, WaitingQueue
from longstride.v1.worker_pb2 import Plan

# A request waits for another's prefill if that adds at least this many tokens to its cache hit.
MIN_SHARED_PREFILL_TOKENS = 64
# Once a plan has looked up or sent this many bytes of prompts and settings, the rest wait a round.
MAX_ADMISSION_BYTES = 2**21
TOKEN_BYTES = 4
# Later requests may overtake one that waits for pages, until they hold this share of its need.
MAX_OVERTAKING_SHARE = 0.25


class AdmissionControl:
    """Admits requests to one plan at a time. `select_candidates` begins each plan."""

    def __init__(self, queue: WaitingQueue, running: RunningSet, kv_cache: KVCacheManager) -> None:
        self._queue = queue
        self._running = running
        self._kv_cache = kv_cache
        self._preemptor = Preemptor(running, kv_cache)
        # The rest describes the plan being made.
        self._prefilling: list[Request] = []
        self._head: Request | None = None  # the first candidate that has not been admitted
        self._num_reserved_pages = 0  # kept from later candidates for the head
        self._num_bytes_left = 0

    def select_candidates(self, admit_new: bool) -> list[Request]:
        """Return a waiting request for each free future index, and preempt to make room for more.

        Unless `admit_new` is set, only requests that have run before are considered.
        """
        running, free_indices = self._running, self._running.free_future_indices
        if not (self._queue if admit_new else self._queue.num_started):
            return []
        widest = max((len(request.share.running) for request in running.requests), default=0)
        if not free_indices and widest < 2:
            return []  # A share is never preempted from its only request.
        self._prefilling = [r for r in running.requests if r.num_computed_tokens < r.prefill_end]
        self._head, self._num_reserved_pages, self._num_bytes_left = None, 0, MAX_ADMISSION_BYTES

        # If a whole group would not fit, the shares that can preempt go first.
        is_nearly_full = len(free_indices) < MAX_GROUP_SHARE * running.capacity
        num_free_soon = len(free_indices) + len(running.stopping)
        candidates: list[Candidate] = []
        for candidate in self._ready_candidates(admit_new, widest if is_nearly_full else 0):
            has_index = len(candidates) < num_free_soon
            if not (has_index or self._preemptor.free_future_index(candidate.preemption_threshold)):
                break
            candidates.append(candidate)

        del candidates[len(free_indices) :]  # The rest wait for the stopping requests' indices.
        if candidates:
            head, threshold = candidates[0]
            num_missing = self._reserve_for_head(head, self._kv_cache.find_cache_hit(head))
            self._preemptor.free_pages(head, num_missing, threshold)
        return [candidate.request for candidate in candidates]

    def try_admit(self, request: Request, plan: Plan) -> bool:
        """Start a candidate and add its admission to the plan. Return False if it must wait."""
        # Attempts for other requests must not shut out the head: none of them may be able to run.
        if self._num_bytes_left <= 0 and request is not self._head:
            return False
        num_reserved = 0 if self._may_overtake_head(request) else self._num_reserved_pages
        if num_reserved > self._kv_cache.pool.num_available() or self._awaits_prefill(request):
            return False
        self._num_bytes_left -= TOKEN_BYTES * request.num_tokens + request.call.job_bytes
        cache_hit = self._kv_cache.find_cache_hit(request)
        if self._num_missing_pages(request, cache_hit) + num_reserved > 0:
            if self._head is None:
                self._reserve_for_head(request, cache_hit)
            return False
        if request is self._head:
            self._head, self._num_reserved_pages = None, 0
        plan.admissions.append(self._running.start(request, cache_hit))
        self._prefilling.append(request)
        return True

    def ask_for_snapshots(self, candidates: list[Request]) -> None:
        """Have this plan's admissions store a snapshot where the candidates left over part."""
        for request in candidates:
            if request not in self._running.requests:
                self._awaits_prefill(request)

    def num_tokens_to_prefill(self, request: Request) -> int:
        """Return the prefill that no plan covers yet. For a waiting request, it is an estimate."""
        if request in self._running.requests:
            return request.prefill_end - request.num_prefill_planned
        return request.num_tokens - self._kv_cache.estimate_hit_tokens(request)

    def _ready_candidates(self, admit_new: bool, widest_share: int) -> Iterator[Candidate]:
        """Yield the front of the queue, without the requests that wait for another's prefill."""
        order = self._queue.in_fair_order(widest_share, self._blocks_other_choices)
        order = (candidate for candidate in order if admit_new or candidate.request.started)
        num_pages_hashed, offered_prompts = 0, set[Prompt]()
        # This takes a copy, because preemption changes the queue while the caller iterates.
        for candidate in list(islice(order, 2 * self._running.capacity)):
            prompt = candidate.request.prompt
            num_keys = len(prompt.page_keys)
            if not self._awaits_prefill(candidate.request, prompt in offered_prompts):
                offered_prompts.add(prompt)
                yield candidate
            num_pages_hashed += len(prompt.page_keys) - num_keys
            if TOKEN_BYTES * self._kv_cache.page_size * num_pages_hashed > MAX_ADMISSION_BYTES:
                return

    def _blocks_other_choices(self, request: Request) -> bool:
        """Return whether the other choices of a prompt will wait for this request's prefill."""
        if request.prompt.num_choices == 1 or not self._kv_cache.can_share_prefill():
            return False
        worth_sharing = MIN_SHARED_PREFILL_TOKENS + self._kv_cache.page_size
        return self.num_tokens_to_prefill(request) > worth_sharing

    def _awaits_prefill(self, request: Request, prompt_is_starting: bool = False) -> bool:
        """Return whether another request's prefill will add enough to this one's cache hit.

        `prompt_is_starting` says that another choice of the same prompt is about to be admitted.
        """
        wanted = self._kv_cache.find_wanted_page(request, MIN_SHARED_PREFILL_TOKENS)
        if wanted is None:
            return False
        if prompt_is_starting and self._kv_cache.can_share_prefill():
            return True
        return any(
            self._kv_cache.promise_hit(other, request, *wanted)
            for other in self._prefilling
            if other in self._running.requests  # It may have been preempted for this plan.
        )

    def _num_missing_pages(self, request: Request, cache_hit: CacheHit) -> int:
        """Return the pages that an admission lacks, which is negative if some would be left."""
        # Without a page of headroom for each running request, the next round would retract it.
        headroom = len(self._running.requests)
        num_new = self._kv_cache.num_pages_needed(request) - cache_hit.num_pages
        return num_new + headroom - self._kv_cache.pool.num_available(keeping=cache_hit.pages)

    def _reserve_for_head(self, request: Request, cache_hit: CacheHit) -> int:
        """Keep the pages that a request needs from later candidates. Return how many it lacks."""
        num_missing = self._num_missing_pages(request, cache_hit)
        self._head = request
        self._num_reserved_pages = num_missing + self._kv_cache.pool.num_available()
        return num_missing

    def _may_overtake_head(self, request: Request) -> bool:
        """Return whether a request may take the head's pages. Small ones may, but not for ever."""
        head, kv_cache = self._head, self._kv_cache
        if head is None or request is head:
            return True
        share = request.share
        if share.rank(len(share.running)) > head.share.rank(len(head.share.running)):
            return False
        head_need = kv_cache.num_pages_needed(head)
        allowance = min(MAX_OVERTAKING_SHARE * head_need, kv_cache.pool.size - head_need)
        # Each request counts with its page of headroom.
        room = allowance - kv_cache.num_pages_needed(request) - 1
        overtakers = (r for r in self._running.requests if r.place.number > head.place.number)
        return room >= 0 and sum(len(r.page_table.pages) + 1 for r in overtakers) <= room
