"""Chooses the positions at which requests store snapshots of their recurrent state.

A snapshot ends on a page boundary. Its slot is reserved before any plan names it, so a request
that waits for one knows that it will come. A snapshot that gets no slot is simply not taken.
"""

from bisect import insort
from collections.abc import Callable

from longstride.scheduler import metrics
from longstride.scheduler.request import Request
from longstride.scheduler.snapshots import Kind, Snapshot, SnapshotPool
from longstride.v1.job_pb2 import Replica

# A chat template may rewrite this many of a prompt's last tokens, such as `<think>`, next turn.
TEMPLATE_TOKENS = 8
# A prompt of twice this length also gets a snapshot this far before its end, for other questions.
QUESTION_TOKENS = 1024
DOCUMENT_DISCOUNT = 4  # Such a snapshot is taken to be this many times less likely to be hit.
ROLLING_TOKENS = 128  # the least distance from a request's last snapshot to a rolling one
# Cached pages that reach this far beyond a hit mark a shared prefix. After an earlier turn's
# snapshot it takes more, since the rest of an answer follows its last rolling snapshot.
MIN_SHARED_TOKENS, MIN_SHARED_TOKENS_AFTER_TURN = 64, 2 * ROLLING_TOKENS
MAX_RESERVED = 4  # for one request, since each may cost its prefill a round


class SnapshotPlanner:
    """The only writer of each request's `SnapshotTable`."""

    def __init__(
        self, pool: SnapshotPool, replica: Replica, page_key: Callable[[Request, int], bytes]
    ) -> None:
        self._pool, self._page_key = pool, page_key
        self._page_size, self._max_run = replica.page_size, replica.max_run
        self._num_unstable_tokens = TEMPLATE_TOKENS + replica.token_shift

    def start(self, request: Request, hit: Snapshot | None, num_matched_pages: int) -> None:
        """Reserve the snapshots of an admitted request's prompt.

        It resumes from `hit`, though the cache has its first `num_matched_pages` pages.
        """
        table, page_size = request.snapshot_table, self._page_size
        table.base_pages = table.latest_pages = start = hit.num_pages if hit else 0
        metrics.SNAPSHOT_MISSED_TOKENS.inc((num_matched_pages - start) * page_size)
        earlier = self._record_hit(request, hit) if hit else None
        end = (request.num_prompt_tokens - self._num_unstable_tokens) // page_size
        if end <= start:
            return

        prompt = Snapshot(table, Kind.PROMPT, end, end - start)
        min_shared = MIN_SHARED_TOKENS_AFTER_TURN if earlier else MIN_SHARED_TOKENS
        # A request that has run before matches its own pages.
        if not request.started and (num_matched_pages - start) * page_size >= min_shared:
            # Only for a call's first request are the matched pages sure to be another call's.
            proven = not request.call.has_started
            if num_matched_pages < end:
                shared = Snapshot(table, Kind.SHARED, num_matched_pages, num_matched_pages, proven)
                if earlier and earlier.kind is Kind.DOCUMENT:
                    shared.supersedes = earlier.owner
                self._reserve(request, shared)
                start, prompt.num_saved_pages = num_matched_pages, end - num_matched_pages
            else:
                prompt.proven = proven
        if earlier and earlier.kind is not Kind.DOCUMENT:  # the next turn of a conversation
            prompt.proven, prompt.supersedes = True, earlier.owner
            prompt.num_saved_pages += earlier.num_saved_pages
            table.answer_is_reused = earlier.kind is Kind.ROLLING or start > earlier.num_pages
        self._reserve(request, prompt)

        document = (request.num_prompt_tokens - QUESTION_TOKENS) // page_size
        if document < end and (document - start) * page_size >= QUESTION_TOKENS:
            num_saved = (document - start) // DOCUMENT_DISCOUNT
            self._reserve(request, Snapshot(table, Kind.DOCUMENT, document, num_saved))

    def promise(self, request: Request, waiting: Request, stop: int) -> bool:
        """Return whether a prefill will publish a snapshot that lengthens the hit of `waiting`.

        The two share `stop` pages. If no snapshot is near there, try to add one.
        """
        table, page_size = request.snapshot_table, self._page_size
        start = waiting.prompt.num_hit_pages
        best = max((s.num_pages for s in table.reserved if s.num_pages <= stop), default=0)
        if best > start and (stop - best) * page_size < MIN_SHARED_TOKENS:
            return True
        is_ahead = stop * page_size > request.num_prefill_planned
        shared = Snapshot(table, Kind.SHARED, stop, stop, proven=waiting.call is not request.call)
        if is_ahead and len(table.reserved) < MAX_RESERVED and self._reserve(request, shared):
            return True
        return (best - start) * page_size >= MIN_SHARED_TOKENS

    def limit_chunk(self, request: Request, chunk: int) -> int:
        """Return a chunk's length, cut at its first snapshot if it would pass two."""
        passed = self._passed_by_chunk(request, chunk)
        if len(passed) < 2:
            return chunk
        return passed[0].num_pages * self._page_size - request.num_prefill_planned

    def next_snapshot(self, request: Request, prefill_len: int) -> Snapshot | None:
        """Return the snapshot that the request's entry in the round being planned must name."""
        table = request.snapshot_table
        if prefill_len:
            passed = self._passed_by_chunk(request, prefill_len)
            end = min(request.num_prefill_planned + prefill_len, request.prefill_end - 1)
            snapshot = (
                passed[0] if passed else self._roll(request, request.num_prefill_planned, end)
            )
        elif table.reserved and self._position(table.reserved[-1]) >= request.prefill_end:
            snapshot = table.reserved[-1]  # Every round names it until a result has passed it.
        else:
            # The rounds in flight do not name it, so it must lie beyond their longest runs.
            start = request.num_tokens - 1 + request.num_emitting_rounds * self._max_run
            snapshot = self._roll(
                request, start, min(start + self._max_run, request.max_length - 1)
            )
        if snapshot:
            self._pool.pin(snapshot)
            table.latest_pages = snapshot.num_pages
            if snapshot.kind is not Kind.ROLLING:
                table.base_pages = snapshot.num_pages
        return snapshot

    def publish(self, request: Request) -> None:
        """Publish the snapshots that the reported rounds have passed. Their pages come first."""
        reserved = request.snapshot_table.reserved
        while reserved and self._position(reserved[0]) <= request.num_computed_tokens:
            snapshot = reserved.pop(0)
            self._pool.publish(snapshot, self._page_key(request, snapshot.num_pages - 1))

    def free(self, request: Request) -> None:
        """Release the slots that a request has not published."""
        reserved = request.snapshot_table.reserved
        while reserved:
            self._pool.release(reserved.pop())

    def _record_hit(self, request: Request, hit: Snapshot) -> Snapshot | None:
        """Pin and rank a snapshot that was hit. Return it if no other call has used it before."""
        metrics.SNAPSHOT_HITS.inc()
        self._pool.pin(hit)
        # A hit by the call that stored it, or after a retraction, says nothing about later calls.
        is_reuse = hit.owner.call_id != request.call.id and not request.started
        if is_reuse:
            if hit.reused:
                hit.kind = Kind.SHARED
            hit.proven = hit.reused = True
        self._pool.touch(hit)
        return hit if is_reuse and hit.kind is not Kind.SHARED else None

    def _roll(self, request: Request, start: int, stop: int) -> Snapshot | None:
        """Reserve a rolling snapshot after position `start` and up to `stop`, if one is due."""
        table, page_size = request.snapshot_table, self._page_size
        num_pages = stop // page_size
        is_due = (num_pages - table.latest_pages) * page_size >= ROLLING_TOKENS
        if not is_due or num_pages * page_size <= start:
            return None
        table.latest_pages = num_pages
        num_saved = num_pages - table.base_pages
        snapshot = Snapshot(table, Kind.ROLLING, num_pages, num_saved, table.answer_is_reused)
        return snapshot if self._reserve(request, snapshot) else None

    def _reserve(self, request: Request, snapshot: Snapshot) -> bool:
        """Reserve a slot for a snapshot, unless the cache already has that state."""
        is_known = self._position(snapshot) < request.num_tokens
        if is_known and self._page_key(request, snapshot.num_pages - 1) in self._pool:
            return False
        if not self._pool.reserve(snapshot):
            return False
        insort(request.snapshot_table.reserved, snapshot, key=self._position)
        return True

    def _passed_by_chunk(self, request: Request, chunk: int) -> list[Snapshot]:
        start = request.num_prefill_planned
        reserved = request.snapshot_table.reserved
        return [each for each in reserved if start < self._position(each) <= start + chunk]

    def _position(self, snapshot: Snapshot) -> int:
        return snapshot.num_pages * self._page_size
