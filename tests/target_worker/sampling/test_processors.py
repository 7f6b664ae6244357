"""Penalties, biases, logprobs, grammars and predictions, with runs across every boundary."""

import logging

import pytest

from longstride.v1.job_pb2 import FINISH_ERROR
from tests.support.engine_reference import (
    CHARACTERS,
    EOS,
    counted,
    grammar,
    prompt,
    right_for,
    run_lengths,
    skipping_first_branches,
    spell,
)
from tests.support.rig import job

SAMPLED = {"temperature": 1, "seed": 3}
# Four tokens to choose from, so that each one recurs within a tree.
CRAMPED = {"logit_bias": dict.fromkeys([10, 11, 12, 13], 50)}
RECORD = r'\["name", "[a-z]{3,8}", "age", [0-9]{2}\]'


@pytest.fixture(params=["off", "chain", "tree"])
def make_rig(request, tiny_rig):
    """Without speculation, and with two scripted drafters that each give runs of five."""
    if request.param == "off":
        return lambda **options: tiny_rig(speculation="off", **options)
    tree = right_for(4) if request.param == "chain" else skipping_first_branches
    return lambda **options: tiny_rig(tree=tree, **options)


def run_in_full(rig, reference, *jobs):
    """Checks the tokens, and that no right draft was rejected."""
    outcomes = rig.run(*jobs)
    reference.check(*outcomes)
    for outcome in outcomes:
        assert set(run_lengths(outcome)[:-1]) <= {5 if rig.proposer else 1}
    return outcomes


def test_penalties_follow_each_nodes_own_path(make_rig, reference):
    penalties = [
        {"frequency_penalty": 0.7},
        {"presence_penalty": 2},
        {"repetition_penalty": 1.5},
        {"frequency_penalty": -0.3, "presence_penalty": 1.5, "repetition_penalty": 0.9},
    ]
    rig = make_rig()
    for base in CRAMPED, SAMPLED:
        jobs = [job([11, *prompt(0)], 21, **base, **each) for each in [{}, *penalties]]
        free, *penalised = run_in_full(rig, reference, *jobs)
        assert all(outcome.tokens != free.tokens for outcome in penalised)


def test_logit_bias_bans_and_forces_tokens(make_rig, reference):
    usual = reference.unending(job(prompt(0)), 12)
    biases = dict.fromkeys(usual, -100), {77: 100}, {token: token % 3 for token in range(96)}
    jobs = [job(prompt(0), 12, logit_bias=bias) for bias in biases]
    banned, forced, _ = run_in_full(make_rig(), reference, *jobs)
    assert set(banned.tokens).isdisjoint(usual) and forced.tokens == [77] * 12


def test_min_tokens_ends_at_each_offset_of_a_run(make_rig, reference):
    eager = {"stop_token_ids": [EOS, 50], "logit_bias": {EOS: 50, 50: 40}}
    jobs = [job(prompt(0), min_tokens=count, **eager) for count in range(8)]
    outcomes = run_in_full(make_rig(), reference, *jobs)
    assert [outcome.tokens.index(EOS) for outcome in outcomes] == list(range(8))


def test_logprobs_are_the_raw_models_whatever_else_is_set(make_rig, reference):
    run_in_full(
        make_rig(),
        reference,
        job(prompt(0), 13, logprobs=20),
        job(prompt(1), 13),
        job(prompt(2), 9, logprobs=0, top_k=2, presence_penalty=1, **SAMPLED, **CRAMPED),
        job(prompt(3), 30, logprobs=2, grammar=grammar(RECORD), stop_token_ids=[EOS]),
    )


def test_prompt_logprobs_in_chunks_beside_decoding_and_after_a_warm_prefix(make_rig, reference):
    rig = make_rig(max_batch_tokens=16, max_running_requests=3)
    rig.run(job(prompt(0, 50), 1))
    jobs = [job(prompt(0, length), 3, prompt_logprobs=3) for length in (50, 1, 2, 16, 17, 33)]
    reference.check(*rig.run(job(prompt(1), 30, logprobs=1), *jobs))


def test_prompt_logprobs_are_sent_once_across_a_retraction_in_prefill(tiny_rig, reference):
    sizes = {"kv_tokens": 96, "page_size": 1, "speculative_num_draft_tokens": 5}
    rig, before = tiny_rig(tree=right_for(4), max_batch_tokens=8, **sizes), counted("retractions")
    first = rig.submit(job(prompt(0, 3), 60))
    scored = rig.submit(job(prompt(1, 60), 5, prompt_logprobs=2, logprobs=1))
    while counted("retractions") == before:
        assert rig.step()
    assert scored.runs and not scored.tokens
    rig.run()
    reference.check(first, scored)


def test_a_grammar_is_followed_and_speculation_still_pays(make_rig, reference, caplog):
    """Each wrong branch of the drafts breaks the grammar's fixed text."""
    settings = {"grammar": grammar(RECORD), "stop_token_ids": [EOS]}
    jobs = [job(prompt(0), 40, **settings), job(prompt(1), 40, **settings, **SAMPLED)]
    _, *outcomes = run_in_full(make_rig(), reference, job(prompt(2), 30), *jobs)
    for outcome in outcomes:
        assert spell(outcome.tokens).startswith('["name", "') and outcome.tokens[-1] == EOS
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("kind", [None, "dflash", "standalone"])
def test_real_drafters_know_nothing_of_the_grammar(tiny_rig, reference, kind):
    settings = {"grammar": grammar(f"({RECORD}\n){{2}}"), "stop_token_ids": [EOS]}
    (outcome,) = tiny_rig(kind).run(job(prompt(0), 70, **settings))
    reference.check(outcome)
    assert max(run_lengths(outcome)) > 4  # The second record repeats the first one's keys.


def test_a_grammar_starts_at_each_offset_of_a_run(make_rig, reference):
    hot = {"temperature": 3, "seed": 0}
    thought = reference.unending(job(prompt(0), **hot), 7)
    settings = hot | {"grammar": grammar(r"<[0-9]{6}>"), "stop_token_ids": [EOS]}
    jobs = [job(prompt(0), grammar_start_token=token, **settings) for token in thought]
    for count, outcome in enumerate(run_in_full(make_rig(), reference, *jobs), 1):
        assert outcome.tokens[:count] == thought[:count]
        assert spell(outcome.tokens[count:])[::7] == "<>"


def test_a_start_token_in_the_prompt_or_a_rejected_branch_starts_nothing(tiny_rig, reference):
    text = reference.unending(job(prompt(0)), 12)
    start = min(set(prompt(0)) - set(text))
    rig = tiny_rig(tree=lambda truth: [(start, 0), (truth[0], 1), (truth[0], 0), (start, 3)])
    (outcome,) = rig.run(job(prompt(0), 12, grammar=grammar("x+"), grammar_start_token=start))
    assert outcome.tokens == text


def test_a_finished_grammar_ends_on_any_stop_token_or_repeats_eos(make_rig, reference):
    settings, stop = {"grammar": grammar("[a-c]{3}")}, CHARACTERS.index("!")
    ignoring, stopping = run_in_full(
        make_rig(),
        reference,
        job(prompt(0), 14, **settings),
        job(prompt(0), 14, stop_token_ids=[stop], logit_bias={stop: 50}, **settings),
    )
    assert (ignoring.tokens[3:], stopping.tokens[3:]) == ([EOS] * 11, [stop])


def test_a_grammar_that_ends_before_min_tokens_fails_only_its_request(make_rig, reference):
    settings = {"grammar": grammar("ab"), "stop_token_ids": [EOS], "min_tokens": 5}
    stuck, sound = make_rig().run(job(prompt(0), **settings), job(prompt(1), 8))
    assert stuck.finish == FINISH_ERROR and "barred" in stuck.runs[-1].error
    reference.check(sound)


@pytest.mark.parametrize("min_tokens", [0, 4])
@pytest.mark.parametrize("rounds", range(1, 5))
def test_a_retraction_at_each_stage_of_a_grammar(tiny_rig, reference, rounds, min_tokens):
    """After the last stage only a stop token can follow, which min_tokens barred earlier on."""
    rig = tiny_rig(
        tree=right_for(2), max_batch_tokens=16, page_size=64, disable_overlap_schedule=True
    )
    settings = {"stop_token_ids": [EOS], "min_tokens": min_tokens, "logit_bias": {5: 1}}
    outcome = rig.submit(job(prompt(0, 20), grammar=grammar("[a-z]{4}=[0-9]{5}"), **settings))
    while len(outcome.runs) < rounds:
        rig.step()
    rig.core.seating.retract()
    rig.run()
    reference.check(outcome)


def test_a_slot_keeps_nothing_of_its_earlier_requests(tiny_rig, reference):
    rig = tiny_rig(tree=right_for(2), max_running_requests=2)
    fussy = {"grammar": grammar("[a-z]+"), "min_tokens": 9, "repetition_penalty": 2, "top_k": 2}
    fussy |= {"frequency_penalty": 2, "logprobs": 2, "prompt_logprobs": 2, **CRAMPED, **SAMPLED}
    stop = reference.unending(job(prompt(2, 3)), 5)[-1]
    # The neighbour makes every round run all the steps that a request can ask for.
    outcomes = [rig.submit(job(prompt(0), 60, **fussy))]
    outcomes += rig.run(
        job(prompt(0), 9, stop_token_ids=[3, 4], **fussy),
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
