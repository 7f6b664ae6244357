"""Runs the scheduler's core against simulated round times and simulated acceptance."""

import bisect
import functools
import heapq
import math
import random
from collections import deque
from dataclasses import dataclass

import numpy as np

from longstride.config import Config
from longstride.rpc.buckets import buckets
from longstride.scheduler.request import Request
from longstride.scheduler.scheduler import Scheduler
from longstride.v1.job_pb2 import FINISH_LENGTH, Run
from longstride.v1.worker_pb2 import Result
from tests.scheduler.simulated_device import make_job, make_replica

SIZES = buckets(32768)
RANKS = 0.6, 0.13, 0.06, 0.035, 0.02, 0.015, 0.01, 0.007  # how often the model's nth token is right
GUESS = len(RANKS)


@dataclass(frozen=True)
class Machine:
    """Times are in milliseconds."""

    device: str
    depths: tuple  # of the draft model
    weights: object  # the target's time, given its rows
    key: float  # for each token of context
    pair: float  # for each row and token of context
    draft_pass: float  # for each depth
    draft_row: float  # for each depth and tree
    handover: float = 0.35
    block: float = 0  # a draft model's pass that any depth needs

    def time(self, rows, context, pairs, depth, trees):
        rows = SIZES[bisect.bisect_left(SIZES, rows)] if self.device == "cuda" else rows
        drafting = self.handover + depth * (self.draft_pass + self.draft_row * trees)
        drafting += self.block * (depth > 0)
        return self.weights(rows) + self.key * context + self.pair * pairs + drafting * (trees > 0)

    def absorbing(self, trees):
        return self.handover + self.draft_pass + self.draft_row * trees


def dense(rows):
    return np.interp(rows, [1, 16, 64, 128, 256, 512, 32768], [4.3, 4.4, 4.9, 5.6, 7, 12, 800])


def experts(rows):
    return 2 + 13 * (1 - math.exp(-rows / 16)) + rows / 80


MACHINES = {
    "dflash": Machine("cuda", (15,), dense, 7e-5, 1.5e-6, 0.08, 0.005),
    "block": Machine("cuda", (4, 15), dense, 7e-5, 1.5e-6, 0.001, 0.002, block=1.2),
    "eagle": Machine("cuda", (1, 2, 4, 8), dense, 7e-5, 1.5e-6, 0.32, 0.012),
    "suffix": Machine("cuda", (), dense, 7e-5, 1.5e-6, 0, 0),
    "experts": Machine("cuda", (1, 2, 4, 8), experts, 5e-5, 1.5e-6, 0.2, 0.006),
    "cpu": Machine("cpu", (1, 2, 4), lambda rows: 78 + 7 * rows, 0.01, 1e-3, 11, 1.5, 2),
}


@dataclass(frozen=True)
class Text:
    """How predictable an answer is. A drafter that is not `honest` is never right."""

    copied: float = 0.1  # how often suffix matching is right
    honest: bool = True

    def odds(self, path):
        copied = self.copied if all(step == GUESS for step in path) else 0
        return [*(rank * (1 - copied) for rank in RANKS), copied]


CHAT, EDIT, HOPELESS = Text(), Text(0.93), Text(honest=False)


@functools.cache
def tree(text, depth):
    """Each path's node, likeliest first, and the nodes' probabilities, negated."""
    nodes, costs, heap = {}, [], [(-1.0, ())]
    while heap and len(nodes) < 64:
        cost, path = heapq.heappop(heap)
        nodes[path] = len(nodes)
        costs.append(cost)
        for step, odds in enumerate(text.odds(path)):
            if odds and len(path) < (31 if step == GUESS else depth):
                heapq.heappush(heap, (cost * odds, (*path, step)))
    return nodes, costs


class Economy:
    """`users` are all decoding all the time. `texts` gives the kind of each one's next answer."""

    def __init__(self, machine, texts, users=1, context=512, **options):
        self.machine = machine = MACHINES[machine]
        self.replica = make_replica(
            max_model_len=2**17, pages=2**14, page_size=1024, max_running_requests=users,
            max_batch_tokens=2**15, max_logit_rows=1024, max_nodes=64, max_run=32,
            device_type=machine.device, draft_depths=[0, *machine.depths],
        )  # fmt: skip
        self.core = Scheduler(Config("model", **options), self.replica)
        self.texts, self.users, self.context = texts, users, context
        self.length, self.noise, self.slowdown, self._trees = 100_000, 0.03, 1, 0
        self.rng, self.pending, self.slots, self.kinds = random.Random(0), deque(), {}, {}

    def run(self, rounds):
        """Tokens a second while decoding. `expected_speed` is the same without the luck."""
        tokens = time = expected = lengths = 0
        self.choices, self.depths = [], []  # (depth, nodes) and (text, depth) of each round
        for _ in range(rounds):
            while len(self.core.running) + len(self.core.queue) < self.users:
                job = make_job([1] * self.context, self.length, cache_salt=b"%d" % len(self.kinds))
                request = Request.alone(job, self.replica)
                self.kinds[request] = self.texts(len(self.kinds))
                self.core.submit(request)
            for plan in iter(self.core.plan, None):
                by_slot = {request.future_index: request for request in self.core.running}
                self.pending.append((plan, [by_slot[e.future_index] for e in plan.entries]))
            plan, requests = self.pending.popleft()
            result, milliseconds = self._verify(plan, requests)
            hiccup = 5 if self.rng.random() < 0.01 else self.rng.gauss(1, self.noise)
            self.core.apply(result, milliseconds * hiccup * self.slowdown / 1000)
            if all(entry.chunk == 1 for entry in plan.entries):
                tokens += sum(len(run.token_ids) for run in result.runs)
                time += milliseconds
                for request, run in zip(requests, result.runs, strict=True):
                    text = self.kinds[request]
                    costs = tree(text, plan.draft_depth)[1][1 : run.drafted + 1]
                    expected += 1 - sum(costs) * text.honest
                    lengths += milliseconds * request.length / len(requests)
            nodes = sum(entry.drafts for entry in plan.entries)
            self.choices.append((plan.draft_depth, nodes) if nodes else (0, 0))
            self.depths.append((self.kinds[requests[0]], self.choices[-1][0]))
        self.expected_speed, self.length_seen = 1000 * expected / time, lengths / time
        return 1000 * tokens / time

    def _verify(self, plan, requests):
        result, rows, context, pairs = Result(round=plan.round), 0, 0, 0
        for entry, request in zip(plan.entries, requests, strict=True):
            text, path = self.kinds[request], ()
            nodes, costs = tree(text, plan.draft_depth)
            grown = min(entry.drafts, bisect.bisect_left(costs, -plan.min_probability) - 1)
            while grown and text.honest:
                odds = text.odds(path)
                step = self.rng.choices(range(GUESS + 2), [*odds, 1 - sum(odds)])[0]
                if nodes.get((*path, step), math.inf) > grown:
                    break
                path = (*path, step)
            self.slots[request] = done = self.slots.get(request, 0) + entry.chunk
            left = request.limit - request.length if done >= request.prefill_end else 0
            emitted = 0 if request.ended else min(len(path) + 1, left)
            finish = FINISH_LENGTH if emitted and emitted == left else 0
            result.runs.append(Run(token_ids=[1] * emitted, drafted=grown, finish=finish))
            result.accepted_nodes.extend(nodes[path[:depth]] for depth in range(1, emitted))
            result.guessed.append(path[: max(emitted - 1, 0)].count(GUESS))
            rows += 1 + (entry.drafts if self.machine.device == "cuda" else grown)
            context, pairs = context + request.length, pairs + grown * request.length
        trees = sum(entry.drafts > 0 for entry in plan.entries)
        time = self.machine.time(rows, context, pairs, plan.draft_depth, trees)
        # A streak's first round waits until the drafter has absorbed the round before it.
        late, self._trees = 0 if trees else self._trees, trees
        return result, time + (late > 0) * self.machine.absorbing(late)
