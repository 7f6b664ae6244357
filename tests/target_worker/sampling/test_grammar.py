"""Output follows its grammar at every node of a tree, and a dead end fails only its request."""

import logging

import pytest

from longstride.v1.job_pb2 import FINISH_ERROR
from tests.support.engine_reference import (
    CHARACTERS,
    EOS,
    grammar,
    prompt,
    right_for,
    run_lengths,
    spell,
)
from tests.support.rig import job
from tests.target_worker.sampling.cases import RECORD, SAMPLED, run_and_check


def test_a_grammar_is_followed_and_speculation_still_pays(make_rig, reference, caplog):
    """Each wrong branch of the drafts breaks the grammar's fixed text."""
    settings = {"grammar": grammar(RECORD), "stop_token_ids": [EOS]}
    jobs = [job(prompt(0), 40, **settings), job(prompt(1), 40, **settings, **SAMPLED)]
    _, *outcomes = run_and_check(make_rig(), reference, job(prompt(2), 30), *jobs)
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
    sampled = {"temperature": 3, "seed": 0}
    preamble = reference.unending(job(prompt(0), **sampled), 7)
    settings = sampled | {"grammar": grammar(r"<[0-9]{6}>"), "stop_token_ids": [EOS]}
    jobs = [job(prompt(0), grammar_start_token=token, **settings) for token in preamble]
    for count, outcome in enumerate(run_and_check(make_rig(), reference, *jobs), 1):
        assert outcome.tokens[:count] == preamble[:count]
        assert spell(outcome.tokens[count:])[::7] == "<>"


def test_a_start_token_in_the_prompt_or_a_rejected_branch_starts_nothing(tiny_rig, reference):
    text = reference.unending(job(prompt(0)), 12)
    start = min(set(prompt(0)) - set(text))
    rig = tiny_rig(tree=lambda truth: [(start, 0), (truth[0], 1), (truth[0], 0), (start, 3)])
    (outcome,) = rig.run(job(prompt(0), 12, grammar=grammar("x+"), grammar_start_token=start))
    assert outcome.tokens == text


def test_a_finished_grammar_ends_on_any_stop_token_or_repeats_eos(make_rig, reference):
    settings, stop = {"grammar": grammar("[a-c]{3}")}, CHARACTERS.index("!")
    ignoring, stopping = run_and_check(
        make_rig(),
        reference,
        job(prompt(0), 14, **settings),
        job(prompt(0), 14, stop_token_ids=[stop], logit_bias={stop: 50}, **settings),
    )
    assert (ignoring.tokens[3:], stopping.tokens[3:]) == ([EOS] * 11, [stop])


def test_a_grammar_that_ends_before_min_tokens_fails_only_its_request(make_rig, reference):
    settings = {"grammar": grammar("ab"), "stop_token_ids": [EOS], "min_tokens": 5}
    failed, healthy = make_rig().run(job(prompt(0), **settings), job(prompt(1), 8))
    assert failed.finish == FINISH_ERROR and "barred" in failed.runs[-1].error
    reference.check(healthy)


@pytest.mark.parametrize("min_tokens", [0, 4])
@pytest.mark.parametrize("rounds", range(1, 5))
def test_a_preemption_at_each_stage_of_a_grammar(tiny_rig, reference, rounds, min_tokens):
    """After the last stage only a stop token can follow, which min_tokens barred earlier on."""
    rig = tiny_rig(
        tree=right_for(2), max_batch_tokens=16, page_size=64, disable_overlap_schedule=True
    )
    settings = {"stop_token_ids": [EOS], "min_tokens": min_tokens, "logit_bias": {5: 1}}
    outcome = rig.submit(job(prompt(0, 20), grammar=grammar("[a-z]{4}=[0-9]{5}"), **settings))
    while len(outcome.runs) < rounds:
        rig.step()
    rig.scheduler.running_set.retract()
    rig.run()
    reference.check(outcome)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('start: "a" start', "dead end after 1 tokens"),
        ('start: "ab" /[é]/', "dead end after 2 tokens"),
        ("start: nowhere", "cannot be compiled"),
    ],
)
def test_a_dead_end_fails_only_its_own_request(tiny_rig, reference, text, cause):
    failed, healthy = tiny_rig().run(
        job(prompt(0), grammar=text), job(prompt(1), 8, grammar=grammar("[A-Z]+"))
    )
    last = failed.runs[-1]
    assert last.finish == FINISH_ERROR and last.invalid
    assert cause in last.error and "verbose" not in last.error
    reference.check(healthy)


def test_a_dead_end_that_only_a_draft_enters_does_not_change_the_output(tiny_rig):
    text, bias = 'start: /[x-z]/* "!" /[é]/', {2: -100}  # Token 2 is "!".
    plain, drafted = (
        rig.run(job(prompt(0), 8, grammar=text, logit_bias=bias))[0]
        for rig in (tiny_rig(speculation="off"), tiny_rig(tree=[(2, 0), (3, 1)]))
    )
    assert drafted.tokens == plain.tokens and len(plain.tokens) == 8
