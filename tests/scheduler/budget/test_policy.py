"""The budget's rules, and its choices on simulated machines."""

import itertools
from statistics import mean, median

import pytest

from longstride.config import Config
from longstride.scheduler.budget.policy import DraftBudget
from longstride.scheduler.request import Request
from longstride.v1.worker_pb2 import Plan
from tests.scheduler.simulated_device import make_job, make_replica
from tests.scheduler.simulated_speed import (
    CHAT,
    EDIT,
    MACHINES,
    UNPREDICTABLE,
    SpeedSimulation,
    best_tree,
)


def drafts(jobs, max_drafts=1000, max_nodes=64, max_trees=128, **options):
    replica = make_replica(max_nodes=max_nodes, max_trees=max_trees, draft_depths=[0, 15])
    requests = [Request.from_job(make_job([1], **fields)) for fields in jobs]
    return DraftBudget(Config("model", **options), replica).allocate_drafts(requests, max_drafts)


def test_trees_stay_within_the_replica_and_the_round():
    assert drafts([{}], max_nodes=16) == [15]
    assert sum(drafts([{}] * 2, max_drafts=9)) == 9
    assert drafts([{}] * 2, max_drafts=9, speculative_num_draft_tokens=64) == [4, 4]
    for fixed in None, 8:
        nodes = drafts([{}] * 4, max_trees=3, speculative_num_draft_tokens=fixed)
        assert [bool(count) for count in nodes] == [True, True, True, False]


def test_only_requests_that_can_use_drafts_get_them():
    refusing, ending, other = drafts([{"speculation": False}, {"max_tokens": 1}, {}])
    assert refusing == ending == 0 < other
    assert drafts([{}], speculation="off") == [0]


def test_a_grammar_gets_a_small_tree_unless_the_size_is_fixed():
    assert drafts([{"grammar": "g"}]) == [15]
    assert drafts([{"grammar": "g"}] * 9, speculative_num_draft_tokens=64) == [63] * 9


@pytest.mark.parametrize(
    ("device", "fixed", "lowest", "highest"),
    [("cuda", None, 0.001, 0.003), ("cpu", None, 0.05, 0.5), ("cpu", 4, 0, 0)],
)
def test_only_a_cpu_leaves_out_unlikely_nodes(device, fixed, lowest, highest):
    replica, plan = make_replica(device_type=device), Plan()
    budget = DraftBudget(Config("model", speculative_num_draft_tokens=fixed), replica)
    budget.allocate_drafts([Request.from_job(make_job([1]))], 100)
    budget.finish_plan(plan, [])
    assert lowest <= plan.min_probability <= highest


def expected_speed(machine, workload, users, context, depth, nodes):
    """Return the tokens a second with `nodes` drafts in every tree."""
    trees = min(users, 128) * (nodes > 0)
    gain = -sum(best_tree(workload, depth)[1][1 : nodes + 1]) * workload.drafts_can_hit
    nodes *= trees
    load = users + nodes, users * context, nodes * context, depth, trees, users
    time = MACHINES[machine].time(*load)
    return 1000 * (users + trees * gain) / time


def best_speed(machine, workload, users, context):
    """Return the best speed of any fixed depth and tree size, plain decoding included."""
    settings = itertools.product((0, *MACHINES[machine].depths), (0, 1, 3, 7, 15, 31, 63))
    return max(expected_speed(machine, workload, users, context, *setting) for setting in settings)


@pytest.mark.parametrize(
    ("machine", "workload", "users", "context"),
    [
        *(("dflash", workload, 1, 512) for workload in (CHAT, EDIT, UNPREDICTABLE)),
        *(("eagle", CHAT, users, 512) for users in (1, 8, 32, 256)),
        *(("eagle", workload, 8, 16384) for workload in (CHAT, UNPREDICTABLE)),
        *(("experts", CHAT, users, 512) for users in (1, 4, 32)),
        *(("hybrid", CHAT, users, 512) for users in (1, 8, 64)),
        *(
            ("cpu", workload, users, 512)
            for workload in (CHAT, EDIT, UNPREDICTABLE)
            for users in (1, 8)
        ),
    ],
)
def test_simulated_speed_is_near_the_best_fixed_setting_and_plain(
    machine, workload, users, context
):
    sim, rounds = (
        SpeedSimulation(machine, lambda _: workload, users, context),
        max(800 // users, 80),
    )
    sim.run(150 if users < 256 else 40)
    sim.run(rounds)
    assert sim.expected_speed >= 0.95 * best_speed(machine, workload, users, sim.mean_context)


@pytest.mark.parametrize(("users", "depth"), [(1, 15), (64, 4)])
def test_only_a_large_batch_gets_the_shallow_depth_of_one_pass(users, depth):
    sim = SpeedSimulation("block", lambda _: CHAT, users)
    sim.run(100)
    sim.run(100)
    assert mean(chosen == depth for chosen, _ in sim.choices) > 0.9


def test_the_setting_seldom_changes_once_learned():
    for workload in CHAT, UNPREDICTABLE:
        sim = SpeedSimulation("eagle", lambda _, workload=workload: workload)
        sim.run(200)
        sim.run(1000)
        switches = sum(a != b for a, b in itertools.pairwise(sim.choices))
        drafting = sum(nodes > 0 for _, nodes in sim.choices)
        if workload.drafts_can_hit:
            assert switches < 40 and drafting > 980
        else:  # Each trial of drafts is two switches.
            assert switches < 70 and drafting < 100


def test_drafting_resumes_soon_for_a_request_that_turns_predictable():
    sim = SpeedSimulation("dflash", lambda _: UNPREDICTABLE)
    sim.run(600)
    sim.workloads = dict.fromkeys(sim.workloads, EDIT)
    sim.run(150)
    assert sim.run(50) > 7 * expected_speed("dflash", UNPREDICTABLE, 1, 512, 0, 0)


def test_rows_go_to_the_requests_that_gain_from_them():
    sim = SpeedSimulation("suffix", lambda index: EDIT if index < 4 else UNPREDICTABLE, users=48)
    sim.run(100)
    shares = []
    for _ in range(9):
        sim.run(8)
        shares.append(sim.scheduler.budget.allocate_drafts(list(sim.scheduler.running), 1000))
    assert median(min(nodes[:4]) for nodes in shares) >= 15
    assert median(mean(nodes[4:]) for nodes in shares) < 3  # They fill the rest of a bucket.


def test_short_answers_of_both_kinds_each_get_their_own_depth():
    sim = SpeedSimulation("cpu", lambda index: EDIT if index % 2 else CHAT)
    sim.max_tokens = 256
    sim.run(300)
    sim.run(1000)
    chat, edit = (
        mean(d for kind, d in sim.depths if kind is workload) for workload in (CHAT, EDIT)
    )
    assert chat > 1.8 and edit < 1.6


@pytest.mark.parametrize("slowdown", [0.2, 5])
def test_the_setting_stays_good_after_a_change_in_the_machines_speed(slowdown):
    sim = SpeedSimulation("eagle", lambda _: CHAT)
    sim.run(200)
    sim.run(200)
    before, sim.slowdown, sim.noise = sim.expected_speed, slowdown, 0.2
    sim.run(400)
    sim.run(400)
    assert sim.expected_speed > 0.9 * before


@pytest.mark.parametrize(("rounds", "slowdown"), [(3, 0.01), (3, 8), (5, 8), (12, 200)])
@pytest.mark.parametrize("workload", [CHAT, UNPREDICTABLE])
def test_outliers_in_the_first_rounds_do_not_lower_the_later_speed(workload, rounds, slowdown):
    sim = SpeedSimulation("eagle", lambda _: workload)
    sim.slowdown = slowdown
    sim.run(rounds)
    sim.slowdown = 1
    sim.run(200)
    sim.run(300)
    assert sim.expected_speed >= 0.95 * best_speed("eagle", workload, 1, sim.mean_context)


def test_the_draft_model_is_used_again_after_many_requests_that_copied():
    sim = SpeedSimulation("dflash", lambda index: EDIT if index < 16 else CHAT, users=16)
    sim.run(200)
    sim.users = 1
    for request in list(sim.scheduler.running):
        sim.scheduler.end(request)
    sim.run(60)
    sim.run(200)
    assert sim.expected_speed >= 0.9 * best_speed("dflash", CHAT, 1, sim.mean_context)
