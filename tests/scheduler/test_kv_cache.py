"""What the scheduler does with pages under each kind of cache spec."""

import pytest

from longstride.config import Config
from tests.scheduler.simulated_device import (
    FULL,
    RECURRENT,
    Simulation,
    expected_output,
    random_tokens,
    sliding,
)

PLAIN = Config("model", speculation="off")


def run_to_end(sim, *args, **fields):
    request = sim.submit(*args, **fields)
    sim.drain()
    assert sim.output(request) == expected_output(request.job)
    return request


def admissions(sim):
    return [admission for plan in sim.plans for admission in plan.admissions]


def test_recurrent_state_without_snapshots_neither_publishes_nor_hits():
    sim = Simulation(caches=[RECURRENT, FULL])
    assert [run_to_end(sim, random_tokens(41)).num_cached_tokens for _ in range(2)] == [0, 0]
    assert sim.scheduler.pool.count_by_state()["cached"] == 0


def test_without_snapshots_no_request_waits_for_the_prefill_of_another():
    sim = Simulation(caches=[RECURRENT, FULL])
    sim.submit_call([random_tokens(101)], 3)
    sim.submit(random_tokens(101))
    assert [entry.chunk for entry in sim.plan().entries] == [101] * 4


@pytest.mark.parametrize(("caches", "hits"), [([FULL], True), ([RECURRENT, FULL], False)])
def test_without_snapshots_a_retracted_request_prefills_from_the_start(caches, hits):
    sim = Simulation(caches=caches, pages=24)
    sim.submit(random_tokens(8), 50)
    run_to_end(sim, random_tokens(8, seed=1), 50)
    resumed = admissions(sim)[2]
    assert resumed.output and bool(resumed.cached_pages) == hits


@pytest.mark.parametrize(
    ("caches", "num_released"),
    [
        ([], 0),
        ([sliding(8), FULL], 0),
        ([sliding(8)], 8),
        ([sliding(9)], 7),
        ([sliding(8), sliding(20)], 5),
        ([sliding(8), RECURRENT], 8),
    ],
)
def test_only_pages_wholly_behind_every_window_are_released(caches, num_released):
    sim = Simulation(caches=caches)
    sim.submit(random_tokens(40))
    sim.plan()
    assert sim.scheduler.pool.count_by_state()["used"] == 12
    sim.report()
    assert sim.scheduler.pool.count_by_state()["used"] == 12 - num_released


@pytest.mark.parametrize(("cache", "batch_size"), [(FULL, 1), (sliding(16), 6)])
def test_more_long_requests_fit_at_once_under_a_window(cache, batch_size):
    sim = Simulation(PLAIN, caches=[cache], pages=100)
    requests = [sim.submit(random_tokens(200, seed), 60) for seed in range(6)]
    sim.drain()
    assert max(len(plan.entries) for plan in sim.plans) == batch_size
    assert len(admissions(sim)) == 6
    assert all(sim.output(request) == expected_output(request.job) for request in requests)


def test_released_pages_serve_the_next_turn_and_a_fork():
    sim = Simulation(caches=[sliding(16)])
    turn = run_to_end(sim, random_tokens(100), 41)
    assert run_to_end(sim, [*turn.tokens, *random_tokens(9)]).num_cached_tokens == 140
    assert run_to_end(sim, [*random_tokens(40), *random_tokens(30, seed=1)]).num_cached_tokens == 40


def test_the_next_turn_hits_though_the_pages_behind_its_window_were_evicted():
    sim = Simulation(caches=[sliding(16)], pages=50)
    turn = run_to_end(sim, random_tokens(100), 41)
    run_to_end(sim, random_tokens(160, seed=1), 1)
    assert run_to_end(sim, [*turn.tokens, *random_tokens(9)]).num_cached_tokens == 140
    assert run_to_end(sim, random_tokens(41)).num_cached_tokens == 0


def test_choices_share_one_prefill_and_hold_only_its_window():
    sim = Simulation(PLAIN, caches=[sliding(16)], max_batch_tokens=64)
    choices = sim.submit_call([random_tokens(257)], 4)
    while not choices[-1].started:
        sim.plan()
        sim.report()
    # one window, and each choice's new pages
    assert sim.scheduler.pool.count_by_state()["used"] == 4 + 4 * 3
    assert [request.num_cached_tokens for request in choices] == [0, 256, 256, 256]
