"""Gives requests their KV pages, and shares full pages through the prefix cache.

This is the only part of the scheduler that reads the replica's cache specs. One page id addresses
that page in every layer, so a page is kept for as long as any layer may read it. Pages cannot
restore a recurrent state, so with one a hit must end at a snapshot, which goes with its last page.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from longstride.scheduler.pages import PagePool, PageTable
from longstride.scheduler.request import Request
from longstride.scheduler.snapshot_planner import SnapshotPlanner
from longstride.scheduler.snapshots import Snapshot, SnapshotPool
from longstride.v1.job_pb2 import Replica


class CacheHit(NamedTuple):
    """The prefix of a request that needs no prefill."""

    num_skipped: int  # leading pages that lie behind the sliding window, and so are not needed
    pages: list[int]  # the cached pages that follow those
    snapshot: Snapshot | None = None  # the recurrent state at their end

    @property
    def num_pages(self) -> int:
        return self.num_skipped + len(self.pages)

    def page_ids(self) -> list[int]:
        """Return the start of the workers' page table. Any valid id will do for a skipped page."""
        return self.pages[:1] * self.num_skipped + self.pages


class KVCacheManager:
    """Owns both pools, and is the only writer of each request's page table and cache keys."""

    def __init__(self, replica: Replica) -> None:
        self.snapshots = SnapshotPool(replica.snapshots)
        self.pool = PagePool(replica.pages, on_evict=self.snapshots.discard)
        self.page_size = replica.page_size
        has_state = any(spec.bytes_per_request for spec in replica.caches)
        self.prefix_caching = not has_state or replica.snapshots > 0
        self.snapshot_planner = (
            SnapshotPlanner(self.snapshots, replica, self._key) if replica.snapshots else None
        )
        windows = [spec.window for spec in replica.caches if spec.bytes_per_token]
        self._window = max(windows) if windows and all(windows) else 0  # 0 keeps every page
        self._token_shift = replica.token_shift
        # Room for the longest run of the round being planned, and of the one not yet reported.
        self._num_reserved_tokens = 2 * replica.max_run

    def num_pages_needed(self, request: Request) -> int:
        """Return how long the request's page table must be before it joins a round."""
        num_tokens = min(request.max_length, request.num_tokens + self._num_reserved_tokens)
        return -(-num_tokens // self.page_size)

    def allocate(self, request: Request, cache_hit: CacheHit) -> None:
        """Give a request that is being admitted its cached pages, and new ones for the rest."""
        self.pool.share(cache_hit.pages)
        request.page_table = PageTable(
            list(cache_hit.pages),
            num_released=cache_hit.num_skipped,
            num_published=cache_hit.num_pages,
        )
        self.grow(request)
        if self.snapshot_planner:
            num_matched = request.prompt.num_matched_pages
            self.snapshot_planner.start(request, cache_hit.snapshot, num_matched)

    def grow(self, request: Request) -> bool:
        """Add the pages that the request's next round needs. Return False if too few are left."""
        table = request.page_table
        if num_missing := self.num_pages_needed(request) - table.num_released - len(table.pages):
            if num_missing > self.pool.num_available():
                return False
            new_pages = self.pool.allocate(num_missing)
            table.pages += new_pages
            table.unsent_pages += new_pages
        return True

    def take_unsent_pages(self, request: Request) -> list[int]:
        """Return the pages that the next plan must append to the workers' page table."""
        pages, request.page_table.unsent_pages = request.page_table.unsent_pages, []
        return pages

    def publish_and_release(self, request: Request) -> None:
        """Publish the pages and snapshots that a round filled. Release pages behind the window."""
        table, num_computed = request.page_table, request.num_computed_tokens
        if num_computed // self.page_size > table.num_published:
            for index in range(table.num_published, self._num_cacheable(request, num_computed)):
                page = table.pages[index - table.num_released]
                self.pool.publish(page, self._key(request, index))
                table.num_published += 1
            if self.snapshot_planner:
                self.snapshot_planner.publish(request)
        if self._window and (count := self._num_behind_window(num_computed) - table.num_released):
            # No round reads these again, so the workers' page tables may keep the stale ids.
            self.pool.release(table.pages[:count])
            del table.pages[:count]
            table.num_released += count

    def free(self, request: Request) -> None:
        """Release all of a request's pages. No round in flight may name the request."""
        self.pool.release(request.page_table.pages)
        request.page_table = PageTable()
        if self.snapshot_planner:
            self.snapshot_planner.free(request)

    def num_pages_freed_by(self, request: Request) -> int:
        """Return a lower bound on the pages that `free` would make available."""
        return self.pool.num_unshared(request.page_table.pages)

    def find_cache_hit(self, request: Request) -> CacheHit:
        """Return the longest prefix of the request from which its prefill can resume."""
        cache_hit = self._find_pages(request, self._max_hit_pages(request))
        request.prompt.num_matched_pages = cache_hit.num_pages
        while self.snapshot_planner and cache_hit.pages and not cache_hit.snapshot:
            snapshot = self.snapshots.find(partial(self._key, request), 0, cache_hit.num_pages)
            num_pages = snapshot.num_pages if snapshot else 0
            if cache_hit.num_skipped:  # An earlier window needs other pages.
                cache_hit = self._find_pages(request, num_pages)
            else:
                cache_hit = CacheHit(0, cache_hit.pages[:num_pages])
            if cache_hit.num_pages == num_pages:
                cache_hit = cache_hit._replace(snapshot=snapshot)
        request.prompt.num_hit_pages = cache_hit.num_pages
        return cache_hit

    def estimate_hit_tokens(self, request: Request) -> int:
        """Return the length of the request's cache hit as of the last lookup of its prompt."""
        return min(request.prompt.num_hit_pages, self._max_hit_pages(request)) * self.page_size

    def find_wanted_page(self, request: Request, min_gain: int) -> tuple[int, bytes] | None:
        """Return the index and key of the page that would add `min_gain` tokens to the cache hit.

        Return None if the hit cannot grow that much. This extends the prompt's last lookup
        instead of repeating it, so it is cheap enough to call for waiting requests in every round.
        """
        prompt, stop = request.prompt, self._max_hit_pages(request)
        start = min(prompt.num_matched_pages, stop)
        num_hit = start + len(self.pool.find(self._keys(request, start, stop)))
        prompt.num_matched_pages = num_hit
        if self.snapshot_planner:
            start = min(prompt.num_hit_pages, stop)
            snapshot = self.snapshots.find(partial(self._key, request), start, num_hit)
            num_hit = snapshot.num_pages if snapshot else start
        prompt.num_hit_pages = num_hit
        index = num_hit + (min_gain - 1) // self.page_size
        return (index, self._key(request, index)) if index < stop else None

    def can_share_prefill(self) -> bool:
        """Return whether a prefill that starts now can give other requests a hit."""
        return self.snapshots.has_room() if self.snapshot_planner else self.prefix_caching

    def promise_hit(self, running: Request, waiting: Request, index: int, key: bytes) -> bool:
        """Return whether the rest of a running prefill will give a waiting request a longer hit.

        `index` and `key` are the waiting request's wanted page. With recurrent state, this may
        have the running request store a snapshot where the two part.
        """
        stop = self._num_cacheable(running, running.prefill_end)
        if index >= stop or self._key(running, index) != key:
            return False
        if not self.snapshot_planner:
            return running.page_table.num_published <= index
        pages = range(min(stop, self._max_hit_pages(waiting)))
        num_common = bisect_left(
            pages, True, index, key=lambda i: self._key(running, i) != self._key(waiting, i)
        )
        return self.snapshot_planner.promise(running, waiting, num_common)

    def _find_pages(self, request: Request, stop: int) -> CacheHit:
        """Return the longest prefix of at most `stop` pages whose KV is cached.

        Under a sliding window only the last pages of that prefix must be cached. That matters,
        because a request releases its first pages first, so those are the first to be evicted.
        """
        while True:
            start = self._num_behind_window(stop * self.page_size)
            cache_hit = CacheHit(start, self.pool.find(self._keys(request, start, stop)))
            if not start or cache_hit.num_pages == stop:
                return cache_hit
            stop = cache_hit.num_pages  # Try the window that ends at the missing page.

    def _num_behind_window(self, num_computed: int) -> int:
        """Return how many leading pages no round reads once `num_computed` tokens have KV."""
        return max(num_computed - self._window, 0) // self.page_size if self._window else 0

    def _num_cacheable(self, request: Request, num_tokens: int) -> int:
        """Return how many pages within the request's first `num_tokens` can have a key.

        The last known token is never covered: it has no KV yet, or must run again for its logits.
        """
        if not self.prefix_caching:
            return 0
        return (
            max(min(num_tokens, request.num_tokens - max(1, self._token_shift)), 0)
            // self.page_size
        )

    def _max_hit_pages(self, request: Request) -> int:
        """Return the most pages that a hit may cover. Prompt scores need every position to run."""
        return 0 if request.num_unsent_scores else self._num_cacheable(request, request.num_tokens)

    def _keys(self, request: Request, start: int, stop: int) -> Iterator[bytes]:
        """Yield the keys of a range of pages, hashing each only when it is asked for."""
        return (self._key(request, index) for index in range(start, stop))

    def _key(self, request: Request, index: int) -> bytes:
        """Return a digest of the salt and of every token that a full page's KV depends on."""
        prompt = request.prompt
        if index < len(prompt.page_keys):
            return prompt.page_keys[index]
        # Keys that depend on no output are kept with the prompt, which its choices share.
        num_shared = max(request.num_prompt_tokens - self._token_shift, 0) // self.page_size
        first = 0 if index < num_shared else num_shared
        keys = prompt.page_keys if index < num_shared else request.output_page_keys
        while (new := first + len(keys)) <= index:
            parent = keys[-1] if keys else self._key(request, new - 1) if new else request.call.salt
            start = new * self.page_size
            tokens = request.token_range(start, start + self.page_size + self._token_shift)
            keys.append(sha256(parent + tokens.tobytes()).digest())
        return keys[index - first]
