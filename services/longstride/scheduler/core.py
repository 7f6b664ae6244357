"""Decides what each round runs. No I/O: `plan` makes a round and `apply` takes its result."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, islice

from longstride.config import Config
from longstride.scheduler import metrics
from longstride.scheduler.budget import Budget
from longstride.scheduler.pages import PagePool
from longstride.scheduler.request import Request
from longstride.v1.job_pb2 import FINISH_ERROR, Replica, Run
from longstride.v1.worker_pb2 import Plan, Result

# A request waits for another's prefill if that saves it this many tokens.
WORTH_WAITING_TOKENS = 64


class InvalidJob(ValueError):
    """This replica can never run the job."""


class Core:
    def __init__(self, config: Config, replica: Replica) -> None:
        self.replica = replica
        self.pool = PagePool(replica.pages)
        self.budget = Budget(config, replica)
        # Ordered sets. Both are oldest first, and a retracted request goes to the queue's head.
        self.queue: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}
        # No more requests run than a round has rows for, so no decoding request misses a round.
        seats = min(replica.max_running_requests, replica.max_rows, replica.max_logit_rows)
        self._future_indices = list(reversed(range(seats)))
        self._page_size = replica.page_size
        self._slack = 2 * replica.max_run  # the round being planned, and the one not yet seen
        self._depth = 1 if config.disable_overlap_schedule else 2
        self.admitting = True  # If not, only retracted requests leave the queue.
        self.node_budget = 1  # of the widest tree in the latest round that decoded
        self._round = 0
        # For each entry of each unreported round: its request and prompt chunk, 0 if decoding.
        self._flights: deque[list[tuple[Request, int]]] = deque()

    def submit(self, request: Request) -> None:
        context = min(self.replica.max_model_len, self.pool.size * self._page_size)
        if not 0 < request.prompt_length < request.limit:
            raise InvalidJob("a job needs at least one prompt token and max_tokens of at least 1")
        if request.tokens_left < 1:
            raise InvalidJob("the output so far leaves no room under max_tokens")
        if request.limit > context:
            raise InvalidJob(
                f"the prompt ({request.prompt_length} tokens) and max_tokens "
                f"({request.job.max_tokens}) exceed the {context} tokens that this replica holds"
            )
        if min(request.tokens) < 0 or max(request.tokens) >= self.replica.vocab_size:
            raise InvalidJob(f"token ids must be from 0 to {self.replica.vocab_size - 1}")
        self.queue[request] = None

    def end(self, request: Request) -> None:
        """Drops a request in any state. Rounds in flight keep its pages until they report."""
        request.ended = True
        self.queue.pop(request, None)
        if request in self.running:
            del self.running[request]
            if not request.in_flight:
                self._release(request)

    def forget_kv(self) -> None:
        """Has every request prefill again from nothing. No round may be in flight."""
        assert not self._flights
        while self.running:
            self._retract_newest()
        self.pool.flush()

    @property
    def drained(self) -> bool:
        """Whether every request that has started has also ended, and no round is in flight."""
        return not (self.running or self._flights or any(r.started for r in islice(self.queue, 1)))

    def plan(self) -> Plan | None:
        """The next round, or None if there is none until a result, job or cancellation comes."""
        if len(self._flights) == self._depth or not self._reserve_running():
            return None
        plan = Plan(round=self._round + 1)
        decoding = [r for r in self.running if r.prefill_planned == r.prefill_end and r.tokens_left]
        spare = self.replica.max_rows - len(decoding)
        spare_logits = self.replica.max_logit_rows - len(decoding)
        drafts = self.budget.drafts(decoding, min(spare, spare_logits))
        # Drafts come before prompts, but yield half of the spare rows so that no prompt starves.
        chunks = self._chunks(plan, spare - min(sum(drafts), spare // 2))
        if chunks:
            room = min(spare - sum(chunk for _, chunk in chunks), spare_logits - len(chunks))
            drafts = self.budget.drafts(decoding, room)
        elif not decoding:
            return None

        if drafts:
            self.node_budget = 1 + max(drafts)
        flight = [(request, 0) for request in decoding] + chunks
        for (request, chunk), nodes in zip(flight, drafts + [0] * len(chunks), strict=True):
            entry = plan.entries.add(
                future_index=request.future_index, chunk=chunk or 1, drafts=nodes
            )
            if request.pages_sent < len(request.pages):
                entry.new_pages.extend(request.pages[request.pages_sent :])
                request.pages_sent = len(request.pages)
            request.prefill_planned += chunk
            request.in_flight += 1
            request.emitting += request.prefill_planned == request.prefill_end
        self.budget.launch(plan, [request for request, _ in flight])
        self._flights.append(flight)
        self._round += 1
        return plan

    def apply(self, result: Result, seconds: float | None = None) -> list[tuple[Request, Run]]:
        """Takes the oldest round's result and time. Returns the runs that have something to say."""
        if not self._flights or result.round != self._round - len(self._flights) + 1:
            raise ValueError(f"the target worker reported round {result.round} out of turn")
        self.budget.observe(result, seconds)
        news = []
        generated = decoded = drafted = accepted = 0
        for (request, chunk), run in zip(self._flights.popleft(), result.runs, strict=True):
            request.in_flight -= 1
            if request.ended:
                if not request.in_flight:
                    self._release(request)
                continue
            emitted = self._advance(request, chunk, run)
            generated += emitted
            if emitted and not chunk:
                decoded += 1
                drafted += run.drafted
                accepted += emitted - 1
                metrics.RUN_LENGTHS[emitted] += 1
            if emitted or request.ended or run.prompt_scores:
                news.append((request, run))
        metrics.ROUNDS.inc()
        metrics.GENERATED_TOKENS.inc(generated)
        metrics.DECODE_ROUNDS.inc(decoded)
        metrics.DRAFTED.inc(drafted)
        metrics.ACCEPTED.inc(accepted)
        metrics.BY_SUFFIX.inc(guessed := sum(result.guessed))
        metrics.BY_MODEL.inc(len(result.accepted_nodes) - guessed)
        return news

    def _advance(self, request: Request, chunk: int, run: Run) -> int:
        """Records what a round did for a request. Returns how many tokens it emitted."""
        token_ids = run.token_ids[:]
        request.tokens.extend(token_ids)
        request.emitting -= bool(token_ids)
        if chunk and run.prompt_scores:
            request.drop_repeated_scores(run)
        finish = run.finish
        if finish != FINISH_ERROR:
            request.committed += chunk or len(token_ids)
            if request.committed // self._page_size > request.pages_published:
                for key in request.keys(request.pages_published, request.committed):
                    self.pool.publish(request.pages[request.pages_published], key)
                    request.pages_published += 1
        if finish:
            self.end(request)
        return len(token_ids)

    def _pages_needed(self, request: Request) -> int:
        return -(-min(request.limit, len(request.tokens) + self._slack) // self._page_size)

    def _reserve_running(self) -> bool:
        """Tops up every reservation. False if that must wait for the rounds in flight."""
        for request in list(self.running):
            missing = self._pages_needed(request) - len(request.pages)
            while missing and request in self.running:
                if missing <= self.pool.available():
                    request.pages += self.pool.allocate(missing)
                    break
                # Those rounds may free pages. If not, a retraction after them loses no work.
                if self._flights:
                    return False
                self._retract_newest()
        return True

    def _retract_newest(self) -> None:
        request, _ = self.running.popitem()
        self._release(request)
        self.queue[request] = None
        self.queue.move_to_end(request, last=False)
        metrics.RETRACTIONS.inc()

    def _release(self, request: Request) -> None:
        self.pool.release(request.pages)
        self._future_indices.append(request.future_index)

    def _chunks(self, plan: Plan, rows: int) -> list[tuple[Request, int]]:
        """Fills `rows` with prompt chunks: unfinished prefills first, then new admissions."""
        unfinished = [r for r in self.running if r.prefill_planned < r.prefill_end]
        requests = chain(unfinished, self._admissions(plan))
        chunks = []
        while rows and (request := next(requests, None)):
            chunk = min(rows, request.prefill_end - request.prefill_planned)
            chunks.append((request, chunk))
            rows -= chunk
        return chunks

    def _admissions(self, plan: Plan) -> Iterator[Request]:
        """Admits one queued request each time it is advanced, until one does not fit."""
        candidates = list(islice(self.queue, len(self._future_indices)))
        if not self.admitting:
            candidates = [request for request in candidates if request.started]
        if not candidates:
            return
        # Keys that prefills under way will publish.
        coming: set[bytes] = set()
        for request in self.running:
            if request.committed < request.prefill_end:
                coming.update(request.keys(request.pages_published, request.prefill_end))
        for request in candidates:
            keys = request.reusable_keys()
            cached = self.pool.find(keys)
            probe = len(cached) + (WORTH_WAITING_TOKENS - 1) // self._page_size
            if probe < len(keys) and keys[probe] in coming:
                continue
            # A page of headroom for each running request, or the next round would retract this one.
            missing = self._pages_needed(request) - len(cached)
            if missing + len(self.running) > self.pool.available(keeping=cached):
                return
            self._admit(plan, request, cached, missing)
            coming.update(request.keys(len(cached), request.prefill_end))
            yield request

    def _admit(self, plan: Plan, request: Request, cached: list[int], missing: int) -> None:
        del self.queue[request]
        self.running[request] = None
        plan.admissions.append(request.admit(self._future_indices.pop(), cached))
        self.pool.share(cached)
        request.pages += self.pool.allocate(missing)
        if not request.started:
            request.started = True
            request.cached_tokens = min(request.committed, request.prompt_length)
            metrics.QUEUE_TIME.observe(time.monotonic() - request.arrived)
            metrics.PROMPT_TOKENS.inc(request.prompt_length)
            metrics.CACHED_TOKENS.inc(request.cached_tokens)
