"""Decides what each round runs. No I/O: `plan` makes a round and `apply` takes its result."""

from collections import deque

from longstride.config import Config
from longstride.scheduler import metrics
from longstride.scheduler.admission import Seating
from longstride.scheduler.budget.policy import Budget
from longstride.scheduler.request import Request
from longstride.v1.job_pb2 import FINISH_ERROR, Replica, Run
from longstride.v1.worker_pb2 import Plan, Result

# A request that missed a round for want of its grammar's mask gets no drafts for this many more.
PLAIN_ROUNDS = 4


class InvalidJob(ValueError):
    """This replica can never run the job."""


class Scheduler:
    def __init__(self, config: Config, replica: Replica) -> None:
        self.replica = replica
        self.seating = Seating(replica)
        self.pool, self.queue = self.seating.pool, self.seating.queue
        self.running = self.seating.running
        self.budget = Budget(config, replica)
        self._depth = 1 if config.disable_overlap_schedule else 2
        self.admitting = True  # If not, only retracted requests leave the queue.
        self.node_budget = 1  # of the widest tree in the latest round that decoded
        self._round = 0
        # Each unreported plan, and for each entry its request and prompt chunk, 0 if decoding.
        self._flights: deque[tuple[Plan, list[tuple[Request, int]]]] = deque()

    def submit(self, request: Request) -> None:
        context = min(self.replica.max_model_len, self.pool.size * self.replica.page_size)
        if not 0 < request.prompt_length < request.limit:
            raise InvalidJob("a job needs at least one prompt token and max_tokens of at least 1")
        if request.tokens_left < 1:
            raise InvalidJob("the output so far leaves no room under max_tokens")
        if request.limit > context:
            raise InvalidJob(
                f"the prompt ({request.prompt_length} tokens) and max_tokens "
                f"({request.prompt.max_tokens}) exceed the {context} tokens that this replica holds"
            )
        ids = *request.prompt.id_range, *request.output
        if min(ids) < 0 or max(ids) >= self.replica.vocab_size:
            raise InvalidJob(f"token ids must be from 0 to {self.replica.vocab_size - 1}")
        self.queue.add(request)

    def end(self, request: Request) -> None:
        """Drops a request in any state. Rounds in flight keep its pages until they report."""
        request.ended = True
        self.queue.discard(request)
        if request in self.running:
            self.seating.unseat(request)

    def forget_kv(self) -> None:
        """Has every request prefill again from nothing. No round may be in flight."""
        assert not self._flights
        while self.running:
            self.seating.retract()
        self.pool.flush()

    @property
    def drained(self) -> bool:
        """Whether every request that has started has also ended, and no round is in flight."""
        return not (self.running or self._flights or self.queue.has_started)

    def plan(self) -> Plan | None:
        """The next round, or None if there is none until a result, job or cancellation comes."""
        # Rounds in flight may free pages. If not, a retraction after them loses no work.
        if len(self._flights) == self._depth or not self.seating.reserve(not self._flights):
            return None
        candidates = self.seating.candidates(self.admitting)
        plan = Plan(round=self._round + 1)
        decoding = [r for r in self.running if r.prefill_planned == r.prefill_end and r.tokens_left]
        spare = self.replica.max_batch_tokens - len(decoding)
        spare_logits = self.replica.max_logit_rows - len(decoding)
        drafts = self.budget.drafts(decoding, min(spare, spare_logits))
        # Drafts come before prompts, but yield half of the spare rows so that no prompt starves.
        chunks = self._chunks(plan, candidates, spare - min(sum(drafts), spare // 2))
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
            if unsent_pages := request.page_table.unsent_pages:
                entry.new_pages.extend(unsent_pages)
                unsent_pages.clear()
            request.prefill_planned += chunk
            request.in_flight += 1
            request.emitting += request.prefill_planned == request.prefill_end
        self.budget.launch(plan, [request for request, _ in flight])
        self._flights.append((plan, flight))
        self._round += 1
        return plan

    def apply(self, result: Result, seconds: float | None = None) -> list[tuple[Request, Run]]:
        """Takes the oldest round's result and time. Returns the runs that have something to say."""
        if not self._flights or result.round != self._round - len(self._flights) + 1:
            raise ValueError(f"the target worker reported round {result.round} out of turn")
        self.budget.observe(result, seconds)
        plan, flight = self._flights.popleft()
        metrics.count_trees(plan, result)
        news = []
        generated = decoded = drafted = accepted = 0
        for (request, chunk), run in zip(flight, result.runs, strict=True):
            request.in_flight -= 1
            if request.ended:
                self.seating.settle(request)
                continue
            emitted = self._advance(request, chunk, run)
            self.seating.settle(request)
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
        request.output.extend(token_ids)
        if token_ids:
            request.plain_rounds -= request.plain_rounds > 0
        elif request.output and not chunk:
            request.plain_rounds = PLAIN_ROUNDS
        request.emitting -= not chunk or request.committed + chunk == request.prefill_end
        if chunk and run.prompt_scores:
            request.drop_repeated_scores(run)
        finish = run.finish
        if finish != FINISH_ERROR:
            # The last known token has no KV, even if its chunk ran: see Entry.chunk.
            committed = min(request.committed + (chunk or len(token_ids)), request.length - 1)
            request.committed = committed
            self.seating.kv_cache.commit(request)
        if finish:
            self.end(request)
        return len(token_ids)

    def _chunks(
        self, plan: Plan, candidates: list[Request], rows: int
    ) -> list[tuple[Request, int]]:
        """Fills `rows` with prompt chunks: unfinished prefills first, then new admissions.

        Prompts that are at most half as long as the first in line may take half of the rows.
        """
        line = [r for r in self.running if r.prefill_planned < r.prefill_end] + candidates
        left = self.seating.tokens_to_prefill
        chunks: dict[Request, int] = {}

        def fill(requests: list[Request], rows: int) -> None:
            for request in requests:
                if not rows:
                    return
                if request in self.running or self.seating.admit(request, plan):
                    given = chunks.get(request, 0)
                    chunks[request] = min(given + rows, left(request))
                    rows -= chunks[request] - given

        if sum(map(left, line)) > rows:
            half = left(line[0]) / 2
            short = [request for request in line if left(request) <= half]
            short.sort(key=lambda r: (len(r.call.running) - (r in self.running), left(r)))
            fill(short, rows // 2)
        fill(line, rows - sum(chunks.values()))
        return list(chunks.items())
