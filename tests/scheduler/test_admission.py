"""Calls share future indices, pages and prefill, and a wide call costs no more than its prompts."""

import tracemalloc

import pytest

from longstride.config import Config
from longstride.rpc.metrics import REGISTRY
from longstride.scheduler import admission, kv_cache
from longstride.v1.scheduler_pb2 import Submissions
from tests.scheduler.harness import MANY_TOKENS, in_event_loop, scheduler_service, submission
from tests.scheduler.simulated_device import Simulation, expected_output, make_job, random_tokens

PLAIN = Config("model", speculation="off")


def step(sim, rounds=1):
    for _ in range(rounds):
        while sim.plan():
            pass
        sim.report()


def rounds_until(sim, condition):
    for rounds in range(1000):
        if condition():
            return rounds
        step(sim)
    pytest.fail("it never happened")


def drain_and_check(sim):
    sim.drain()
    for request in sim.runs:
        assert sim.output(request) == expected_output(request.job)


def test_a_short_request_takes_a_future_index_from_a_wide_call():
    sim = Simulation(PLAIN, max_running_requests=32)
    names = "longstride_preemptions_total", "longstride_retractions_total"
    preemptions, retractions = map(REGISTRY.get_sample_value, names)
    sim.submit_call([random_tokens(10)], 32, 100)
    step(sim, 5)
    short = sim.submit(random_tokens(10, seed=1))
    assert rounds_until(sim, lambda: short.output) <= 4
    assert list(map(REGISTRY.get_sample_value, names)) == [preemptions + 1, retractions]
    drain_and_check(sim)
    assert sum(len(plan.admissions) for plan in sim.plans) == 32 + 1 + 1  # One choice came back.


def test_wide_calls_end_up_with_equal_shares_and_keep_them():
    sim, calls = Simulation(PLAIN, max_running_requests=12), []
    for seed in range(3):
        calls.append(sim.submit_call([random_tokens(10, seed)], 20, 60)[0].share)
        step(sim, 6)
    assert [len(call.running) for call in calls] == [4, 4, 4]
    before = len(sim.plans)
    step(sim, 20)
    assert not any(plan.admissions for plan in sim.plans[before:])
    drain_and_check(sim)


def test_a_request_takes_pages_from_a_wide_call():
    sim = Simulation(PLAIN, pages=120, max_running_requests=32)
    sim.submit_call([random_tokens(40, seed) for seed in range(16)], 1, 40)
    step(sim, 3)
    other = sim.submit(random_tokens(150, seed=99))
    assert rounds_until(sim, lambda: other.output) <= 4
    drain_and_check(sim)


def test_samples_of_many_prompts_run_together_and_prefill_each_prompt_once():
    sim = Simulation(PLAIN, pages=300, max_running_requests=32, max_batch_tokens=128)
    for seed in range(12):
        sim.submit_call([random_tokens(301, seed)], 4, 10)
    drain_and_check(sim)
    admissions = [each for plan in sim.plans for each in plan.admissions]
    assert len(admissions) == 48 and sum(not each.cached_pages for each in admissions) == 12
    assert len(sim.plans) < 80


def test_a_single_request_overtakes_groups_that_wait_for_groups():
    sim = Simulation(PLAIN, max_running_requests=32)
    for seed in range(12):
        sim.submit_call([random_tokens(10, seed)], 4, 60)
    step(sim, 5)
    short = sim.submit(random_tokens(10, seed=99))
    assert rounds_until(sim, lambda: short.output) <= 4
    drain_and_check(sim)
    assert sum(len(plan.admissions) for plan in sim.plans) == 48 + 1 + 1


def test_a_group_is_admitted_in_a_flood_of_single_requests():
    sim = Simulation(PLAIN, max_running_requests=32)
    for seed in range(40):
        sim.submit(random_tokens(4, seed), 10)
    group = sim.submit_call([random_tokens(10)], 4, 10)
    for seed in range(100):
        sim.submit_call([random_tokens(4, seed)], 1, 10)
        for _ in range(3):
            sim.submit(random_tokens(4, seed), 10)
        step(sim)
    assert all(request.ended for request in group)


def test_choices_preempt_nobody_while_they_wait_for_their_prompt():
    sim = Simulation(PLAIN, max_running_requests=16, max_batch_tokens=64)
    sim.submit_call([random_tokens(4)], 16, 100)
    step(sim, 3)
    sim.submit_call([random_tokens(400, seed=1)], 8, 100)
    drain_and_check(sim)
    assert sum(len(plan.admissions) for plan in sim.plans) == 16 + 8 + 8


def test_a_short_prompt_overtakes_groups_that_wait_for_one_prefill():
    sim = Simulation(PLAIN, pages=4096, max_running_requests=32, max_batch_tokens=32)
    for _ in range(20):
        sim.submit_call([random_tokens(1000)], 4)
    step(sim)
    short = sim.submit(random_tokens(10, seed=1))
    assert rounds_until(sim, lambda: short.output) <= 2


def test_nobody_is_preempted_for_a_prompt_that_still_would_not_fit():
    sim = Simulation(PLAIN, pages=400, max_running_requests=32)
    sim.submit(random_tokens(800), 100)
    wide = sim.submit_call([random_tokens(8, seed=1)], 8, 40)[0].share
    step(sim, 5)
    large = sim.submit(random_tokens(1200, seed=2))
    step(sim, 10)
    assert len(wide.running) == 8 and not large.started


@pytest.mark.parametrize(("length", "splits"), [(60, True), (200, False)])
def test_a_group_gives_pages_only_to_a_much_smaller_request(length, splits):
    sim = Simulation(PLAIN, pages=140, max_running_requests=32)
    group = sim.submit_call([random_tokens(8)], 4, 130)
    step(sim, 110)
    other = sim.submit(random_tokens(length, seed=1), 2)
    step(sim, 5)
    assert other.ended == group[0].share.group_was_split == splits
    drain_and_check(sim)


def test_single_requests_never_preempt_each_other():
    sim = Simulation(PLAIN, max_running_requests=2)
    for seed in range(5):
        sim.submit(random_tokens(10, seed), 20, seed=seed)
    drain_and_check(sim)
    assert [each.job.seed for plan in sim.plans for each in plan.admissions] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("long_prompts", [1, 4])
def test_a_short_prompt_overtakes_long_ones(long_prompts):
    sim = Simulation(PLAIN, max_batch_tokens=64, pages=4096)
    first, *_ = (sim.submit(random_tokens(1500, seed), 1) for seed in range(long_prompts))
    step(sim)
    short = sim.submit(random_tokens(20, seed=9))
    assert rounds_until(sim, lambda: short.output) <= 2
    assert rounds_until(sim, lambda: first.output) <= 1500 / 64


def test_a_question_about_a_cached_document_counts_as_short():
    sim = Simulation(PLAIN, max_batch_tokens=64, pages=4096)
    sim.submit(random_tokens(1000), 1)
    sim.drain()
    sim.submit(random_tokens(1500, seed=1), 1)
    step(sim)
    question = sim.submit([*random_tokens(1000), *random_tokens(10, seed=2)])
    assert rounds_until(sim, lambda: question.output) <= 2


def test_short_prompts_leave_a_long_one_half_of_the_rows():
    sim = Simulation(PLAIN, max_batch_tokens=64)
    long = sim.submit(random_tokens(640), 1)
    step(sim)
    sim.submit_call([random_tokens(30, seed) for seed in range(1, 100)], 1, 1)
    assert rounds_until(sim, lambda: long.output) <= 640 / 32


def test_prompts_of_similar_length_are_prefilled_in_order():
    sim = Simulation(PLAIN, max_batch_tokens=64)
    for seed, length in enumerate([128, 120, 110]):
        sim.submit(random_tokens(length, seed), 1)
    sim.drain()
    chunks = [[entry.chunk for entry in plan.entries] for plan in sim.plans]
    assert chunks == [[64], [64], [64], [56, 8], [64], [38]]


def test_a_short_request_overtakes_one_that_waits_for_pages_without_starving_it():
    sim = Simulation(PLAIN, pages=200, max_running_requests=32)
    sim.submit(random_tokens(400), 40)
    step(sim)
    large, short = sim.submit(random_tokens(600, seed=1)), sim.submit(random_tokens(8, seed=2))
    assert rounds_until(sim, lambda: short.output) <= 3 and not large.started
    for seed in range(80):
        sim.submit(random_tokens(8, seed), 30)
        step(sim)
    assert large.output
    drain_and_check(sim)


def test_a_prompt_is_held_and_hashed_once_for_all_its_choices(monkeypatch):
    hashed, sha256 = [], kv_cache.sha256
    monkeypatch.setattr(kv_cache, "sha256", lambda data: hashed.append(0) or sha256(data))
    sim = Simulation(PLAIN, max_model_len=41_000, page_size=16, pages=4096)
    prompts = [random_tokens(40_000)] * 8
    tracemalloc.start()
    requests = sim.submit_call(prompts, 128)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(requests) == 1024 and held < 3 * 8 * 40_000 * 4 and not hashed

    sim = Simulation(PLAIN)
    sim.submit_call([random_tokens(400)], 20, 1)
    drain_and_check(sim)
    assert len(hashed) == 400 // 4


def test_a_round_admits_a_bounded_amount_of_prompts(monkeypatch):
    monkeypatch.setattr(admission, "MAX_ADMISSION_BYTES", 4 * 400 * 3)
    sim = Simulation(PLAIN, max_running_requests=32)
    sim.submit_call([random_tokens(400)], 32, 20)
    drain_and_check(sim)
    assert max(len(plan.admissions) for plan in sim.plans) == 3


def test_prompts_that_cannot_overtake_a_long_one_do_not_shut_it_out(monkeypatch):
    monkeypatch.setattr(admission, "MAX_ADMISSION_BYTES", 4 * 200 * 3)
    sim = Simulation(PLAIN, pages=150)
    for seed, length in enumerate([500] + [200] * 4):
        sim.submit(random_tokens(length, seed))
    drain_and_check(sim)


@in_event_loop
async def test_wide_calls_cannot_fill_the_queue_for_narrow_ones():
    async with scheduler_service(max_queued_requests=16) as harness:
        router, job = await harness.router(), make_job([1], MANY_TOKENS, speculation=False)
        wide = [submission(job, range(first, first + 40)) for first in (100, 200)]
        await router.call.write(Submissions(submissions=wide))
        await router.send({1: make_job([2])})
        assert (await router.last(239)).busy
        assert await router.output(1) == expected_output(make_job([2]))
        assert not any(update.busy for id in range(100, 140) for update in router.updates[id])
