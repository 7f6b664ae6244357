"""Starts and stops requests: each running request holds a future index and its KV pages."""

import time

from longstride.scheduler import metrics
from longstride.scheduler.kv_cache import CacheHit, KVCacheManager
from longstride.scheduler.request import Request
from longstride.scheduler.waiting import WaitingQueue
from longstride.v1.worker_pb2 import Admission


class RunningSet:
    """The requests that are in prefill or decoding, and those that are being stopped."""

    def __init__(self, capacity: int, kv_cache: KVCacheManager, queue: WaitingQueue) -> None:
        self.capacity = capacity
        self.requests: dict[Request, None] = {}  # an ordered set, oldest admission first
        # These no longer run, but keep their future index and pages for the rounds in flight.
        self.stopping: set[Request] = set()
        self.free_future_indices = list(reversed(range(capacity)))
        self._kv_cache = kv_cache
        self._queue = queue

    def start(self, request: Request, cache_hit: CacheHit) -> Admission:
        """Move a request here from the queue, and return the message that tells the workers."""
        self._queue.discard(request)
        self.requests[request] = request.share.running[request] = None
        self._kv_cache.allocate(request, cache_hit)
        num_hit_tokens = cache_hit.num_pages * self._kv_cache.page_size
        request.future_index = self.free_future_indices.pop()
        request.num_prefill_planned = request.num_computed_tokens = num_hit_tokens
        request.prefill_end = request.num_tokens
        if not request.started:
            request.started = request.call.has_started = True
            request.num_cached_tokens = min(num_hit_tokens, request.num_prompt_tokens)
            request.queue_seconds = time.monotonic() - request.arrival_time
            metrics.QUEUE_TIME.observe(request.queue_seconds)
            metrics.PROMPT_TOKENS.inc(request.num_prompt_tokens)
            metrics.CACHED_TOKENS.inc(request.num_cached_tokens)
        admission = Admission(
            future_index=request.future_index,
            job=request.job,
            output=request.output,
            cached_pages=cache_hit.page_ids(),
            call=request.call.id,
            snapshot=cache_hit.snapshot.id if cache_hit.snapshot else None,
        )
        if not request.num_unsent_scores:
            admission.job.ClearField("prompt_logprobs")
        return admission

    def stop(self, request: Request) -> None:
        """Leave a request out of later rounds. It returns to the queue unless it has ended."""
        del self.requests[request], request.share.running[request]
        self.stopping.add(request)
        self.finish_stopping(request)

    def finish_stopping(self, request: Request) -> None:
        """Free what a stopping request holds, if no round in flight names it any more."""
        if not request.num_rounds_in_flight and request in self.stopping:
            self.stopping.remove(request)
            self._kv_cache.free(request)
            self.free_future_indices.append(request.future_index)
            if not request.ended:
                self._queue.add(request)

    def reserve_pages(self, may_retract: bool) -> bool:
        """Give every request the pages for its next round, retracting requests if they run out.

        Return False if a retraction is needed but not allowed.
        """
        for request in list(self.requests):
            while request in self.requests and not self._kv_cache.grow(request):
                if not may_retract:
                    return False
                self.retract()
        return True

    def retract(self) -> None:
        """Stop the newest request of the shares that run the most, counting a group as one."""
        newest_first = reversed(self.requests)
        self.stop(max(newest_first, key=lambda r: r.share.rank(len(r.share.running) - 1)))
        metrics.RETRACTIONS.inc()
