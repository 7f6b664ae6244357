"""A stand-in for both workers that knows what each KV slot and snapshot holds, and checks plans."""

import random
from collections import deque
from dataclasses import dataclass, field
from functools import reduce

from longstride.config import Config
from longstride.scheduler.request import Call, Prompt, Request
from longstride.scheduler.scheduler import Scheduler
from longstride.v1.job_pb2 import (
    FINISH_ERROR,
    FINISH_LENGTH,
    FINISH_STOP,
    CacheSpec,
    Job,
    Replica,
    Run,
)
from longstride.v1.worker_pb2 import Result

VOCAB_SIZE = 8
FULL, RECURRENT = CacheSpec(bytes_per_token=1), CacheSpec(bytes_per_request=1)


def sliding(window):
    return CacheSpec(bytes_per_token=1, window=window)


def make_replica(**changes):
    fields = dict(
        max_model_len=4096,
        vocab_size=VOCAB_SIZE,
        pages=1024,
        page_size=4,
        max_running_requests=8,
        max_batch_tokens=512,
        max_logit_rows=512,
        max_nodes=128,
        max_run=4,
        device_type="cuda",
        draft_depths=[0],
        max_trees=128,
    )
    return Replica(**fields | changes)


def make_job(prompt, max_tokens=8, **fields):
    return Job(prompt=prompt, max_tokens=max_tokens, **{"speculation": True} | fields)


def random_tokens(length, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def next_token(tokens, job):
    """The simulated model: its next token is a hash of the seed and of all tokens so far."""
    return hash((job.seed, *tokens)) % VOCAB_SIZE


def advance_state(recurrent_state, tokens):
    """The simulated recurrence: its state is a hash of every token that it has read."""
    return reduce(lambda before, token: hash((before, token)), tokens, recurrent_state)


def expected_output(job):
    tokens = list(job.prompt)
    for _ in range(job.max_tokens):
        tokens.append(next_token(tokens, job))
        if tokens[-1] in job.stop_token_ids:
            break
    return tokens[len(job.prompt) :]


@dataclass
class RequestState:
    """One row of the workers' FutureMap."""

    job: Job
    tokens: list
    pages: list
    num_computed: int
    recurrent_state: int = 0
    prefilled: bool = False
    finished: bool = False
    contents: list = field(default_factory=list)  # what each written position should hold

    @property
    def max_length(self):
        return len(self.job.prompt) + self.job.max_tokens


class SimulatedDevice:
    """Checks each plan when it is sent (`receive`), and runs the oldest one on `step`."""

    def __init__(self, replica, rng=None, failure_rate=0.0):
        self.replica = replica
        self.rng = rng  # without one, every run is as long as it can be
        self.failure_rate = failure_rate
        self.slots = [None] * (replica.pages * replica.page_size)
        self.snapshots = [None] * replica.snapshots  # each is a cache salt and a state
        self.future_map = {}
        self.page_tables = {}  # page tables as of the newest plan
        self.first_live_page = {}  # in each of those; rounds in flight read no other one
        self.pending = deque()
        self.round = 0
        self.is_published = self.is_snapshot_published = lambda id: False

    def receive(self, plan):
        self.round += 1
        assert plan.round == self.round
        indices = [entry.future_index for entry in plan.entries]
        assert indices and len(set(indices)) == len(indices)
        assert sum(e.chunk + e.max_drafts for e in plan.entries) <= self.replica.max_batch_tokens
        assert sum(1 + e.max_drafts for e in plan.entries) <= self.replica.max_logit_rows
        in_flight = {entry.future_index for other in self.pending for entry in other.entries}
        for admission in plan.admissions:
            assert admission.future_index in indices
            assert admission.future_index not in in_flight, "state index reused too early"
            assert 0 <= admission.future_index < self.replica.max_running_requests
            self.page_tables[admission.future_index] = list(admission.cached_pages)
            num_cached = len(admission.cached_pages) * self.replica.page_size
            self._note_progress(admission.future_index, num_cached)
            needs_state = bool(num_cached) and RECURRENT in self.replica.caches
            assert admission.HasField("snapshot") == needs_state, "the state is lost"
        for entry in plan.entries:
            assert entry.chunk >= 1 and 0 <= entry.max_drafts < self.replica.max_nodes
            if entry.new_pages:
                live = {
                    page for index in in_flight | set(indices) for page in self._live_pages(index)
                }
                assert live.isdisjoint(entry.new_pages), "page reused too early"
            self.page_tables[entry.future_index] += entry.new_pages
        self.pending.append(plan)
        self._check_snapshot_slots(plan)

    def _check_snapshot_slots(self, plan):
        """Check that no slot gets a new writer while a round in flight may read or write it."""
        writes = {
            (entry.snapshot, entry.future_index, entry.snapshot_position)
            for other in self.pending
            for entry in other.entries
            if entry.snapshot_position
        }
        assert len({slot for slot, _, _ in writes}) == len(writes), "two writers of one snapshot"
        admissions = (admission for other in self.pending for admission in other.admissions)
        reads = {admission.snapshot for admission in admissions if admission.HasField("snapshot")}
        written = {entry.snapshot for entry in plan.entries if entry.snapshot_position}
        assert reads.isdisjoint(written), "snapshot reused too early"

    def step(self):
        plan = self.pending.popleft()
        for admission in plan.admissions:
            tokens = [*admission.job.prompt, *admission.output]
            num_computed = len(admission.cached_pages) * self.replica.page_size
            assert num_computed < len(tokens), "the cache covers the last token"
            assert not (num_computed and admission.job.HasField("prompt_logprobs"))
            state = RequestState(admission.job, tokens, list(admission.cached_pages), num_computed)
            state.contents = [self._content(state, position) for position in range(num_computed)]
            if admission.HasField("snapshot"):
                salt, state.recurrent_state = self.snapshots[admission.snapshot]
                assert salt == admission.job.cache_salt, "a snapshot of another scope"
                own = advance_state(0, tokens[:num_computed])
                assert state.recurrent_state == own, "a snapshot of another prefix"
            self.future_map[admission.future_index] = state
        runs = [self._run(entry) for entry in plan.entries]
        for entry in plan.entries:
            self._note_progress(
                entry.future_index, self.future_map[entry.future_index].num_computed
            )
        return Result(round=plan.round, runs=runs)

    def _first_read(self, num_computed):
        """Return the first position that any layer still reads."""
        paged = [spec for spec in self.replica.caches if spec.bytes_per_token] or [FULL]
        return min(max(num_computed - spec.window, 0) if spec.window else 0 for spec in paged)

    def _note_progress(self, future_index, num_computed):
        self.first_live_page[future_index] = (
            self._first_read(num_computed) // self.replica.page_size
        )

    def _live_pages(self, future_index):
        return self.page_tables[future_index][self.first_live_page[future_index] :]

    def _content(self, state, position):
        """Return a stand-in for a position's KV: a hash of the tokens that it depends on."""
        return hash((position, *state.tokens[: position + 1 + self.replica.token_shift]))

    def _slot(self, state, position):
        page, offset = divmod(position, self.replica.page_size)
        return state.pages[page] * self.replica.page_size + offset

    def _write(self, state, stop, garbage=False):
        for position in range(state.num_computed, stop):
            slot = self._slot(state, position)
            assert not self.is_published(slot // self.replica.page_size), "wrote a cached page"
            self.slots[slot] = None if garbage else self._content(state, position)
            if not garbage:
                state.contents.append(self.slots[slot])
        if not garbage:
            state.num_computed = stop

    def _run(self, entry):
        state = self.future_map[entry.future_index]
        state.pages += entry.new_pages
        assert (len(state.pages) - 1) * self.replica.page_size < state.max_length
        if state.finished:
            return Run()
        first = self._first_read(state.num_computed)
        held = [self.slots[self._slot(state, i)] for i in range(first, state.num_computed)]
        assert held == state.contents[first:], "a page holds the wrong KV"
        start, end = state.num_computed, state.num_computed + entry.chunk
        assert end <= len(state.tokens)
        assert not entry.max_drafts or (state.prefilled and state.job.speculation)
        # The longest possible run must fit, and may leave garbage beyond what is committed.
        furthest = end + self.replica.max_run if state.prefilled else end
        self._write(state, min(furthest, state.max_length), garbage=True)
        if self.rng and self.rng.random() < self.failure_rate:
            if start < entry.snapshot_position:
                self._store_snapshot(entry, None)
            state.finished = True
            return Run(finish=FINISH_ERROR, error="NaN")
        run = Run(drafted=entry.max_drafts)
        if state.job.HasField("prompt_logprobs"):
            for position in range(start + 1, min(end + 1, len(state.job.prompt))):
                run.prompt_scores.add(logprob=-position)
        if end == len(state.tokens):
            late_mask = state.job.grammar and self.rng and self.rng.random() < 0.5
            if not late_mask:
                self._emit(state, run)
            state.prefilled = True
            end = len(state.tokens) - 1
        self._write(state, end)
        if start < entry.snapshot_position <= end:
            passed = state.tokens[start : entry.snapshot_position]
            stored = advance_state(state.recurrent_state, passed)
            self._store_snapshot(entry, (state.job.cache_salt, stored))
        state.recurrent_state = advance_state(state.recurrent_state, state.tokens[start:end])
        return run

    def _store_snapshot(self, entry, content):
        assert not self.is_snapshot_published(entry.snapshot), "wrote a cached snapshot"
        self.snapshots[entry.snapshot] = content

    def forget(self):
        """Lose every page and snapshot, as new weights or a new draft worker make them wrong."""
        self.slots = [None] * len(self.slots)
        self.snapshots = [None] * len(self.snapshots)

    def _emit(self, state, run):
        longest = min(1 + run.drafted, self.replica.max_run)
        for _ in range(self.rng.randint(1, longest) if self.rng else longest):
            state.tokens.append(next_token(state.tokens, state.job))
            run.token_ids.append(state.tokens[-1])
            if state.tokens[-1] in state.job.stop_token_ids:
                run.finish = FINISH_STOP
            elif len(state.tokens) == state.max_length:
                run.finish = FINISH_LENGTH
            if run.finish:
                break
        state.finished = bool(run.finish)


class Simulation:
    """A scheduler wired to a simulated device, with a record of every plan and run."""

    def __init__(self, config=None, rng=None, failure_rate=0.0, **fields):
        self.replica = make_replica(**fields)
        self.scheduler = Scheduler(config or Config("model"), self.replica)
        self.device = SimulatedDevice(self.replica, rng, failure_rate)
        self.device.is_published = self.scheduler.pool._key_by_page.__contains__
        self.snapshots = self.scheduler.kv_cache.snapshots
        self.device.is_snapshot_published = lambda id: any(
            snapshot.id == id for snapshot in self.snapshots._by_key.values()
        )
        self.plans = []
        self.runs = {}

    def submit(self, *args, **fields):
        request = Request.from_job(make_job(*args, **fields))
        self.scheduler.submit(request)
        self.runs[request] = []
        return request

    def submit_call(self, prompts, choices, max_tokens=8, **fields):
        """Submit one call with `choices` requests for each prompt, and return the requests."""
        call = Call(make_job([], **fields))
        prompts = [Prompt(call, prompt, max_tokens) for prompt in prompts]
        requests = [Request(prompt, seed) for prompt in prompts for seed in range(choices)]
        for request in requests:
            self.scheduler.submit(request)
            self.runs[request] = []
        return requests

    def plan(self):
        if plan := self.scheduler.plan():
            self.device.receive(plan)
            self.plans.append(plan)
        return plan

    def report(self):
        """Run the oldest round in flight, and apply its result."""
        for request, run in self.scheduler.apply(self.device.step()):
            self.runs[request].append(run)

    def drain(self):
        """Run until every request has ended, and check that no page or snapshot has leaked."""
        for _ in range(100_000):
            while self.plan():
                pass
            if not self.device.pending:
                break
            self.report()
        assert not self.scheduler.queue and not self.scheduler.running
        assert self.scheduler.pool.count_by_state()["used"] == 0
        assert self.snapshots.count_by_state()["reserved"] == 0

    def output(self, request):
        return [token for run in self.runs[request] for token in run.token_ids]

    def scored_positions(self, request):
        return [-score.logprob for run in self.runs[request] for score in run.prompt_scores]
