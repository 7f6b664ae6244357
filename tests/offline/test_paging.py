"""Pages, the prefix cache, chunked prefill and requests that come and go."""

import random

import pytest

from longstride.scheduler.scheduler import InvalidJob
from tests.support.engine_reference import (
    EOS,
    counted,
    grammar,
    prompt,
    right_for,
    run_lengths,
    skipping_first_branches,
)
from tests.support.rig import job

# The target drafts a chain of four for itself, so a shorter run means that its state is wrong.
PERFECT = {"kind": "target", "no_suffix": True, "speculative_eagle_topk": 1}


def assert_full_runs(*outcomes):
    for outcome in outcomes:
        assert set(run_lengths(outcome)[:-1]) == {5}


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("kind", ["dflash", "eagle", "standalone"])
def test_drafts_that_reach_past_the_context_limit(tiny_rig, reference, kind, page_size):
    rig = tiny_rig(kind, right_for(8), max_model_len=32, kv_tokens=112, page_size=page_size)
    jobs = [job(prompt(length, length), 32 - length) for length in (20, 29, 31, 3)]
    reference.check(*rig.run(*jobs))
    assert rig.scheduler.pool.count_by_state()["used"] == 0


def test_a_request_that_cannot_fit_is_refused_and_one_that_just_fits_runs(tiny_rig, reference):
    rig = tiny_rig(tree=right_for(4), kv_tokens=48)
    with pytest.raises(InvalidJob, match="48 tokens"):
        rig.submit(job(prompt(0), 40))
    reference.check(*rig.run(job(prompt(0), 39)))


def test_the_largest_batch_widest_tree_and_longest_prompt_at_once(tiny_rig, reference):
    rig = tiny_rig("eagle3", speculative_num_draft_tokens=256, max_batch_tokens=512, kv_tokens=2048)
    jobs = [job(prompt(seed), 5) for seed in range(7)]
    outcomes = rig.run(job(prompt(7, 506), 6), *jobs) + rig.run(job(prompt(0), 6))
    reference.check(*outcomes)
    assert max(run.drafted for run in outcomes[-1].runs) > 64


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_chat_that_grows_by_turns_reuses_only_verified_positions(tiny_rig, reference, page_size):
    rig = tiny_rig(tree=skipping_first_branches, page_size=page_size)
    chat, verified = prompt(0, 20), 0
    for turn in range(3):
        (outcome,) = rig.run(job(chat, 14))
        reference.check(outcome)
        assert outcome.request.num_cached_tokens == verified // page_size * page_size
        verified = len(chat) + 13
        chat = [*chat, *outcome.tokens, *prompt(turn, 3)]


def test_cold_warm_chunked_and_forked_prompts_keep_their_acceptance(tiny_rig, reference):
    rig, text = tiny_rig(**PERFECT, max_batch_tokens=16), prompt(0, 70)
    rig.run(job(text[:33], 3, speculation=False))
    outcomes = [rig.run(job(tokens, 16))[0] for tokens in (text, text, text[:48] + prompt(1))]
    reference.check(*outcomes)
    assert [outcome.request.num_cached_tokens for outcome in outcomes] == [32, 64, 48]
    assert_full_runs(*outcomes)


def test_drafting_resumes_at_once_after_plain_rounds(tiny_rig, reference):
    rig = tiny_rig(**PERFECT)
    outcome = rig.submit(job(prompt(0), 23))
    rig.scheduler.budget.drafting = False
    for _ in range(7):
        rig.step()
    rig.scheduler.budget.drafting = True
    rig.run()
    reference.check(outcome)
    assert run_lengths(outcome) == [1] * 7 + [5] * 3


def test_rows_that_join_and_leave_keep_their_own_state(tiny_rig, reference):
    rig, outcomes = tiny_rig(**PERFECT, max_running_requests=3), []
    for seed, count in enumerate([40, 8, 13, 26, 9, 17]):
        outcomes.append(rig.submit(job(prompt(seed), count, temperature=seed % 2, seed=seed)))
        rig.step()
    rig.run()
    reference.check(*outcomes)
    assert_full_runs(*outcomes)


def random_job(chance):
    options = [
        {"temperature": 1, "seed": chance.getrandbits(64)},
        {"top_k": 6, "top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.4},
        {"frequency_penalty": 0.5, "presence_penalty": -0.2},
        {"logit_bias": {EOS: 4, 40: 1}},
        {"min_tokens": 5},
        {"logprobs": 2},
        {"prompt_logprobs": 1},
        {"grammar": grammar(r"[a-z]{7,12}(, [0-9]{3}){0,3}")},
        {"prediction": prompt(0, 20)},
        {"speculation": False},
    ]
    settings = {k: v for option in options if chance.random() < 0.3 for k, v in option.items()}
    text = prompt(0, chance.randrange(24)) + prompt(chance.randrange(4), chance.randint(1, 9))
    return job(text, chance.randint(5, 30), stop_token_ids=[EOS], **settings)


@pytest.mark.parametrize(
    ("seed", "kind", "tree", "page_size"),
    [(0, "eagle3", skipping_first_branches, 1), (1, "standalone", None, 4), (2, None, None, 8)],
)
def test_a_random_workload_with_cancellations(tiny_rig, reference, seed, kind, tree, page_size):
    chance, before = random.Random(seed), counted("retractions")
    sizes = {"kv_tokens": 80, "max_batch_tokens": 20, "speculative_num_draft_tokens": 7}
    rig = tiny_rig(kind, tree, page_size=page_size, max_running_requests=4, **sizes)
    outcomes, cancelled = [], []
    while len(outcomes) < 24:
        if len(rig.scheduler.queue) < 2:
            outcomes.append(rig.submit(random_job(chance)))
        live = [outcome for outcome in outcomes if not outcome.request.ended]
        if chance.random() < 0.05:
            outcomes.remove(victim := chance.choice(live))
            rig.scheduler.end(victim.request)
            cancelled.append(victim)
        rig.step()
    rig.run()
    reference.check(*outcomes)
    for outcome in cancelled:
        assert outcome.tokens == reference.unending(outcome.request.job, len(outcome.tokens))
    assert cancelled and counted("retractions") > before
    assert rig.scheduler.pool.count_by_state()["used"] == 0
