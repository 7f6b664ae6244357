"""Which requests hit a snapshot, with speculation on and two rounds in flight, and which stay."""

import random

import pytest

from longstride.config import Config
from longstride.scheduler.snapshot_planner import QUESTION_TOKENS, ROLLING_TOKENS, TEMPLATE_TOKENS
from longstride.v1.job_pb2 import FINISH_ERROR
from tests.scheduler.simulated_device import (
    FULL,
    RECURRENT,
    Simulation,
    expected_output,
    random_tokens,
    sliding,
)

PAGE = 16
NEAR_END = TEMPLATE_TOKENS + 1 + PAGE  # the most tokens that follow a prompt's snapshot


def hybrid(snapshots=32, **fields):
    defaults = {"caches": [RECURRENT, FULL], "page_size": PAGE, "max_run": 8, "pages": 4096}
    config = Config("model", speculative_num_draft_tokens=8)
    return Simulation(config, random.Random(0), snapshots=snapshots, **defaults | fields)


def run(sim, *prompts, max_tokens=2, **fields):
    """Run the prompts at once, check their outputs, and return the requests."""
    requests = [sim.submit(prompt, max_tokens, **fields) for prompt in prompts]
    sim.drain()
    assert all(sim.output(request) == expected_output(request.job) for request in requests)
    return requests


def cached(sim, *prompts, **fields):
    return [request.num_cached_tokens for request in run(sim, *prompts, **fields)]


def chunks(sim):
    return [entry.chunk for plan in sim.plans for entry in plan.entries if entry.chunk > 1]


def flood(sim, count, seed=1000):
    """Run chats that share nothing and never come back, four at a time."""
    for first in range(seed, seed + count, 4):
        run(sim, *(random_tokens(120, first + i) for i in range(4)))


@pytest.mark.parametrize("token_shift", [0, 1])
@pytest.mark.parametrize("length", [30, 100, 255, 256, 257, 264, 265, 700])
def test_a_prompt_of_any_length_hits_near_its_end_when_repeated_extended_or_rewritten(
    length, token_shift
):
    prompt, more = random_tokens(length), random_tokens(40, seed=1)
    rewritten = prompt[:-TEMPLATE_TOKENS] + [7 - token for token in prompt[-TEMPLATE_TOKENS:]]
    for later in prompt, prompt + more, rewritten + more:
        sim = hybrid(token_shift=token_shift)
        run(sim, prompt, max_tokens=20)
        assert any(entry.max_drafts for plan in sim.plans for entry in plan.entries)
        assert len(chunks(sim)) == -(-length // 512), "a snapshot cost a round"
        assert cached(sim, later)[0] > length - NEAR_END


@pytest.mark.parametrize("paged", [FULL, sliding(40)])
def test_each_turn_hits_near_the_end_of_the_answer_before(paged):
    sim, history = hybrid(caches=[RECURRENT, paged], token_shift=1), []
    for turn in range(3):
        (request,) = run(sim, history + random_tokens(50, turn), max_tokens=300)
        assert request.num_cached_tokens > len(history) - ROLLING_TOKENS - PAGE
        history = [*request.tokens]
    assert len(chunks(sim)) == 3


def test_the_second_question_hits_most_of_a_document_and_the_third_all_of_it():
    sim, document = hybrid(), random_tokens(2400)
    hits = [cached(sim, document + random_tokens(200, seed))[0] for seed in (1, 2, 3)]
    assert hits == [0, (2600 - QUESTION_TOKENS) // PAGE * PAGE, 2400]


def test_a_system_prompt_hits_once_two_requests_have_shared_it():
    sim, system = hybrid(), random_tokens(160)
    assert [cached(sim, system + random_tokens(90, seed))[0] for seed in (1, 2, 3)] == [0, 0, 160]
    assert chunks(sim) == [250, 160, 90, 90]


def test_a_system_prompt_that_ends_soon_after_a_chunk_comes_to_hit_whole():
    sim, system = hybrid(), random_tokens(640)
    hits = [cached(sim, system + random_tokens(90, seed))[0] for seed in (1, 2, 3, 4)]
    assert hits == [0, 512, 512, 640]


@pytest.mark.parametrize("question", [90, 900], ids=["one chunk", "the first fills the round"])
def test_requests_that_arrive_together_prefill_their_system_prompt_once(question):
    sim, system = hybrid(), random_tokens(160)
    prompts = [system + random_tokens(question, seed) for seed in range(1, 6)]
    assert cached(sim, *prompts) == [0, 160, 160, 160, 160]


def test_choices_prefill_their_prompt_once():
    sim = hybrid()
    choices = sim.submit_call([random_tokens(1000)], 4)
    sim.drain()
    assert [request.num_cached_tokens for request in choices] == [0, 992, 992, 992]
    assert chunks(sim) == [512, 488, 8, 8, 8]


def test_a_request_does_not_wait_for_a_prefill_that_has_passed_their_common_prefix():
    sim, system = hybrid(), random_tokens(160)
    sim.submit(system + random_tokens(1500, seed=1))
    sim.plan()
    second = sim.submit(system + random_tokens(90, seed=2))
    sim.plan()
    assert second.started


def test_with_no_slot_free_nobody_waits():
    sim = hybrid(snapshots=1)
    sim.submit(random_tokens(1900, seed=1))  # It reserves the only slot.
    sim.plan()
    choices = sim.submit_call([random_tokens(80)], 3)
    sim.plan()
    assert all(request.started for request in choices)


@pytest.mark.parametrize("fails", [False, True], ids=["cancelled", "failed"])
def test_a_prefill_that_ends_early_publishes_nothing_and_frees_those_that_wait(fails):
    sim, prompt = hybrid(), random_tokens(300)
    first, second = sim.submit(prompt), sim.submit(prompt)
    sim.plan()
    assert not second.started
    if fails:
        sim.device.failure_rate = 1
    else:
        sim.scheduler.end(first)
    sim.report()
    assert [run.finish for run in sim.runs[first]] == [FINISH_ERROR] * fails
    assert sim.snapshots.count_by_state() == {"free": 32, "cached": 0, "reserved": 0}
    sim.device.failure_rate = 0
    sim.drain()
    assert second.num_cached_tokens == 0 and sim.output(second) == expected_output(second.job)


@pytest.mark.parametrize(("prompt", "rounds"), [(100, 80), (1900, 2)], ids=["decoding", "prefill"])
def test_a_stopped_request_resumes_from_its_latest_snapshot(prompt, rounds):
    sim = hybrid()
    request = sim.submit(random_tokens(prompt), 600)
    for _ in range(rounds):
        while sim.plan():
            pass
        sim.report()
    num_computed = request.num_computed_tokens
    sim.scheduler.running_set.retract()
    sim.drain()
    _, resumed = (admission for plan in sim.plans for admission in plan.admissions)
    assert len(resumed.cached_pages) * PAGE > num_computed - ROLLING_TOKENS - PAGE > 200
    assert sim.output(request) == expected_output(request.job)


def test_no_hit_crosses_a_scope_or_a_flush_or_skips_prompt_scores():
    sim, prompt = hybrid(), random_tokens(100)
    assert cached(sim, prompt, prompt_logprobs=0) == cached(sim, prompt, prompt_logprobs=0) == [0]
    assert (cached(sim, prompt), cached(sim, prompt, cache_salt=b"other")) == ([80], [0])
    sim.scheduler.pool.flush()
    assert sim.snapshots.count_by_state()["cached"] == 0
    assert cached(sim, prompt) == [0]


def test_a_flood_of_chats_spares_a_system_prompt_and_the_latest_turn_of_eight_agents():
    sim, system = hybrid(snapshots=24), random_tokens(64)
    for seed in 1, 2:
        run(sim, system + random_tokens(30, seed))
    histories = [random_tokens(100, 10 + agent) for agent in range(8)]
    run(sim, *histories)
    for turn in range(4):
        lengths = [len(history) for history in histories]
        histories = [history + random_tokens(40, turn) for history in histories]
        assert all(
            hit > n - NEAR_END for hit, n in zip(cached(sim, *histories), lengths, strict=True)
        )
        flood(sim, 48, seed=1000 * (turn + 1))
    assert cached(sim, system + random_tokens(30, 3)) == [64]


@pytest.mark.parametrize("running", [1, 8], ids=["one by one", "together"])
def test_one_call_whose_prompts_share_prefixes_spares_other_callers_conversations(running):
    sim, history = hybrid(snapshots=8, max_running_requests=running), random_tokens(200)
    run(sim, history[:100])
    run(sim, history)
    pairs = [random_tokens(80, 100 + i // 2) + random_tokens(100, 200 + i) for i in range(24)]
    sim.submit_call(pairs, 1, 2, cache_salt=b"other")
    sim.drain()
    assert cached(sim, history) == [192]


def test_a_long_first_turn_outlasts_short_chats_but_not_for_ever():
    for num_chats, hits in (40, True), (160, False):
        sim, prompt = hybrid(snapshots=8), random_tokens(1500)
        run(sim, prompt)
        flood(sim, num_chats)
        assert (cached(sim, prompt) == [1488]) == hits


def test_a_conversations_superseded_snapshots_go_before_an_older_and_shorter_chat():
    sim, chat, history = hybrid(snapshots=5), random_tokens(40, seed=100), []
    run(sim, chat)
    for turn in range(4):
        (request,) = run(sim, history + random_tokens(50, turn), max_tokens=280)
        history = [*request.tokens]
    assert cached(sim, chat) == [32]


def test_conversations_that_have_ended_leave_room_for_new_ones():
    sim = hybrid(snapshots=6)
    for seed in range(8):
        run(sim, random_tokens(400, seed))
        run(sim, random_tokens(450, seed))
    prompts = [random_tokens(100, seed) for seed in (20, 21)]
    run(sim, *prompts)
    assert cached(sim, *prompts) == [80, 80]
