"""The counts behind the alert on acceptance, and the page that joins the services' metrics."""

import pytest
from prometheus_client import CollectorRegistry, Gauge, Info, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from longstride.rpc.metrics import REGISTRY, join_pages
from longstride.scheduler.metrics import count_trees
from longstride.v1.job_pb2 import Run
from longstride.v1.worker_pb2 import Entry, Plan, Result
from tests.scheduler.simulated_speed import CHAT, UNPREDICTABLE, SpeedSimulation


def counts(drafter):
    names = "longstride_trees_total", "longstride_tree_hits_total"
    return [REGISTRY.get_sample_value(name, {"drafter": drafter}) for name in names]


@pytest.mark.parametrize(
    ("depth", "min_probability", "drafter", "trees"),
    [(4, 0.002, "model", 4), (4, 0.7, "model", 3), (0, 0.002, "suffix", 3)],
    ids=["an empty tree is a miss", "unless load pruned it", "or no suffix matched"],
)
def test_trees_and_hits(depth, min_probability, drafter, trees):
    rows = [  # nodes planned, nodes grown, and the nodes on the run
        (7, 7, [1, 3]),
        (7, 7, [2, 5]),
        (1, 1, []),
        (7, 0, []),
        (0, 0, []),
    ]
    plan = Plan(draft_depth=depth, min_probability=min_probability)
    result = Result()
    for planned, grown, accepted in rows:
        plan.entries.add(max_drafts=planned)
        result.runs.add(drafted=grown, token_ids=[9] * (1 + len(accepted)))
        result.accepted_nodes.extend(accepted)
    plan.entries.append(Entry(max_drafts=7))  # of a request that the round before finished
    result.runs.append(Run())
    before = counts(drafter)
    count_trees(plan, result)
    assert counts(drafter) == [before[0] + trees, before[1] + 1]


@pytest.mark.parametrize("machine", ["eagle", "cpu"])
def test_the_hit_rate_falls_with_the_drafter_and_not_with_load(machine):
    def hit_rate(workload, users, rounds):
        before = counts("model")
        SpeedSimulation(machine, lambda _: workload, users).run(rounds)
        trees, hits = (now - then for now, then in zip(counts("model"), before, strict=True))
        return hits / trees

    alone = hit_rate(CHAT, 1, 300)
    assert 0.45 < alone < 0.65  # The likeliest draft is right 54 times in 100.
    assert hit_rate(CHAT, 64, 100) == pytest.approx(alone, abs=0.1)
    assert hit_rate(UNPREDICTABLE, 1, 100) == 0


def test_a_joined_page_has_each_metric_once_and_keeps_labels_as_text():
    name = 'a"} 1\n# HELP x\n# TYPE x gauge\nlongstride_lossy{b="\\n é'

    def page(service):
        registry = CollectorRegistry()
        Info("longstride", "help", registry=registry).info({"service": service, "model": name})
        Gauge(f"longstride_{service}", "help", registry=registry).set(2)
        return generate_latest(registry)

    joined = join_pages([page("router"), b"", page("scheduler")]).decode()
    assert [
        (family.name, [sample.labels for sample in family.samples])
        for family in text_string_to_metric_families(joined)
    ] == [
        ("longstride_info", [{"service": each, "model": name} for each in ("router", "scheduler")]),
        ("longstride_router", [{}]),
        ("longstride_scheduler", [{}]),
    ]
