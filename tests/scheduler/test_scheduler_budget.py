import pytest
from simulated_device import make_job, make_replica

from longstride.config import Config
from longstride.scheduler.budget import Budget
from longstride.scheduler.request import Request


def drafts(jobs, room=1000, device="cuda", max_nodes=256, **options):
    replica = make_replica(device_type=device, max_nodes=max_nodes)
    requests = [Request(make_job([1], **fields), replica) for fields in jobs]
    return Budget(Config("model", **options), replica).drafts(requests, room)


@pytest.mark.parametrize(
    ("device", "nodes_by_crowd"),
    [
        ("cuda", {1: 128, 8: 16, 32: 4, 64: 4, 80: 3, 128: 2, 129: 1, 300: 1}),
        ("cpu", {1: 16, 2: 8, 4: 4, 8: 2, 9: 1, 32: 1}),
    ],
)
def test_trees_narrow_as_the_crowd_grows(device, nodes_by_crowd):
    for crowd, nodes in nodes_by_crowd.items():
        assert drafts([{}] * crowd, device=device) == [nodes - 1] * crowd


def test_trees_stay_within_the_replica_and_the_round():
    assert drafts([{}], max_nodes=16) == [15]
    assert drafts([{}] * 2, room=9, speculative_num_draft_tokens=64) == [4, 4]


def test_only_requests_that_can_use_drafts_get_them():
    assert drafts([{"speculation": False}, {"max_tokens": 1}, {}]) == [0, 0, 125]
    assert drafts([{}], speculation="off") == [0]


def test_a_grammar_gets_a_small_tree_unless_the_size_is_fixed():
    assert drafts([{"grammar": "g"}]) == [15]
    assert drafts([{"grammar": "g"}] * 9, speculative_num_draft_tokens=64) == [63] * 9


@pytest.mark.parametrize(
    ("device", "fixed", "expected"), [("cuda", None, 0.002), ("cpu", None, 0.2), ("cpu", 4, 0)]
)
def test_min_probability(device, fixed, expected):
    config = Config("model", speculative_num_draft_tokens=fixed)
    assert Budget(config, make_replica(device_type=device)).min_probability == expected
