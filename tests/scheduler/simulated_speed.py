"""Runs the scheduler against simulated round times and simulated acceptance."""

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
from tests.scheduler.simulated_device import FULL, RECURRENT, make_job, make_replica

BUCKETS = buckets(32768)
# How often the draft model's nth likeliest token is right.
RANK_PROBABILITIES = 0.6, 0.13, 0.06, 0.035, 0.02, 0.015, 0.01, 0.007
# A path is a tuple of steps: each is one of those ranks, or this for suffix matching's guess.
SUFFIX_STEP = len(RANK_PROBABILITIES)


@dataclass(frozen=True)
class Machine:
    """A model of how long a round takes, in milliseconds."""

    device: str
    depths: tuple  # of the draft model
    target_time: object  # a function of the rows
    per_context_token: float
    per_row_and_token: float
    draft_pass: float  # for each depth
    draft_row: float  # for each depth and tree
    handover: float = 0.35
    block_pass: float = 0  # a draft model's pass that any depth needs
    state_times: tuple = (0, 0)  # for each recurrent state, in a round without and with drafts

    def time(self, rows, context, pairs, depth, trees, roots):
        rows = BUCKETS[bisect.bisect_left(BUCKETS, rows)] if self.device == "cuda" else rows
        drafting = self.handover + depth * (self.draft_pass + self.draft_row * trees)
        drafting += self.block_pass * (depth > 0)
        return (
            self.target_time(rows)
            + self.per_context_token * context
            + self.per_row_and_token * pairs
            + drafting * (trees > 0)
            + roots * self.state_times[trees > 0]
        )

    def extend_time(self, trees):
        return self.handover + self.draft_pass + self.draft_row * trees


def dense_time(rows):
    return np.interp(rows, [1, 16, 64, 128, 256, 512, 32768], [4.3, 4.4, 4.9, 5.6, 7, 12, 800])


def moe_time(rows):
    return 2 + 13 * (1 - math.exp(-rows / 16)) + rows / 80


def hybrid_time(rows):
    return np.interp(rows, [1, 64, 128, 256, 512, 32768], [12.7, 13.5, 15, 21, 40, 2500])


MACHINES = {
    "hybrid": Machine("cuda", (7,), hybrid_time, 2e-5, 5e-7, 0.2, 0.002, state_times=(0.07, 0.11)),
    "dflash": Machine("cuda", (15,), dense_time, 7e-5, 1.5e-6, 0.08, 0.005),
    "block": Machine("cuda", (4, 15), dense_time, 7e-5, 1.5e-6, 0.001, 0.002, block_pass=1.2),
    "eagle": Machine("cuda", (1, 2, 4, 8), dense_time, 7e-5, 1.5e-6, 0.32, 0.012),
    "suffix": Machine("cuda", (), dense_time, 7e-5, 1.5e-6, 0, 0),
    "experts": Machine("cuda", (1, 2, 4, 8), moe_time, 5e-5, 1.5e-6, 0.2, 0.006),
    "cpu": Machine("cpu", (1, 2, 4), lambda rows: 78 + 7 * rows, 0.01, 1e-3, 11, 1.5, 2),
}


@dataclass(frozen=True)
class Workload:
    """How predictable an answer is."""

    suffix_hit_rate: float = 0.1
    drafts_can_hit: bool = True  # If False, the drafters are as confident but never right.

    def step_probabilities(self, path):
        suffix_hit_rate = self.suffix_hit_rate if all(step == SUFFIX_STEP for step in path) else 0
        return [*(rank * (1 - suffix_hit_rate) for rank in RANK_PROBABILITIES), suffix_hit_rate]


CHAT, EDIT, UNPREDICTABLE = Workload(), Workload(0.93), Workload(drafts_can_hit=False)


@functools.cache
def best_tree(workload, depth):
    """Return the node number of each of the likeliest paths, and their negated probabilities."""
    nodes, neg_probs, heap = {}, [], [(-1.0, ())]
    while heap and len(nodes) < 64:
        neg_prob, path = heapq.heappop(heap)
        nodes[path] = len(nodes)
        neg_probs.append(neg_prob)
        for step, probability in enumerate(workload.step_probabilities(path)):
            if probability and len(path) < (31 if step == SUFFIX_STEP else depth):
                heapq.heappush(heap, (neg_prob * probability, (*path, step)))
    return nodes, neg_probs


class SpeedSimulation:
    """Keeps `users` requests decoding. `workload_of(n)` gives the workload of the nth request."""

    def __init__(self, machine, workload_of, users=1, context=512, **options):
        self.machine = machine = MACHINES[machine]
        self.replica = make_replica(
            max_model_len=2**17, pages=2**14, page_size=1024, max_running_requests=users,
            max_batch_tokens=2**15, max_logit_rows=1024, max_nodes=64, max_run=32,
            device_type=machine.device, draft_depths=[0, *machine.depths],
            caches=[FULL, RECURRENT] if any(machine.state_times) else [FULL],
        )  # fmt: skip
        self.scheduler = Scheduler(Config("model", **options), self.replica)
        self.workload_of, self.users, self.context = workload_of, users, context
        self.max_tokens, self.noise, self.slowdown, self._last_num_trees = 100_000, 0.03, 1, 0
        self.rng, self.pending, self.num_run, self.workloads = random.Random(0), deque(), {}, {}

    def run(self, rounds):
        """Return tokens a second while decoding, and set `expected_speed` to their expectation."""
        tokens = time = expected = context_time = 0
        self.choices, self.depths = [], []  # (depth, nodes) and (workload, depth) of each round
        for _ in range(rounds):
            while len(self.scheduler.running) + len(self.scheduler.queue) < self.users:
                job = make_job(
                    [1] * self.context, self.max_tokens, cache_salt=b"%d" % len(self.workloads)
                )
                request = Request.from_job(job)
                self.workloads[request] = self.workload_of(len(self.workloads))
                self.scheduler.submit(request)
            for plan in iter(self.scheduler.plan, None):
                by_index = {request.future_index: request for request in self.scheduler.running}
                self.pending.append((plan, [by_index[e.future_index] for e in plan.entries]))
            plan, requests = self.pending.popleft()
            result, milliseconds = self._verify(plan, requests)
            jitter = 5 if self.rng.random() < 0.01 else self.rng.gauss(1, self.noise)
            self.scheduler.apply(result, milliseconds * jitter * self.slowdown / 1000)
            if all(entry.chunk == 1 for entry in plan.entries):
                tokens += sum(len(run.token_ids) for run in result.runs)
                time += milliseconds
                for request, run in zip(requests, result.runs, strict=True):
                    workload = self.workloads[request]
                    neg_probs = best_tree(workload, plan.draft_depth)[1][1 : run.drafted + 1]
                    expected += 1 - sum(neg_probs) * workload.drafts_can_hit
                    context_time += milliseconds * request.num_tokens / len(requests)
            nodes = sum(entry.max_drafts for entry in plan.entries)
            self.choices.append((plan.draft_depth, nodes) if nodes else (0, 0))
            self.depths.append((self.workloads[requests[0]], self.choices[-1][0]))
        self.expected_speed, self.mean_context = 1000 * expected / time, context_time / time
        return 1000 * tokens / time

    def _verify(self, plan, requests):
        result, rows, context, pairs = Result(round=plan.round), 0, 0, 0
        for entry, request in zip(plan.entries, requests, strict=True):
            workload, path = self.workloads[request], ()
            nodes, neg_probs = best_tree(workload, plan.draft_depth)
            grown = min(entry.max_drafts, bisect.bisect_left(neg_probs, -plan.min_probability) - 1)
            while grown and workload.drafts_can_hit:
                probabilities = workload.step_probabilities(path)
                step = self.rng.choices(
                    range(SUFFIX_STEP + 2), [*probabilities, 1 - sum(probabilities)]
                )[0]
                if nodes.get((*path, step), math.inf) > grown:
                    break
                path = (*path, step)
            self.num_run[request] = done = self.num_run.get(request, 0) + entry.chunk
            left = request.max_length - request.num_tokens if done >= request.prefill_end else 0
            emitted = 0 if request.ended else min(len(path) + 1, left)
            finish = FINISH_LENGTH if emitted and emitted == left else 0
            result.runs.append(Run(token_ids=[1] * emitted, drafted=grown, finish=finish))
            result.accepted_nodes.extend(nodes[path[:depth]] for depth in range(1, emitted))
            result.suffix_hits.append(path[: max(emitted - 1, 0)].count(SUFFIX_STEP))
            rows += 1 + (entry.max_drafts if self.machine.device == "cuda" else grown)
            context, pairs = context + request.num_tokens, pairs + grown * request.num_tokens
        trees = sum(entry.max_drafts > 0 for entry in plan.entries)
        time = self.machine.time(rows, context, pairs, plan.draft_depth, trees, len(requests))
        # A streak's first round waits until the drafter has extended its KV over the round before.
        num_unextended, self._last_num_trees = 0 if trees else self._last_num_trees, trees
        return result, time + (num_unextended > 0) * self.machine.extend_time(num_unextended)
