"""What `plan` and `apply` do with single requests, against the simulated device."""

import pytest

from longstride.config import Config
from longstride.rpc.metrics import REGISTRY
from longstride.scheduler.scheduler import InvalidJob
from longstride.v1.job_pb2 import FINISH_ERROR, FINISH_LENGTH, Run
from longstride.v1.worker_pb2 import Result
from tests.scheduler.simulated_device import Simulation, expected_output, random_tokens


def chunks_and_drafts(plan):
    return [(entry.chunk, entry.max_drafts) for entry in plan.entries]


def counter(name):
    return REGISTRY.get_sample_value(f"longstride_{name}_total")


def cached_tokens(sim, prompt, **fields):
    """Run a request to its end, check its output, and return the length of its cache hit."""
    request = sim.submit(prompt, **fields)
    sim.drain()
    assert sim.output(request) == expected_output(request.job)
    return request.num_cached_tokens


def test_decoding_is_planned_before_the_prefill_reports():
    sim = Simulation()
    sim.submit(random_tokens(10), 50)
    first, second = sim.plan(), sim.plan()
    assert (chunks_and_drafts(first), chunks_and_drafts(second)) == ([(10, 0)], [(1, 127)])
    assert len(first.entries[0].new_pages) == 5  # 10 tokens and two runs of 4
    assert sim.plan() is None


def test_overlap_can_be_disabled():
    sim = Simulation(Config("model", disable_overlap_schedule=True))
    sim.submit(random_tokens(10))
    assert sim.plan() and not sim.plan()


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_no_round_or_draft_is_spent_on_a_request_that_is_certain_to_finish(max_tokens):
    sim = Simulation()
    sim.submit(random_tokens(10), max_tokens)
    sim.drain()
    assert [chunks_and_drafts(plan) for plan in sim.plans] == [[(10, 0)], [(1, 0)]][:max_tokens]


def test_a_long_prompt_is_chunked_beside_decoding():
    sim = Simulation(Config("model", speculative_num_draft_tokens=4), max_batch_tokens=16)
    sim.submit(random_tokens(4), 100)
    sim.plan()
    sim.submit(random_tokens(30, seed=1), 1)
    sim.drain()
    assert [chunks_and_drafts(plan) for plan in sim.plans[1:4]] == [
        [(1, 3), (n, 0)] for n in (12, 12, 6)
    ]


def test_drafts_that_could_fill_the_round_leave_rows_for_a_prompt():
    sim = Simulation(max_batch_tokens=17)
    sim.submit(random_tokens(4), 100)
    sim.plan()
    sim.submit(random_tokens(30, seed=1))
    assert chunks_and_drafts(sim.plan()) == [(1, 8), (8, 0)]


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "cause"),
    [
        ([], 1, "at least one prompt token"),
        ([1], 0, "max_tokens of at least 1"),
        ([1] * 10, 7, "exceed the 16 tokens"),
        ([8], 1, "from 0 to 7"),
        ([-1], 1, "from 0 to 7"),
    ],
)
def test_an_impossible_job_is_refused_and_the_next_is_served(prompt, max_tokens, cause):
    sim = Simulation(pages=4)
    with pytest.raises(InvalidJob, match=cause):
        sim.submit(prompt, max_tokens)
    assert cached_tokens(sim, random_tokens(10), max_tokens=6) == 0


@pytest.mark.parametrize("page_size", [1, 16])
def test_generation_reaches_the_context_limit_in_a_pool_of_that_size(page_size):
    sim = Simulation(max_model_len=48, pages=48 // page_size, page_size=page_size, max_run=16)
    request = sim.submit(random_tokens(5), 43)
    sim.drain()
    assert sim.output(request) == expected_output(request.job)
    assert sim.runs[request][-1].finish == FINISH_LENGTH


@pytest.mark.parametrize("reported", [0, 1, 2, 3])
def test_a_cancelled_request_holds_its_pages_until_its_last_round_reports(reported):
    sim = Simulation(max_batch_tokens=8, max_running_requests=1)
    request, queued, successor = sim.submit(random_tokens(20), 50), sim.submit([1]), sim.submit([2])
    sim.plan()
    for _ in range(reported):
        sim.plan()
        sim.report()
    sim.plan()
    delivered = len(sim.runs[request])
    sim.scheduler.end(request)
    sim.scheduler.end(queued)
    sim.report()
    assert sim.scheduler.pool.count_by_state()["used"] and sim.plan() is None
    sim.report()
    assert sim.scheduler.pool.count_by_state()["used"] == 0
    sim.drain()
    assert (len(sim.runs[request]), sim.runs[queued]) == (delivered, [])
    assert sim.output(successor) == expected_output(successor.job)


def test_the_newest_request_is_retracted_and_resumes():
    sim = Simulation(pages=16)
    requests = [
        sim.submit(random_tokens(8, seed), 50, seed=seed, prompt_logprobs=0) for seed in (1, 2)
    ]
    retractions = counter("retractions")
    sim.drain()
    *_, resumed = admissions = [a for plan in sim.plans for a in plan.admissions]
    assert [a.job.seed for a in admissions] == [1, 2, 2]
    assert resumed.output and not resumed.job.HasField("prompt_logprobs")
    assert counter("retractions") == retractions + 1
    for request in requests:
        assert sim.output(request) == expected_output(request.job)
        assert sim.scored_positions(request) == list(range(1, 8))


def test_a_retraction_in_mid_prefill_repeats_no_prompt_score():
    sim = Simulation(pages=20, max_batch_tokens=8)
    sim.submit(random_tokens(2), 60)
    scored = sim.submit(random_tokens(56, seed=1), 1, prompt_logprobs=0)
    sim.drain()
    again = [a for plan in sim.plans for a in plan.admissions][2]
    assert again.job.HasField("prompt_logprobs") and not again.cached_pages
    assert sim.scored_positions(scored) == list(range(1, 56))


def test_admission_counts_the_pages_reserved_for_two_runs():
    sim = Simulation(pages=7)
    sim.submit(random_tokens(8), 20)
    sim.submit(random_tokens(8, seed=1), 20)
    assert len(sim.plan().admissions) == 1


@pytest.mark.parametrize(("length", "expected"), [(3, 0), (16, 12), (17, 16)])
def test_a_warm_prompt_takes_whole_pages_short_of_its_last_token(length, expected):
    sim = Simulation()
    assert [cached_tokens(sim, random_tokens(length)) for _ in range(2)] == [0, expected]
    assert cached_tokens(sim, random_tokens(length), prompt_logprobs=0) == 0


@pytest.mark.parametrize(("max_tokens", "expected"), [(10, 16), (11, 20)])
def test_the_next_turn_reuses_the_answer_but_not_its_last_token(max_tokens, expected):
    sim = Simulation()
    turn = sim.submit(random_tokens(10), max_tokens)
    sim.drain()
    assert cached_tokens(sim, [*turn.tokens, *random_tokens(9)]) == expected


@pytest.mark.parametrize(("token_shift", "expected"), [(0, 8), (1, 4)])
def test_a_page_is_keyed_on_the_following_token_if_the_drafter_reads_it(token_shift, expected):
    sim = Simulation(token_shift=token_shift)
    cached_tokens(sim, [*random_tokens(8), 1, 1])
    assert cached_tokens(sim, [*random_tokens(8), 2, 2]) == expected


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    sim = Simulation(pages=8)
    old, recent = random_tokens(13, seed=1), random_tokens(13, seed=2)
    for prompt in recent, old, recent, random_tokens(9, seed=3):
        cached_tokens(sim, prompt, max_tokens=1)
    assert [cached_tokens(sim, prompt, max_tokens=1) for prompt in (recent, old)] == [12, 8]


def test_a_failed_round_publishes_nothing():
    sim = Simulation(max_batch_tokens=8)
    sim.submit(random_tokens(20))
    sim.plan()
    sim.plan()
    sim.report()
    sim.scheduler.apply(Result(round=2, runs=[Run(finish=FINISH_ERROR, error="NaN")]))
    assert sim.scheduler.pool.count_by_state() == {"free": 1022, "cached": 2, "used": 0}


def test_a_request_whose_mask_was_late_goes_without_drafts_for_a_while():
    sim = Simulation(Config("model", speculative_num_draft_tokens=4, disable_overlap_schedule=True))
    sim.submit(random_tokens(10), 50)
    drafts = []
    for tokens in [1], [], [1], [1], [1], [1], [1]:
        plan = sim.scheduler.plan()
        drafts.append(plan.entries[0].max_drafts)
        sim.scheduler.apply(Result(round=plan.round, runs=[Run(token_ids=tokens)]))
    assert drafts == [0, 3, 0, 0, 0, 0, 3]


def test_requests_with_one_long_prompt_prefill_it_once_and_hold_up_nobody():
    sim = Simulation()
    sharers = [sim.submit(random_tokens(201), seed=seed) for seed in range(5)]
    sim.submit(random_tokens(10, seed=1))
    sim.drain()
    assert sorted(chunks_and_drafts(sim.plans[0])) == [(10, 0), (201, 0)]
    assert [request.num_cached_tokens for request in sharers] == [0, 200, 200, 200, 200]


def test_a_request_goes_on_when_the_prefill_it_waits_for_is_cancelled():
    sim = Simulation()
    leader, follower = sim.submit(random_tokens(201)), sim.submit(random_tokens(201))
    sim.plan()
    sim.scheduler.end(leader)
    sim.drain()
    assert sim.output(follower) == expected_output(follower.job)


def test_counters_match_a_known_acceptance():
    names = ["prompt_tokens", "generated_tokens", "rounds"]
    names += [f"speculation_{name}" for name in ("rounds", "drafted", "accepted")]
    before = [counter(name) for name in names]
    sim = Simulation(Config("model", speculative_num_draft_tokens=8, disable_overlap_schedule=True))
    sim.submit(random_tokens(10), 13)
    sim.drain()
    assert [counter(n) - b for n, b in zip(names, before, strict=True)] == [10, 13, 4, 3, 21, 9]


def test_a_result_out_of_turn_is_refused():
    sim = Simulation()
    sim.submit(random_tokens(10))
    sim.plan()
    with pytest.raises(ValueError, match="round 2 out of turn"):
        sim.scheduler.apply(Result(round=2, runs=[Run()]))
