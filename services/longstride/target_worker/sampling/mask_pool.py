"""Computes grammar masks on other threads, within a budget of CPU time for each round.

Most masks take microseconds, but one can take seconds. A slow grammar must delay only its own API
call, so each call is in one of three tiers, by how long its recent masks took:

- Foreground: its masks fit the budget. The round waits while one thread computes them for the root
  and for as many draft nodes as the budget allows.
- Background: a low-priority thread computes the roots' masks only, and the round waits briefly.
  Compiling a grammar, and replaying the output of a resumed request, also happen here.
- Very slow: the same, but all such calls share threads for a quarter of the cores.
"""

import math
import os
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from llguidance import LLMatcher

from longstride.target_worker.sampling.grammar import GrammarCompiler, GrammarState, Mask
from longstride.v1.worker_pb2 import Admission

BACKGROUND_TASK_SECONDS = 0.1  # A background task stops after this. A later round can resubmit it.
BACKGROUND_NICENESS = 10
# A call is very slow once this many of its masks in a row have each taken this long.
VERY_SLOW_MASKS, VERY_SLOW_SECONDS = 3, 0.01
# A task that had to queue for a thread is dropped if no round has needed it for this long.
STALE_TASK_SECONDS = 1.0


@dataclass(frozen=True)
class MaskBudget:
    """How many seconds grammars may take in one round.

    A request's share of CPU time is the sum of its parts of the first three fields.
    """

    per_round: float = 0.004  # divided among all the requests that need masks
    per_call: float = 0.001  # divided among the requests of one API call
    per_request: float = 0.0003  # for each request
    overrun_wait: float = 0.05  # the wait beyond the shares, for a mask that is slow unexpectedly
    background_wait: float = 0.002  # the wait for background tasks that this round submitted


@dataclass(eq=False)
class _CallState:
    """What is known about one API call's masks. Its requests share a grammar, and so a speed."""

    mask_seconds: float = 0.0  # a moving average of the CPU time of one mask
    num_very_slow: int = 0  # masks in a row that took at least VERY_SLOW_SECONDS
    # If this is still set when a round begins, an earlier round gave up waiting for that thread.
    is_in_foreground: bool = False
    background_task: Future[None] | None = None
    last_needed: float = 0.0  # when a round last lacked one of its masks

    def record_mask_time(self, seconds: float) -> None:
        """Update the average. One slow mask raises it at once, and many fast ones lower it."""
        self.mask_seconds = max(0.9 * self.mask_seconds + 0.1 * seconds, seconds / 3)
        self.num_very_slow = self.num_very_slow + 1 if seconds >= VERY_SLOW_SECONDS else 0


@dataclass(eq=False)
class GrammarRequest:
    """A running request that has a grammar."""

    state: GrammarState
    call: _CallState
    last_served: float = 0.0  # when a background task last worked on it


@dataclass(eq=False)
class TreeMasks:
    """One request's tree in the current round, and the masks computed for its drafts so far."""

    request: GrammarRequest
    entry: int  # its index in the batch
    tokens: list[int]  # for each node, root first
    parents: list[int]
    share_seconds: float = 0.0  # the CPU time that its masks may take
    draft_masks: dict[int, Mask] = field(default_factory=dict)  # by node, added by another thread


class MaskPool:
    """The threads that compute masks. Only the thread that enqueues rounds calls these methods."""

    def __init__(self, compiler: GrammarCompiler, max_requests: int) -> None:
        self._compiler = compiler
        self._calls: WeakValueDictionary[int, _CallState] = WeakValueDictionary()
        self._prefetch_tasks: list[Future[None]] = []
        # Threads start on demand. If one is stuck in a slow mask, the next round takes another.
        self._foreground = ThreadPoolExecutor(max_requests, "masks")
        self._background, self._very_slow = (
            ThreadPoolExecutor(num_threads, "slow-masks", os.nice, (BACKGROUND_NICENESS,))
            for num_threads in (max_requests, max(len(os.sched_getaffinity(0)) // 4, 1))
        )

    def new_request(self, admission: Admission) -> GrammarRequest:
        """Create the state of an admitted request that has a grammar. Nothing is compiled yet."""
        state = GrammarState(self._compiler, admission.job)
        state.append_output(admission.output)
        return GrammarRequest(state, self._calls.setdefault(admission.call, _CallState()))

    def prefetch(self, requests: list[GrammarRequest]) -> None:
        """Start on the first masks of new requests, so that compilation overlaps their prefill."""
        self._prefetch_tasks = self._submit_background(
            [request for request in requests if not request.state.is_initialized]
        )

    def compute(self, trees: list[TreeMasks], budget: MaskBudget, is_whole_batch: bool) -> None:
        """Compute the masks of `trees`, and return when they are done or the budget is spent.

        Any mask may still be missing afterwards. `is_whole_batch` says that the round has no other
        entries, so that waiting for a slow mask might delay nobody else.
        """
        num_trees_by_call = Counter(tree.request.call for tree in trees)
        fast_trees, slow_requests = [], []
        for tree in trees:
            state, call = tree.request.state, tree.request.call
            tree.share_seconds = (
                budget.per_round / len(trees)
                + budget.per_call / num_trees_by_call[call]
                + budget.per_request
            )
            fits_share = call.mask_seconds < tree.share_seconds
            if state.is_initialized and fits_share and not call.is_in_foreground:
                fast_trees.append(tree)
            else:
                slow_requests.append(tree.request)
        new_tasks = self._prefetch_tasks + self._submit_background(slow_requests)

        start = time.monotonic()
        if fast_trees:
            timed_out = threading.Event()
            task = self._foreground.submit(_compute_tree_masks, fast_trees, timed_out)
            try:
                task.result(budget.overrun_wait + sum(tree.share_seconds for tree in fast_trees))
            except TimeoutError:
                timed_out.set()
        if not all(request.state.has_root_mask for request in slow_requests):
            wait(new_tasks, start + budget.background_wait - time.monotonic())
            if is_whole_batch and not any(tree.request.state.has_root_mask for tree in trees):
                # No request could emit a token anyway, so a longer wait delays nobody.
                tasks = (request.call.background_task for request in slow_requests)
                wait({task for task in tasks if task}, budget.overrun_wait)

    def _submit_background(self, requests: list[GrammarRequest]) -> list[Future[None]]:
        """Submit tasks for the missing root masks. A call has at most one task at a time.

        Return the new tasks that may finish soon, which leaves out those of very slow calls.
        """
        requests_by_call = defaultdict(list)
        for request in sorted(requests, key=lambda request: request.last_served):
            if not request.state.has_root_mask:
                requests_by_call[request.call].append(request)
        new_tasks = []
        for call, call_requests in requests_by_call.items():
            call.last_needed = time.monotonic()
            if call.background_task:
                if not call.background_task.done():
                    continue
                call.background_task.result()  # This raises any exception from the task.
            is_very_slow = call.num_very_slow >= VERY_SLOW_MASKS
            threads = self._very_slow if is_very_slow else self._background
            task = threads.submit(_compute_root_masks, self._compiler, call_requests)
            call.background_task = task
            if not is_very_slow:
                new_tasks.append(task)
        return new_tasks


def _compute_tree_masks(trees: list[TreeMasks], timed_out: threading.Event) -> None:
    """Run the foreground task: each tree's root mask, then draft masks until its share is spent."""
    for tree in trees:
        state, call = tree.request.state, tree.request.call
        if timed_out.is_set() or call.mask_seconds >= tree.share_seconds:
            continue
        if not state.lock.acquire(blocking=False):
            continue
        try:
            start, call.is_in_foreground = time.thread_time(), True
            if not state.is_initialized:
                continue
            if not state.has_root_mask:
                state.compute_root_mask(LLMatcher.consume_token, deadline=math.inf)
            deadline = start + tree.share_seconds
            state.compute_draft_masks(tree.tokens, tree.parents, tree.draft_masks, deadline)
            call.record_mask_time((time.thread_time() - start) / (1 + len(tree.draft_masks)))
        finally:
            call.is_in_foreground = False
            state.lock.release()


def _compute_root_masks(compiler: GrammarCompiler, requests: list[GrammarRequest]) -> None:
    """Run a background task: the root masks of one call's requests, until its time is up."""
    if time.monotonic() > requests[0].call.last_needed + STALE_TASK_SECONDS:
        return
    consume = compiler.make_gil_free_consumer()
    deadline = time.monotonic() + BACKGROUND_TASK_SECONDS
    for request in requests:
        with request.state.lock:
            if not request.state.has_root_mask:
                request.state.compute_root_mask(consume, deadline)
                request.call.record_mask_time(request.state.root_mask_seconds)
        request.last_served = time.monotonic()
        if request.last_served > deadline:
            return
