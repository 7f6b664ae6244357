"""Calls share seats, pages and prefill, and a wide call costs no more than its prompts."""

import tracemalloc

import pytest

from longstride.config import Config
from longstride.rpc.metrics import REGISTRY
from longstride.scheduler import admission as seating
from longstride.scheduler import kv_cache
from longstride.v1.scheduler_pb2 import Submissions
from tests.scheduler.harness import ENDLESS, in_event_loop, replica, submission
from tests.scheduler.simulated_device import Rig, expected_output, make_job, text

PLAIN = Config("model", speculation="off")


def step(rig, rounds=1):
    for _ in range(rounds):
        while rig.plan():
            pass
        rig.report()


def rounds_until(rig, condition):
    for rounds in range(1000):
        if condition():
            return rounds
        step(rig)
    pytest.fail("it never happened")


def finish(rig):
    rig.drain()
    for request in rig.runs:
        assert rig.output(request) == expected_output(request.job)


def test_a_short_request_takes_a_seat_from_a_wide_call():
    rig = Rig(PLAIN, max_running_requests=32)
    names = "longstride_preemptions_total", "longstride_retractions_total"
    preemptions, retractions = map(REGISTRY.get_sample_value, names)
    rig.submit_call([text(10)], 32, 100)
    step(rig, 5)
    short = rig.submit(text(10, seed=1))
    assert rounds_until(rig, lambda: short.output) <= 4
    assert list(map(REGISTRY.get_sample_value, names)) == [preemptions + 1, retractions]
    finish(rig)
    assert sum(len(plan.admissions) for plan in rig.plans) == 32 + 1 + 1  # One choice came back.


def test_wide_calls_end_up_with_equal_shares_and_keep_them():
    rig, calls = Rig(PLAIN, max_running_requests=12), []
    for seed in range(3):
        calls.append(rig.submit_call([text(10, seed)], 20, 60)[0].call)
        step(rig, 6)
    assert [len(call.running) for call in calls] == [4, 4, 4]
    before = len(rig.plans)
    step(rig, 20)
    assert not any(plan.admissions for plan in rig.plans[before:])
    finish(rig)


def test_a_request_takes_pages_from_a_wide_call():
    rig = Rig(PLAIN, pages=120, max_running_requests=32)
    rig.submit_call([text(40, seed) for seed in range(16)], 1, 40)
    step(rig, 3)
    other = rig.submit(text(150, seed=99))
    assert rounds_until(rig, lambda: other.output) <= 4
    finish(rig)


def test_samples_of_many_prompts_run_together_and_prefill_each_prompt_once():
    rig = Rig(PLAIN, pages=300, max_running_requests=32, max_batch_tokens=128)
    for seed in range(12):
        rig.submit_call([text(301, seed)], 4, 10)
    finish(rig)
    admissions = [each for plan in rig.plans for each in plan.admissions]
    assert len(admissions) == 48 and sum(not each.cached_pages for each in admissions) == 12
    assert len(rig.plans) < 80


def test_a_single_request_passes_groups_that_wait_for_groups():
    rig = Rig(PLAIN, max_running_requests=32)
    for seed in range(12):
        rig.submit_call([text(10, seed)], 4, 60)
    step(rig, 5)
    short = rig.submit(text(10, seed=99))
    assert rounds_until(rig, lambda: short.output) <= 4
    finish(rig)
    assert sum(len(plan.admissions) for plan in rig.plans) == 48 + 1 + 1


def test_a_group_gets_its_turn_in_a_flood_of_single_requests():
    rig = Rig(PLAIN, max_running_requests=32)
    for seed in range(40):
        rig.submit(text(4, seed), 10)
    group = rig.submit_call([text(10)], 4, 10)
    for seed in range(100):
        rig.submit_call([text(4, seed)], 1, 10)
        for _ in range(3):
            rig.submit(text(4, seed), 10)
        step(rig)
    assert all(request.ended for request in group)


def test_choices_preempt_nobody_while_they_wait_for_their_prompt():
    rig = Rig(PLAIN, max_running_requests=16, max_batch_tokens=64)
    rig.submit_call([text(4)], 16, 100)
    step(rig, 3)
    rig.submit_call([text(400, seed=1)], 8, 100)
    finish(rig)
    assert sum(len(plan.admissions) for plan in rig.plans) == 16 + 8 + 8


def test_a_short_prompt_passes_groups_that_wait_for_one_prefill():
    rig = Rig(PLAIN, pages=4096, max_running_requests=32, max_batch_tokens=32)
    for _ in range(20):
        rig.submit_call([text(1000)], 4)
    step(rig)
    short = rig.submit(text(10, seed=1))
    assert rounds_until(rig, lambda: short.output) <= 2


def test_nobody_is_preempted_for_a_prompt_that_still_would_not_fit():
    rig = Rig(PLAIN, pages=400, max_running_requests=32)
    rig.submit(text(800), 100)
    wide = rig.submit_call([text(8, seed=1)], 8, 40)[0].call
    step(rig, 5)
    large = rig.submit(text(1200, seed=2))
    step(rig, 10)
    assert len(wide.running) == 8 and not large.started


@pytest.mark.parametrize(("length", "splits"), [(60, True), (200, False)])
def test_a_group_gives_pages_only_to_a_much_smaller_request(length, splits):
    rig = Rig(PLAIN, pages=140, max_running_requests=32)
    group = rig.submit_call([text(8)], 4, 130)
    step(rig, 110)
    other = rig.submit(text(length, seed=1), 2)
    step(rig, 5)
    assert other.ended == group[0].call.split == splits
    finish(rig)


def test_single_requests_never_displace_each_other():
    rig = Rig(PLAIN, max_running_requests=2)
    for seed in range(5):
        rig.submit(text(10, seed), 20, seed=seed)
    finish(rig)
    assert [each.job.seed for plan in rig.plans for each in plan.admissions] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("long_prompts", [1, 4])
def test_a_short_prompt_passes_long_ones(long_prompts):
    rig = Rig(PLAIN, max_batch_tokens=64, pages=4096)
    first, *_ = (rig.submit(text(1500, seed), 1) for seed in range(long_prompts))
    step(rig)
    short = rig.submit(text(20, seed=9))
    assert rounds_until(rig, lambda: short.output) <= 2
    assert rounds_until(rig, lambda: first.output) <= 1500 / 64


def test_a_question_about_a_cached_document_counts_as_short():
    rig = Rig(PLAIN, max_batch_tokens=64, pages=4096)
    rig.submit(text(1000), 1)
    rig.drain()
    rig.submit(text(1500, seed=1), 1)
    step(rig)
    question = rig.submit([*text(1000), *text(10, seed=2)])
    assert rounds_until(rig, lambda: question.output) <= 2


def test_short_prompts_leave_a_long_one_half_of_the_rows():
    rig = Rig(PLAIN, max_batch_tokens=64)
    long = rig.submit(text(640), 1)
    step(rig)
    rig.submit_call([text(30, seed) for seed in range(1, 100)], 1, 1)
    assert rounds_until(rig, lambda: long.output) <= 640 / 32


def test_prompts_of_similar_length_are_prefilled_in_turn():
    rig = Rig(PLAIN, max_batch_tokens=64)
    for seed, length in enumerate([128, 120, 110]):
        rig.submit(text(length, seed), 1)
    rig.drain()
    chunks = [[entry.chunk for entry in plan.entries] for plan in rig.plans]
    assert chunks == [[64], [64], [64], [56, 8], [64], [38]]


def test_a_short_request_passes_one_that_waits_for_pages_without_starving_it():
    rig = Rig(PLAIN, pages=200, max_running_requests=32)
    rig.submit(text(400), 40)
    step(rig)
    large, short = rig.submit(text(600, seed=1)), rig.submit(text(8, seed=2))
    assert rounds_until(rig, lambda: short.output) <= 3 and not large.started
    for seed in range(80):
        rig.submit(text(8, seed), 30)
        step(rig)
    assert large.output
    finish(rig)


def test_a_prompt_is_held_and_hashed_once_for_all_its_choices(monkeypatch):
    hashed, sha256 = [], kv_cache.sha256
    monkeypatch.setattr(kv_cache, "sha256", lambda data: hashed.append(0) or sha256(data))
    rig = Rig(PLAIN, max_model_len=41_000, page_size=16, pages=4096)
    prompts = [text(40_000)] * 8
    tracemalloc.start()
    requests = rig.submit_call(prompts, 128)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(requests) == 1024 and held < 3 * 8 * 40_000 * 4 and not hashed

    rig = Rig(PLAIN)
    rig.submit_call([text(400)], 20, 1)
    finish(rig)
    assert len(hashed) == 400 // 4


def test_a_round_admits_a_bounded_amount_of_prompts(monkeypatch):
    monkeypatch.setattr(seating, "ADMISSION_BYTES", 4 * 400 * 3)
    rig = Rig(PLAIN, max_running_requests=32)
    rig.submit_call([text(400)], 32, 20)
    finish(rig)
    assert max(len(plan.admissions) for plan in rig.plans) == 3


def test_prompts_that_cannot_pass_a_long_one_leave_it_its_turn(monkeypatch):
    monkeypatch.setattr(seating, "ADMISSION_BYTES", 4 * 200 * 3)
    rig = Rig(PLAIN, pages=150)
    for seed, length in enumerate([500] + [200] * 4):
        rig.submit(text(length, seed))
    finish(rig)


@in_event_loop
async def test_wide_calls_cannot_fill_the_queue_for_narrow_ones():
    async with replica(max_queued_requests=16) as bench:
        router, job = await bench.router(), make_job([1], ENDLESS, speculation=False)
        wide = [submission(job, range(first, first + 40)) for first in (100, 200)]
        await router.call.write(Submissions(submissions=wide))
        await router.send({1: make_job([2])})
        assert (await router.last(239)).busy
        assert await router.output(1) == expected_output(make_job([2]))
        assert not any(update.busy for id in range(100, 140) for update in router.updates[id])
