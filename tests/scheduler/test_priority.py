"""Priority orders one tenant's waiting requests, and changes nothing for other tenants."""

import random

import pytest

from longstride.config import Config
from longstride.scheduler import priority
from tests.scheduler.simulated_device import Simulation, random_tokens


def admission_order(sim, requests):
    """Run everything, and return the name of each request as it is first admitted."""
    names = {request.job.request_id for request in requests}
    sim.drain()
    admitted = [admission.job.request_id for plan in sim.plans for admission in plan.admissions]
    return " ".join(name for name in admitted if name in names)


def submit(sim, calls, choices=1):
    """Submit calls by name: the tenant's letter, a label, a colon and the priority."""
    requests = []
    for call in calls.split():
        name, value = call.split(":")
        fields = {"request_id": name, "tenant": name[0].encode(), "priority": int(value)}
        requests += sim.submit_call([[1]], choices, 2, **fields)
    return requests


def test_lower_values_go_first_in_their_tenants_own_places():
    sim = Simulation(max_running_requests=1)
    requests = submit(sim, "a1:0 b1:9 a2:0 a3:5 b2:7 a4:-2147483648 a5:0 c1:-9")
    assert admission_order(sim, requests) == "a4 b2 a1 a2 b1 a5 a3 c1"


def test_an_urgent_wide_call_uses_only_the_places_that_its_tenant_has():
    sim = Simulation(max_running_requests=1)
    requests = submit(sim, "a1:0 a2:0") + submit(sim, "b:0", 4) + submit(sim, "a3:-1", 4)
    assert admission_order(sim, requests) == "a3 a3 b a3 b a3 b a1 b a2"


def test_a_cancelled_request_does_not_leave_its_place_to_its_tenant():
    sim = Simulation(max_running_requests=1)
    placeholder, *requests = submit(sim, "a1:0 b1:0 a2:-1")
    assert next(sim.scheduler.queue.in_fair_order(0, bool)).request is requests[1]
    sim.scheduler.end(placeholder)
    assert admission_order(sim, requests) == "b1 a2"


def test_an_urgent_request_preempts_nobody():
    sim = Simulation(max_running_requests=2)
    running = submit(sim, "a1:9 b1:9")
    sim.plan()
    assert admission_order(sim, running + submit(sim, "a2:-9")) == "a1 b1 a2"


def run_random_calls(seed, use_priorities):
    """Return the tenant of every entry of every round. The requests are all of one size."""
    rng, values = random.Random(seed), random.Random(-seed)
    sim = Simulation(
        Config("model", speculation="off"),
        max_running_requests=rng.choice([1, 3, 16]),
        pages=rng.choice([8, 24, 256]),
    )
    tenants, rounds = {}, []
    for _ in range(150):
        if rng.random() < 0.3:
            sim.submit_call(
                [random_tokens(3)] * rng.choice([1, 1, 4]),  # too short for the prefix cache
                rng.choice([1, 1, 2, 5]),
                14,
                cache_salt=rng.randbytes(8),
                speculation=False,
                tenant=rng.choice([b"a", b"a", b"b", b"c"]),
                priority=values.randint(-2, 2) * use_priorities,
            )
        if plan := sim.plan():
            tenants |= {each.future_index: each.job.tenant for each in plan.admissions}
            rounds.append([tenants[entry.future_index] for entry in plan.entries])
        elif sim.device.pending:
            sim.report()
    return rounds, [each.job.cache_salt for plan in sim.plans for each in plan.admissions]


@pytest.mark.parametrize("seed", range(1, 25))
def test_every_round_serves_the_same_tenants_as_without_priorities(seed):
    rounds, admitted = run_random_calls(seed, use_priorities=True)
    plain_rounds, plainly_admitted = run_random_calls(seed, use_priorities=False)
    assert rounds == plain_rounds
    assert admitted != plainly_admitted


@pytest.mark.parametrize("seed", range(10))
def test_no_request_starts_while_a_more_urgent_one_of_its_tenant_waits(seed):
    rng = random.Random(seed)
    sim = Simulation(max_running_requests=rng.choice([1, 3, 16]))
    for _ in range(200):
        if rng.random() < 0.4:
            fields = {"tenant": rng.choice([b"a", b"b"]), "priority": rng.randint(-3, 3)}
            sim.submit_call([[1]], rng.choice([1, 1, 3]), rng.randint(1, 30), **fields)
        if rng.random() < 0.1 and sim.scheduler.queue:
            sim.scheduler.end(rng.choice(list(sim.scheduler.queue)))
        fresh = [request for request in sim.scheduler.queue if not request.started]
        if not sim.plan() and sim.device.pending:
            sim.report()
        for started in (request.call for request in fresh if request.started):
            waiting = (request.call for request in fresh if not request.started)
            assert all(
                c.priority >= started.priority for c in waiting if c.tenant == started.tenant
            )
    sim.drain()


def test_a_long_queue_trades_only_the_places_at_its_front(monkeypatch):
    sim, trades, trade = Simulation(max_running_requests=8), [], priority._trade_places
    monkeypatch.setattr(priority, "_trade_places", lambda *pair: trades.append(trade(*pair)))
    requests = [sim.submit([1], priority=-index) for index in range(10_000)]
    sim.plan()
    assert list(sim.scheduler.running) == requests[:-9:-1]
    assert len(trades) <= 2 * 8
