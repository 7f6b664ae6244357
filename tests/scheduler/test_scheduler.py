import pytest

from longstride.config import Config
from longstride.rpc.metrics import REGISTRY
from longstride.scheduler.scheduler import InvalidJob
from longstride.v1.job_pb2 import FINISH_ERROR, FINISH_LENGTH, Run
from longstride.v1.worker_pb2 import Result
from tests.scheduler.simulated_device import Rig, expected_output, text


def shape(plan):
    return [(entry.chunk, entry.drafts) for entry in plan.entries]


def counter(name):
    return REGISTRY.get_sample_value(f"longstride_{name}_total")


def cached_tokens(rig, prompt, **fields):
    request = rig.submit(prompt, **fields)
    rig.drain()
    assert rig.output(request) == expected_output(request.job)
    return request.cached_tokens


def test_decoding_is_planned_before_the_prefill_reports():
    rig = Rig()
    rig.submit(text(10), 50)
    first, second = rig.plan(), rig.plan()
    assert (shape(first), shape(second)) == ([(10, 0)], [(1, 127)])
    assert len(first.entries[0].new_pages) == 5  # 10 tokens and two runs of 4
    assert rig.plan() is None


def test_overlap_can_be_disabled():
    rig = Rig(Config("model", disable_overlap_schedule=True))
    rig.submit(text(10))
    assert rig.plan() and not rig.plan()


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_no_round_or_draft_is_spent_on_a_certain_end(max_tokens):
    rig = Rig()
    rig.submit(text(10), max_tokens)
    rig.drain()
    assert [shape(plan) for plan in rig.plans] == [[(10, 0)], [(1, 0)]][:max_tokens]


def test_a_long_prompt_is_chunked_beside_decoding():
    rig = Rig(Config("model", speculative_num_draft_tokens=4), max_batch_tokens=16)
    rig.submit(text(4), 100)
    rig.plan()
    rig.submit(text(30, seed=1), 1)
    rig.drain()
    assert [shape(plan) for plan in rig.plans[1:4]] == [[(1, 3), (n, 0)] for n in (12, 12, 6)]


def test_drafts_that_could_fill_the_round_leave_rows_for_a_prompt():
    rig = Rig(max_batch_tokens=17)
    rig.submit(text(4), 100)
    rig.plan()
    rig.submit(text(30, seed=1))
    assert shape(rig.plan()) == [(1, 8), (8, 0)]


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
    rig = Rig(pages=4)
    with pytest.raises(InvalidJob, match=cause):
        rig.submit(prompt, max_tokens)
    assert cached_tokens(rig, text(10), max_tokens=6) == 0


@pytest.mark.parametrize("page_size", [1, 16])
def test_generation_reaches_the_context_limit_in_a_pool_of_that_size(page_size):
    rig = Rig(max_model_len=48, pages=48 // page_size, page_size=page_size, max_run=16)
    request = rig.submit(text(5), 43)
    rig.drain()
    assert rig.output(request) == expected_output(request.job)
    assert rig.runs[request][-1].finish == FINISH_LENGTH


@pytest.mark.parametrize("reported", [0, 1, 2, 3])
def test_a_cancelled_request_holds_its_pages_until_its_last_round_reports(reported):
    rig = Rig(max_batch_tokens=8, max_running_requests=1)
    request, queued, successor = rig.submit(text(20), 50), rig.submit([1]), rig.submit([2])
    rig.plan()
    for _ in range(reported):
        rig.plan()
        rig.report()
    rig.plan()
    delivered = len(rig.runs[request])
    rig.core.end(request)
    rig.core.end(queued)
    rig.report()
    assert rig.core.pool.census()["used"] and rig.plan() is None
    rig.report()
    assert rig.core.pool.census()["used"] == 0
    rig.drain()
    assert (len(rig.runs[request]), rig.runs[queued]) == (delivered, [])
    assert rig.output(successor) == expected_output(successor.job)


def test_the_newest_request_is_retracted_and_resumes():
    rig = Rig(pages=16)
    requests = [rig.submit(text(8, seed), 50, seed=seed, prompt_logprobs=0) for seed in (1, 2)]
    retractions = counter("retractions")
    rig.drain()
    *_, resumed = admissions = [a for plan in rig.plans for a in plan.admissions]
    assert [a.job.seed for a in admissions] == [1, 2, 2]
    assert resumed.output and not resumed.job.HasField("prompt_logprobs")
    assert counter("retractions") == retractions + 1
    for request in requests:
        assert rig.output(request) == expected_output(request.job)
        assert rig.scored_positions(request) == list(range(1, 8))


def test_a_retraction_in_mid_prefill_repeats_no_prompt_score():
    rig = Rig(pages=20, max_batch_tokens=8)
    rig.submit(text(2), 60)
    scored = rig.submit(text(56, seed=1), 1, prompt_logprobs=0)
    rig.drain()
    again = [a for plan in rig.plans for a in plan.admissions][2]
    assert again.job.HasField("prompt_logprobs") and not again.cached_pages
    assert rig.scored_positions(scored) == list(range(1, 56))


def test_admission_counts_the_reserved_slack():
    rig = Rig(pages=7)
    rig.submit(text(8), 20)
    rig.submit(text(8, seed=1), 20)
    assert len(rig.plan().admissions) == 1


@pytest.mark.parametrize(("length", "expected"), [(3, 0), (16, 12), (17, 16)])
def test_a_warm_prompt_takes_whole_pages_short_of_its_last_token(length, expected):
    rig = Rig()
    assert [cached_tokens(rig, text(length)) for _ in range(2)] == [0, expected]
    assert cached_tokens(rig, text(length), prompt_logprobs=0) == 0


@pytest.mark.parametrize(("max_tokens", "expected"), [(10, 16), (11, 20)])
def test_the_next_turn_reuses_the_answer_but_not_its_last_token(max_tokens, expected):
    rig = Rig()
    turn = rig.submit(text(10), max_tokens)
    rig.drain()
    assert cached_tokens(rig, [*turn.tokens, *text(9)]) == expected


@pytest.mark.parametrize(("lookahead", "expected"), [(0, 8), (1, 4)])
def test_a_page_is_keyed_on_the_following_token_if_the_drafter_reads_it(lookahead, expected):
    rig = Rig(lookahead=lookahead)
    cached_tokens(rig, [*text(8), 1, 1])
    assert cached_tokens(rig, [*text(8), 2, 2]) == expected


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    rig = Rig(pages=8)
    old, recent = text(13, seed=1), text(13, seed=2)
    for prompt in recent, old, recent, text(9, seed=3):
        cached_tokens(rig, prompt, max_tokens=1)
    assert [cached_tokens(rig, prompt, max_tokens=1) for prompt in (recent, old)] == [12, 8]


def test_a_failed_round_publishes_nothing():
    rig = Rig(max_batch_tokens=8)
    rig.submit(text(20))
    rig.plan()
    rig.plan()
    rig.report()
    rig.core.apply(Result(round=2, runs=[Run(finish=FINISH_ERROR, error="NaN")]))
    assert rig.core.pool.census() == {"free": 1022, "cached": 2, "used": 0}


def test_a_request_whose_mask_was_late_goes_without_drafts_for_a_while():
    rig = Rig(Config("model", speculative_num_draft_tokens=4, disable_overlap_schedule=True))
    rig.submit(text(10), 50)
    drafts = []
    for tokens in [1], [], [1], [1], [1], [1], [1]:
        plan = rig.core.plan()
        drafts.append(plan.entries[0].drafts)
        rig.core.apply(Result(round=plan.round, runs=[Run(token_ids=tokens)]))
    assert drafts == [0, 3, 0, 0, 0, 0, 3]


def test_a_crowd_with_one_long_prompt_prefills_it_once_and_holds_up_nobody():
    rig = Rig()
    crowd = [rig.submit(text(201), seed=seed) for seed in range(5)]
    rig.submit(text(10, seed=1))
    rig.drain()
    assert sorted(shape(rig.plans[0])) == [(10, 0), (201, 0)]
    assert [request.cached_tokens for request in crowd] == [0, 200, 200, 200, 200]


def test_a_crowd_goes_on_when_the_request_it_waits_for_is_cancelled():
    rig = Rig()
    leader, follower = rig.submit(text(201)), rig.submit(text(201))
    rig.plan()
    rig.core.end(leader)
    rig.drain()
    assert rig.output(follower) == expected_output(follower.job)


def test_counters_match_a_known_acceptance():
    names = ["prompt_tokens", "generated_tokens", "rounds"]
    names += [f"speculation_{name}" for name in ("rounds", "drafted", "accepted")]
    before = [counter(name) for name in names]
    rig = Rig(Config("model", speculative_num_draft_tokens=8, disable_overlap_schedule=True))
    rig.submit(text(10), 13)
    rig.drain()
    assert [counter(n) - b for n, b in zip(names, before, strict=True)] == [10, 13, 4, 3, 21, 9]


def test_a_result_out_of_turn_is_refused():
    rig = Rig()
    rig.submit(text(10))
    rig.plan()
    with pytest.raises(ValueError, match="round 2 out of turn"):
        rig.core.apply(Result(round=2, runs=[Run()]))
