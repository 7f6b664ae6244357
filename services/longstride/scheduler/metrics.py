"""The scheduler's Prometheus metrics."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from longstride.rpc.metrics import REGISTRY
from longstride.v1.worker_pb2 import Plan, Result

if TYPE_CHECKING:
    from longstride.scheduler.scheduler import Scheduler


def _counter(name: str, help: str) -> Counter:
    return Counter(f"longstride_{name}_total", help, registry=REGISTRY)


def _seconds(name: str, help: str) -> Histogram:
    buckets = [step * 10.0**power for power in range(-3, 2) for step in (1, 2, 3, 5, 7)]
    buckets = [round(bound, 3) for bound in buckets]
    return Histogram(f"longstride_{name}_seconds", help, buckets=buckets, registry=REGISTRY)


ROUNDS = _counter("rounds", "Rounds that the target has reported.")
ROUND_TIME = _seconds("round", "From a round's plan, or the previous result if later, to its own.")
QUEUE_TIME = _seconds("queue", "From a request's arrival to its first admission.")
PROMPT_TOKENS = _counter("prompt_tokens", "Prompt tokens of admitted requests.")
CACHED_TOKENS = _counter("cached_tokens", "Prompt tokens taken from the prefix cache.")
GENERATED_TOKENS = _counter("generated_tokens", "Tokens emitted.")
DECODE_ROUNDS = _counter("speculation_rounds", "Decoding rounds, counted for each request in them.")
DRAFTED = _counter("speculation_drafted", "Draft nodes verified, roots left out.")
ACCEPTED = _counter("speculation_accepted", "Draft tokens emitted, each round's own left out.")
_BY_DRAFTER = Counter(
    "longstride_drafts_accepted", "Draft tokens emitted, by source.", ["drafter"], registry=REGISTRY
)
BY_MODEL, BY_SUFFIX = _BY_DRAFTER.labels("model"), _BY_DRAFTER.labels("suffix")
RETRACTIONS = _counter(
    "retractions", "Running requests requeued for lack of KV pages, or for a new draft worker."
)
PREEMPTIONS = _counter(
    "preemptions", "Running requests requeued to give another call its fair share."
)
ABORTS = _counter("aborts", "Requests that the operator ended.")
PAUSED = Gauge(
    "longstride_paused", "1 while the operator has paused the replica.", registry=REGISTRY
)
SNAPSHOTS_STORED = _counter("snapshots_stored", "Snapshots of recurrent state that were cached.")
SNAPSHOTS_SKIPPED = _counter("snapshots_skipped", "Snapshots not taken, for lack of a slot.")
SNAPSHOT_HITS = _counter("snapshot_hits", "Admissions that resumed from a snapshot.")
SNAPSHOT_MISSED_TOKENS = _counter(
    "snapshot_missed_tokens", "Tokens with cached pages that ran again, for lack of a snapshot."
)
_TREES = Counter(
    "longstride_trees", "Trees verified, by their drafter.", ["drafter"], registry=REGISTRY
)
_HITS = Counter(
    "longstride_tree_hits",
    "Trees whose likeliest draft was accepted.",
    ["drafter"],
    registry=REGISTRY,
)
_TREES_AND_HITS = {name: (_TREES.labels(name), _HITS.labels(name)) for name in ("model", "suffix")}
# While `Plan.min_probability` is at most this, an empty tree counts as a miss of the draft model.
# Above it, an empty tree is the budget's doing.
_EMPTY_TREE_PROBABILITY = 0.25
_RUNS_BY_LENGTH: defaultdict[int, int] = defaultdict(int)  # decoding runs, by the tokens emitted


def count_round(num_generated: int, num_drafted: int, decode_run_lens: list[int]) -> None:
    """Count a round's tokens. `decode_run_lens` has the tokens that each decoding request got."""
    ROUNDS.inc()
    GENERATED_TOKENS.inc(num_generated)
    DECODE_ROUNDS.inc(len(decode_run_lens))
    DRAFTED.inc(num_drafted)
    ACCEPTED.inc(sum(decode_run_lens) - len(decode_run_lens))
    for run_len in decode_run_lens:
        _RUNS_BY_LENGTH[run_len] += 1


def count_trees(plan: Plan, result: Result) -> None:
    """Count a round's trees and their hits, and its accepted drafts by source.

    A tree hits if its likeliest draft is accepted. That draft is the same at any size of tree, so
    load does not move the hit rate.
    """
    trees, hits = _TREES_AND_HITS["model" if plan.draft_depth else "suffix"]
    if plan.draft_depth and plan.min_probability <= _EMPTY_TREE_PROBABILITY:
        pairs = zip(plan.entries, result.runs, strict=True)
        trees.inc(sum(1 for entry, run in pairs if entry.max_drafts and run.token_ids))
    else:
        trees.inc(sum(1 for run in result.runs if run.drafted))
    hits.inc(result.accepted_nodes[:].count(1))
    num_by_suffix = sum(result.suffix_hits)
    BY_SUFFIX.inc(num_by_suffix)
    BY_MODEL.inc(len(result.accepted_nodes) - num_by_suffix)


@dataclass(eq=False)
class SchedulerCollector(Collector):
    """Reads the scheduler's state at scrape time, in one go, so that the page states add up."""

    scheduler: "Scheduler"

    def collect(self) -> Iterator[Metric]:
        scheduler = self.scheduler
        for name, help, pool in (
            ("kv_pages", "Pages of the KV pool.", scheduler.pool),
            ("snapshots", "Slots for snapshots of recurrent state.", scheduler.kv_cache.snapshots),
        ):
            gauge = GaugeMetricFamily(f"longstride_{name}", help, labels=["state"])
            for state, count in pool.count_by_state().items():
                gauge.add_metric([state], count)
            yield gauge
        yield GaugeMetricFamily(
            "longstride_requests_running",
            "Requests in prefill or decoding.",
            len(scheduler.running),
        )
        yield GaugeMetricFamily(
            "longstride_requests_queued", "Requests waiting for admission.", len(scheduler.queue)
        )
        yield GaugeMetricFamily(
            "longstride_node_budget",
            "Nodes allowed to the latest widest tree.",
            scheduler.node_budget,
        )
        depths = CounterMetricFamily(
            "longstride_accepted_by_depth", "Draft tokens emitted at each depth.", labels=["depth"]
        )
        runs = _RUNS_BY_LENGTH.copy()
        for depth in range(1, scheduler.replica.max_run):
            depths.add_metric([str(depth)], sum(runs[length] for length in runs if length > depth))
        yield depths
