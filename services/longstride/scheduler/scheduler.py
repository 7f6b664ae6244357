"""Decides what each round runs, without I/O: `plan` makes a round and `apply` takes its result."""

from collections import deque
from dataclasses import dataclass

from longstride.config import Config
from longstride.scheduler import metrics
from longstride.scheduler.admission import AdmissionControl
from longstride.scheduler.budget.policy import DraftBudget
from longstride.scheduler.kv_cache import KVCacheManager
from longstride.scheduler.request import Request
from longstride.scheduler.running import RunningSet
from longstride.scheduler.waiting import WaitingQueue
from longstride.v1.job_pb2 import FINISH_ERROR, Replica, Run
from longstride.v1.worker_pb2 import Plan, Result

# A request that missed a round because its grammar's mask was late gets no drafts for this many.
PLAIN_ROUNDS_AFTER_LATE_MASK = 4


class InvalidJob(ValueError):
    """This replica can never run the job."""


@dataclass(slots=True)
class InFlightRound:
    """A plan that awaits its result. The lists have one element for each of its entries."""

    plan: Plan
    requests: list[Request]
    prefill_lens: list[int]  # tokens of prefill, or 0 for a request that is decoding


class Scheduler:
    """Plans a round while the one before it runs, so it never knows how many tokens that emits."""

    def __init__(self, config: Config, replica: Replica) -> None:
        self.replica = replica
        # No more requests run than a round has tokens for, so no decoding request misses a round.
        max_running_requests = min(
            replica.max_running_requests, replica.max_batch_tokens, replica.max_logit_rows
        )
        self.kv_cache = KVCacheManager(replica)
        self.pool = self.kv_cache.pool
        self.queue = WaitingQueue(max_running_requests)
        self.running_set = RunningSet(max_running_requests, self.kv_cache, self.queue)
        self.running = self.running_set.requests
        self.budget = DraftBudget(config, replica)
        self.admitting = True  # If False, only requests that have run before leave the queue.
        self.node_budget = 1  # nodes of the widest tree in the latest round that decoded
        self._admission = AdmissionControl(self.queue, self.running_set, self.kv_cache)
        self._in_flight: deque[InFlightRound] = deque()
        self._max_in_flight = 1 if config.disable_overlap_schedule else 2
        self._num_rounds = 0  # planned so far

    def submit(self, request: Request) -> None:
        """Queue a request, or raise InvalidJob."""
        context = min(self.replica.max_model_len, self.pool.size * self.replica.page_size)
        if not 0 < request.num_prompt_tokens < request.max_length:
            raise InvalidJob("a job needs at least one prompt token and max_tokens of at least 1")
        if request.max_tokens_left < 1:
            raise InvalidJob("the output so far leaves no room under max_tokens")
        if request.max_length > context:
            raise InvalidJob(
                f"the prompt ({request.num_prompt_tokens} tokens) and max_tokens "
                f"({request.prompt.max_tokens}) exceed the {context} tokens that this replica holds"
            )
        ids = *request.prompt.id_range, *request.output
        if min(ids) < 0 or max(ids) >= self.replica.vocab_size:
            raise InvalidJob(f"token ids must be from 0 to {self.replica.vocab_size - 1}")
        self.queue.add(request)

    def end(self, request: Request) -> None:
        """Drop a request in any state. Rounds in flight keep its pages until they report."""
        request.ended = True
        self.queue.discard(request)
        if request in self.running:
            self.running_set.stop(request)

    def reset_kv_cache(self) -> None:
        """Retract every request and empty the prefix cache. No round may be in flight."""
        assert not self._in_flight
        while self.running:
            self.running_set.retract()
        self.pool.flush()

    @property
    def drained(self) -> bool:
        """Whether every request that has started has also ended, and no round is in flight."""
        return not (self.running or self._in_flight or self.queue.num_started)

    def plan(self) -> Plan | None:
        """Return the next round, or None if there is none until a result, job or cancellation."""
        if len(self._in_flight) == self._max_in_flight:
            return None
        # Rounds in flight may free pages. If they do not, a retraction after them loses no work.
        if not self.running_set.reserve_pages(may_retract=not self._in_flight):
            return None

        plan = Plan(round=self._num_rounds + 1)
        self.kv_cache.snapshots.begin_plan(plan.round, len(self._in_flight))
        candidates = self._admission.select_candidates(admit_new=self.admitting)
        decoding = [
            r for r in self.running if r.num_prefill_planned == r.prefill_end and r.max_tokens_left
        ]
        num_drafts, chunks = self._divide_tokens(plan, decoding, candidates)
        if not (decoding or chunks):
            return None

        round = InFlightRound(plan, [*decoding, *chunks], [0] * len(decoding) + [*chunks.values()])
        self._add_entries(round, num_drafts + [0] * len(chunks))
        self.budget.finish_plan(plan, round.requests)
        self._in_flight.append(round)
        self._num_rounds += 1
        return plan

    def apply(self, result: Result, seconds: float | None = None) -> list[tuple[Request, Run]]:
        """Take the oldest round's result and duration. Return the runs that callers must get."""
        if not self._in_flight or result.round != self._in_flight[0].plan.round:
            raise ValueError(f"the target worker reported round {result.round} out of turn")
        round = self._in_flight.popleft()
        self.budget.observe(result, seconds)
        updates, decode_run_lens = [], []
        num_generated = num_drafted = 0
        for request, prefill_len, run in zip(
            round.requests, round.prefill_lens, result.runs, strict=True
        ):
            request.num_rounds_in_flight -= 1
            if not request.ended:
                num_emitted = self._apply_run(request, prefill_len, run)
                if num_emitted or request.ended or run.prompt_scores:
                    updates.append((request, run))
                num_generated += num_emitted
                if num_emitted and not prefill_len:
                    decode_run_lens.append(num_emitted)
                    num_drafted += run.drafted
            if self.running_set.stopping:
                self.running_set.finish_stopping(request)
        metrics.count_round(num_generated, num_drafted, decode_run_lens)
        metrics.count_trees(round.plan, result)
        return updates

    def _divide_tokens(
        self, plan: Plan, decoding: list[Request], candidates: list[Request]
    ) -> tuple[list[int], dict[Request, int]]:
        """Return the draft nodes of each decoding request, and the length of each prefill chunk.

        Each decoding request takes one token for its root. Drafts come next, but leave up to half
        of the remaining tokens to prefill, so that no prompt starves.
        """
        num_tokens = self.replica.max_batch_tokens - len(decoding)
        num_logits = self.replica.max_logit_rows - len(decoding)
        num_drafts = self.budget.allocate_drafts(decoding, min(num_tokens, num_logits))
        token_budget = num_tokens - min(sum(num_drafts), num_tokens // 2)
        if chunks := self._schedule_prefills(plan, candidates, token_budget):
            max_drafts = min(num_tokens - sum(chunks.values()), num_logits - len(chunks))
            num_drafts = self.budget.allocate_drafts(decoding, max_drafts)
        if decoding:
            self.node_budget = 1 + max(num_drafts)
        return num_drafts, chunks

    def _schedule_prefills(
        self, plan: Plan, candidates: list[Request], token_budget: int
    ) -> dict[Request, int]:
        """Return a chunk length for unfinished prefills, then for the candidates that it admits.

        Requests with at most half as much to prefill as the first may take half of the tokens
        ahead of it, so that a short prompt is not stuck behind a long one.
        """
        requests = [r for r in self.running if r.num_prefill_planned < r.prefill_end] + candidates
        num_left = self._admission.num_tokens_to_prefill
        chunks: dict[Request, int] = {}

        def add_chunks(requests: list[Request], num_tokens: int) -> None:
            for request in requests:
                if not num_tokens:
                    return
                if request in self.running or self._admission.try_admit(request, plan):
                    before = chunks.get(request, 0)
                    chunks[request] = min(before + num_tokens, num_left(request))
                    num_tokens -= chunks[request] - before

        if sum(map(num_left, requests)) > token_budget:
            max_short = num_left(requests[0]) / 2
            short = [request for request in requests if num_left(request) <= max_short]
            # Shares that run the fewest other requests go first, then the shortest prefills.
            short.sort(key=lambda r: (len(r.share.running) - (r in self.running), num_left(r)))
            add_chunks(short, token_budget // 2)
        add_chunks(requests, token_budget - sum(chunks.values()))
        if planner := self.kv_cache.snapshot_planner:
            if plan.admissions:
                self._admission.ask_for_snapshots(candidates)
            return {request: planner.limit_chunk(request, n) for request, n in chunks.items()}
        return chunks

    def _add_entries(self, round: InFlightRound, num_drafts: list[int]) -> None:
        """Write the plan's entries, and count the round as in flight for each request."""
        add_entry, planner = round.plan.entries.add, self.kv_cache.snapshot_planner
        for request, prefill_len, drafts in zip(
            round.requests, round.prefill_lens, num_drafts, strict=True
        ):
            entry = add_entry(
                future_index=request.future_index, chunk=prefill_len or 1, max_drafts=drafts
            )
            if request.page_table.unsent_pages:
                entry.new_pages.extend(self.kv_cache.take_unsent_pages(request))
            if planner and (snapshot := planner.next_snapshot(request, prefill_len)):
                entry.snapshot = snapshot.id
                entry.snapshot_position = snapshot.num_pages * self.replica.page_size
            request.num_prefill_planned += prefill_len
            request.num_rounds_in_flight += 1
            request.num_emitting_rounds += request.num_prefill_planned == request.prefill_end

    def _apply_run(self, request: Request, prefill_len: int, run: Run) -> int:
        """Record what a round did for a request, and return how many tokens it emitted."""
        token_ids, finish = run.token_ids[:], run.finish
        request.output.extend(token_ids)
        if token_ids:
            request.num_plain_rounds_left -= request.num_plain_rounds_left > 0
        elif request.output and not prefill_len:
            request.num_plain_rounds_left = PLAIN_ROUNDS_AFTER_LATE_MASK
        if not prefill_len or request.num_computed_tokens + prefill_len == request.prefill_end:
            request.num_emitting_rounds -= 1
        if prefill_len and run.prompt_scores:
            request.drop_repeated_scores(run)
        if finish != FINISH_ERROR:
            num_computed = request.num_computed_tokens + (prefill_len or len(token_ids))
            # The last known token has no KV, even if its chunk ran: see Entry.chunk.
            request.num_computed_tokens = min(num_computed, request.num_tokens - 1)
            self.kv_cache.publish_and_release(request)
        if finish:
            self.end(request)
        return len(token_ids)
