"""A stand-in for both workers that knows what every KV slot holds and checks each plan."""

import random
from collections import deque
from dataclasses import dataclass, field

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

VOCABULARY = 8
FULL, RECURRENT = CacheSpec(bytes_per_token=1), CacheSpec(bytes_per_request=1)


def sliding(window):
    return CacheSpec(bytes_per_token=1, window=window)


def make_replica(**changes):
    shape = dict(
        max_model_len=4096,
        vocab_size=VOCABULARY,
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
    return Replica(**shape | changes)


def make_job(prompt, max_tokens=8, **fields):
    return Job(prompt=prompt, max_tokens=max_tokens, **{"speculation": True} | fields)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def next_token(tokens, job):
    return hash((job.seed, *tokens)) % VOCABULARY


def expected_output(job):
    tokens = list(job.prompt)
    for _ in range(job.max_tokens):
        tokens.append(next_token(tokens, job))
        if tokens[-1] in job.stop_token_ids:
            break
    return tokens[len(job.prompt) :]


@dataclass
class Future:
    job: Job
    tokens: list
    pages: list
    written: int
    prefilled: bool = False
    finished: bool = False
    contents: list = field(default_factory=list)  # what each written position should hold

    @property
    def limit(self):
        return len(self.job.prompt) + self.job.max_tokens


class Device:
    """`receive` checks a plan when it is sent, and `step` runs the oldest one."""

    def __init__(self, replica, rng=None, failure_rate=0.0):
        self.replica = replica
        self.rng = rng  # without one, every run is as long as it can be
        self.failure_rate = failure_rate
        self.slots = [None] * (replica.pages * replica.page_size)
        self.future_map = {}
        self.tables = {}  # page tables as of the newest plan
        self.first_live_page = {}  # in each of those; rounds in flight read no earlier one
        self.pending = deque()
        self.round = 0
        self.is_published = lambda page: False

    def receive(self, plan):
        self.round += 1
        assert plan.round == self.round
        indices = [entry.future_index for entry in plan.entries]
        assert indices and len(set(indices)) == len(indices)
        assert sum(e.chunk + e.drafts for e in plan.entries) <= self.replica.max_batch_tokens
        assert sum(1 + e.drafts for e in plan.entries) <= self.replica.max_logit_rows
        busy = {entry.future_index for earlier in self.pending for entry in earlier.entries}
        for admission in plan.admissions:
            assert admission.future_index in indices
            assert admission.future_index not in busy, "future index reused too early"
            assert 0 <= admission.future_index < self.replica.max_running_requests
            self.tables[admission.future_index] = list(admission.cached_pages)
            num_cached = len(admission.cached_pages) * self.replica.page_size
            self._note_progress(admission.future_index, num_cached)
            assert not (num_cached and RECURRENT in self.replica.caches), "the state is lost"
        for entry in plan.entries:
            assert entry.chunk >= 1 and 0 <= entry.drafts < self.replica.max_nodes
            if entry.new_pages:
                live = {page for index in busy | set(indices) for page in self._live_pages(index)}
                assert live.isdisjoint(entry.new_pages), "page reused too early"
            self.tables[entry.future_index] += entry.new_pages
        self.pending.append(plan)

    def step(self):
        plan = self.pending.popleft()
        for admission in plan.admissions:
            tokens = [*admission.job.prompt, *admission.output]
            written = len(admission.cached_pages) * self.replica.page_size
            assert written < len(tokens), "the cache covers the last token"
            assert not (written and admission.job.HasField("prompt_logprobs"))
            future = Future(admission.job, tokens, list(admission.cached_pages), written)
            future.contents = [self._content(future, position) for position in range(written)]
            self.future_map[admission.future_index] = future
        runs = [self._run(entry) for entry in plan.entries]
        for entry in plan.entries:
            self._note_progress(entry.future_index, self.future_map[entry.future_index].written)
        return Result(round=plan.round, runs=runs)

    def _first_read(self, num_written):
        """Return the first position that any layer still reads."""
        paged = [spec for spec in self.replica.caches if spec.bytes_per_token] or [FULL]
        return min(max(num_written - spec.window, 0) if spec.window else 0 for spec in paged)

    def _note_progress(self, future_index, num_written):
        self.first_live_page[future_index] = self._first_read(num_written) // self.replica.page_size

    def _live_pages(self, future_index):
        return self.tables[future_index][self.first_live_page[future_index] :]

    def _content(self, future, position):
        return hash((position, *future.tokens[: position + 1 + self.replica.lookahead]))

    def _slot(self, future, position):
        page, offset = divmod(position, self.replica.page_size)
        return future.pages[page] * self.replica.page_size + offset

    def _write(self, future, stop, garbage=False):
        for position in range(future.written, stop):
            slot = self._slot(future, position)
            assert not self.is_published(slot // self.replica.page_size), "wrote a cached page"
            self.slots[slot] = None if garbage else self._content(future, position)
            if not garbage:
                future.contents.append(self.slots[slot])
        if not garbage:
            future.written = stop

    def _run(self, entry):
        future = self.future_map[entry.future_index]
        future.pages += entry.new_pages
        assert (len(future.pages) - 1) * self.replica.page_size < future.limit
        if future.finished:
            return Run()
        first = self._first_read(future.written)
        held = [self.slots[self._slot(future, i)] for i in range(first, future.written)]
        assert held == future.contents[first:], "a page holds the wrong KV"
        start, end = future.written, future.written + entry.chunk
        assert end <= len(future.tokens)
        assert not entry.drafts or (future.prefilled and future.job.speculation)
        # The longest possible run must fit, and may leave garbage beyond what is committed.
        reach = end + self.replica.max_run if future.prefilled else end
        self._write(future, min(reach, future.limit), garbage=True)
        if self.rng and self.rng.random() < self.failure_rate:
            future.finished = True
            return Run(finish=FINISH_ERROR, error="NaN")
        run = Run(drafted=entry.drafts)
        if future.job.HasField("prompt_logprobs"):
            for position in range(start + 1, min(end + 1, len(future.job.prompt))):
                run.prompt_scores.add(logprob=-position)
        if end == len(future.tokens):
            late_mask = future.job.grammar and self.rng and self.rng.random() < 0.5
            if not late_mask:
                self._emit(future, run)
            future.prefilled = True
            end = len(future.tokens) - 1
        self._write(future, end)
        return run

    def _emit(self, future, run):
        longest = min(1 + run.drafted, self.replica.max_run)
        for _ in range(self.rng.randint(1, longest) if self.rng else longest):
            future.tokens.append(next_token(future.tokens, future.job))
            run.token_ids.append(future.tokens[-1])
            if future.tokens[-1] in future.job.stop_token_ids:
                run.finish = FINISH_STOP
            elif len(future.tokens) == future.limit:
                run.finish = FINISH_LENGTH
            if run.finish:
                break
        future.finished = bool(run.finish)


class Rig:
    """A core wired to a device, with a record of every plan and run."""

    def __init__(self, config=None, rng=None, failure_rate=0.0, **shape):
        self.replica = make_replica(**shape)
        self.core = Scheduler(config or Config("model"), self.replica)
        self.device = Device(self.replica, rng, failure_rate)
        self.device.is_published = self.core.pool._key_of.__contains__
        self.plans = []
        self.runs = {}

    def submit(self, *args, **fields):
        request = Request.alone(make_job(*args, **fields), self.replica)
        self.core.submit(request)
        self.runs[request] = []
        return request

    def submit_call(self, prompts, choices, max_tokens=8, **fields):
        call = Call(make_job([], **fields), self.replica)
        prompts = [Prompt(call, prompt, max_tokens) for prompt in prompts]
        requests = [Request(prompt, seed) for prompt in prompts for seed in range(choices)]
        for request in requests:
            self.core.submit(request)
            self.runs[request] = []
        return requests

    def plan(self):
        if plan := self.core.plan():
            self.device.receive(plan)
            self.plans.append(plan)
        return plan

    def report(self):
        for request, run in self.core.apply(self.device.step()):
            self.runs[request].append(run)

    def drain(self):
        for _ in range(100_000):
            while self.plan():
                pass
            if not self.device.pending:
                break
            self.report()
        assert not self.core.queue and not self.core.running
        assert self.core.pool.census()["used"] == 0

    def output(self, request):
        return [token for run in self.runs[request] for token in run.token_ids]

    def scored_positions(self, request):
        return [-score.logprob for run in self.runs[request] for score in run.prompt_scores]
