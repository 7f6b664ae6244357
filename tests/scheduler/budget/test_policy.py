"""The budget's rules, and its choices on simulated machines."""

import itertools
from statistics import mean, median

import pytest

from longstride.config import Config
from longstride.scheduler.budget.policy import Budget
from longstride.scheduler.request import Request
from longstride.v1.worker_pb2 import Plan
from tests.scheduler.simulated_device import make_job, make_replica
from tests.scheduler.simulated_economy import CHAT, EDIT, HOPELESS, MACHINES, Economy, tree


def drafts(jobs, room=1000, max_nodes=64, max_trees=128, **options):
    replica = make_replica(max_nodes=max_nodes, max_trees=max_trees, draft_depths=[0, 15])
    requests = [Request.alone(make_job([1], **fields), replica) for fields in jobs]
    return Budget(Config("model", **options), replica).drafts(requests, room)


def test_trees_stay_within_the_replica_and_the_round():
    assert drafts([{}], max_nodes=16) == [15]
    assert sum(drafts([{}] * 2, room=9)) == 9
    assert drafts([{}] * 2, room=9, speculative_num_draft_tokens=64) == [4, 4]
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
    ("device", "fixed", "least", "most"),
    [("cuda", None, 0.001, 0.003), ("cpu", None, 0.05, 0.5), ("cpu", 4, 0, 0)],
)
def test_only_a_cpu_leaves_out_unlikely_nodes(device, fixed, least, most):
    replica, plan = make_replica(device_type=device), Plan()
    budget = Budget(Config("model", speculative_num_draft_tokens=fixed), replica)
    budget.drafts([Request.alone(make_job([1]), replica)], 100)
    budget.launch(plan, [])
    assert least <= plan.min_probability <= most


def expected_speed(machine, text, users, context, depth, nodes):
    """Tokens a second with `nodes` drafts in every tree."""
    trees = min(users, 128) * (nodes > 0)
    gain = -sum(tree(text, depth)[1][1 : nodes + 1]) * text.honest
    nodes *= trees
    time = MACHINES[machine].time(users + nodes, users * context, nodes * context, depth, trees)
    return 1000 * (users + trees * gain) / time


def best_speed(machine, text, users, context):
    """Over fixed depths and sizes, plain decoding among them."""
    settings = itertools.product((0, *MACHINES[machine].depths), (0, 1, 3, 7, 15, 31, 63))
    return max(expected_speed(machine, text, users, context, *setting) for setting in settings)


@pytest.mark.parametrize(
    ("machine", "text", "users", "context"),
    [
        *(("dflash", text, 1, 512) for text in (CHAT, EDIT, HOPELESS)),
        *(("eagle", CHAT, users, 512) for users in (1, 8, 32, 256)),
        *(("eagle", text, 8, 16384) for text in (CHAT, HOPELESS)),
        *(("experts", CHAT, users, 512) for users in (1, 4, 32)),
        *(("cpu", text, users, 512) for text in (CHAT, EDIT, HOPELESS) for users in (1, 8)),
    ],
)
def test_simulated_speed_is_near_the_best_fixed_setting_and_plain(machine, text, users, context):
    economy, rounds = Economy(machine, lambda _: text, users, context), max(800 // users, 80)
    economy.run(150 if users < 256 else 40)
    economy.run(rounds)
    assert economy.expected_speed >= 0.95 * best_speed(machine, text, users, economy.length_seen)


@pytest.mark.parametrize(("users", "depth"), [(1, 15), (64, 4)])
def test_only_a_crowd_gets_the_shallow_depth_of_one_pass(users, depth):
    economy = Economy("block", lambda _: CHAT, users)
    economy.run(100)
    economy.run(100)
    assert mean(chosen == depth for chosen, _ in economy.choices) > 0.9


def test_a_settled_choice_is_seldom_left():
    for text in CHAT, HOPELESS:
        economy = Economy("eagle", lambda _, text=text: text)
        economy.run(200)
        economy.run(1000)
        switches = sum(a != b for a, b in itertools.pairwise(economy.choices))
        drafting = sum(nodes > 0 for _, nodes in economy.choices)
        if text.honest:
            assert switches < 40 and drafting > 980
        else:  # Each trial of drafts is two switches.
            assert switches < 70 and drafting < 100


def test_drafting_resumes_soon_for_a_request_that_turns_predictable():
    economy = Economy("dflash", lambda _: HOPELESS)
    economy.run(600)
    economy.kinds = dict.fromkeys(economy.kinds, EDIT)
    economy.run(150)
    assert economy.run(50) > 7 * expected_speed("dflash", HOPELESS, 1, 512, 0, 0)


def test_rows_go_to_the_requests_that_gain_from_them():
    economy = Economy("suffix", lambda index: EDIT if index < 4 else HOPELESS, users=48)
    economy.run(100)
    shares = []
    for _ in range(9):
        economy.run(8)
        shares.append(economy.core.budget.drafts(list(economy.core.running), 1000))
    assert median(min(nodes[:4]) for nodes in shares) >= 15
    assert median(mean(nodes[4:]) for nodes in shares) < 3  # They fill the rest of a bucket.


def test_short_answers_of_both_kinds_each_get_their_own_depth():
    economy = Economy("cpu", lambda index: EDIT if index % 2 else CHAT)
    economy.length = 256
    economy.run(300)
    economy.run(1000)
    chat, edit = (mean(d for kind, d in economy.depths if kind is text) for text in (CHAT, EDIT))
    assert chat > 1.8 and edit < 1.6


@pytest.mark.parametrize("slowdown", [0.2, 5])
def test_the_choice_outlasts_a_change_in_the_machines_speed(slowdown):
    economy = Economy("eagle", lambda _: CHAT)
    economy.run(200)
    economy.run(200)
    before, economy.slowdown, economy.noise = economy.expected_speed, slowdown, 0.2
    economy.run(400)
    economy.run(400)
    assert economy.expected_speed > 0.9 * before


@pytest.mark.parametrize(("rounds", "slowdown"), [(3, 0.01), (3, 8), (5, 8), (12, 200)])
@pytest.mark.parametrize("text", [CHAT, HOPELESS])
def test_odd_first_rounds_leave_no_mark(text, rounds, slowdown):
    economy = Economy("eagle", lambda _: text)
    economy.slowdown = slowdown
    economy.run(rounds)
    economy.slowdown = 1
    economy.run(200)
    economy.run(300)
    assert economy.expected_speed >= 0.95 * best_speed("eagle", text, 1, economy.length_seen)


def test_a_crowd_that_copies_does_not_condemn_the_draft_model():
    economy = Economy("dflash", lambda index: EDIT if index < 16 else CHAT, users=16)
    economy.run(200)
    economy.users = 1
    for request in list(economy.core.running):
        economy.core.end(request)
    economy.run(60)
    economy.run(200)
    assert economy.expected_speed >= 0.9 * best_speed("dflash", CHAT, 1, economy.length_seen)
