"""Penalties, biases, min_tokens and predictions hold wherever they fall within a run."""

import pytest

from tests.support.engine_reference import EOS, grammar, prompt, right_for
from tests.support.rig import job
from tests.target_worker.sampling.cases import FOUR_TOKENS, SAMPLED, run_and_check


def test_penalties_follow_each_nodes_own_path(make_rig, reference):
    penalties = [
        {"frequency_penalty": 0.7},
        {"presence_penalty": 2},
        {"repetition_penalty": 1.5},
        {"frequency_penalty": -0.3, "presence_penalty": 1.5, "repetition_penalty": 0.9},
    ]
    rig = make_rig()
    for base in FOUR_TOKENS, SAMPLED:
        jobs = [job([11, *prompt(0)], 21, **base, **each) for each in [{}, *penalties]]
        unpenalized, *penalized = run_and_check(rig, reference, *jobs)
        assert all(outcome.tokens != unpenalized.tokens for outcome in penalized)


def test_logit_bias_bans_and_forces_tokens(make_rig, reference):
    usual = reference.unending(job(prompt(0)), 12)
    biases = dict.fromkeys(usual, -100), {77: 100}, {token: token % 3 for token in range(96)}
    jobs = [job(prompt(0), 12, logit_bias=bias) for bias in biases]
    banned, forced, _ = run_and_check(make_rig(), reference, *jobs)
    assert set(banned.tokens).isdisjoint(usual) and forced.tokens == [77] * 12


def test_min_tokens_ends_at_each_offset_of_a_run(make_rig, reference):
    wants_to_stop = {"stop_token_ids": [EOS, 50], "logit_bias": {EOS: 50, 50: 40}}
    jobs = [job(prompt(0), min_tokens=count, **wants_to_stop) for count in range(8)]
    outcomes = run_and_check(make_rig(), reference, *jobs)
    assert [outcome.tokens.index(EOS) for outcome in outcomes] == list(range(8))


def test_a_future_index_keeps_nothing_of_its_earlier_requests(tiny_rig, reference):
    rig = tiny_rig(tree=right_for(2), max_running_requests=2)
    everything = {
        "grammar": grammar("[a-z]+"),
        "min_tokens": 9,
        "repetition_penalty": 2,
        "top_k": 2,
    }
    everything |= {
        "frequency_penalty": 2,
        "logprobs": 2,
        "prompt_logprobs": 2,
        **FOUR_TOKENS,
        **SAMPLED,
    }
    stop = reference.unending(job(prompt(2, 3)), 5)[-1]
    # The neighbour makes every round run all the processors that a request can ask for.
    outcomes = [rig.submit(job(prompt(0), 60, **everything))]
    outcomes += rig.run(
        job(prompt(0), 9, stop_token_ids=[3, 4], **everything),
        job(prompt(1, 40), 6),
        job(prompt(2, 3), 8, stop_token_ids=[stop]),
        job(prompt(3), 6, **SAMPLED),
    )
    reference.check(*outcomes)
    assert [outcome.request.future_index for outcome in outcomes] == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("kind", [None, "dflash"])
def test_a_prediction_gives_many_tokens_a_round(tiny_rig, reference, kind):
    rig = tiny_rig(kind, speculative_num_draft_tokens=None if kind is None else 16)
    varied = {"frequency_penalty": 2}  # The answer does not repeat itself.
    text = reference.unending(job(prompt(0), **varied), 64)
    edited = [*text[:20], 5, 6, 7, *text[22:40], *text[44:]]
    right, near, wrong, without = (
        rig.run(job(prompt(0), 64, prediction=prediction, **varied))[0]
        for prediction in (text, edited, prompt(1, 512), [])
    )
    reference.check(right, near, wrong, without)
    assert right.tokens_per_round > 6 and near.tokens_per_round > 3
    assert without.tokens_per_round < 1.5
