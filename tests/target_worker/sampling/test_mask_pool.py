"""A slow grammar delays only its own request, and a missing mask never changes a token."""

import random
import threading
from collections import Counter

import pytest

from longstride.target_worker.sampling.grammar import GrammarCompiler, GrammarState
from longstride.target_worker.sampling.mask_pool import MaskBudget
from tests.support.engine_reference import EOS, grammar, prompt, right_for, run_lengths, spell
from tests.support.rig import job

SLOW, FAST = grammar("[a-z]{3}=[0-9]{12}"), grammar("[A-Z]+")
SCORED = {"logprobs": 2, "prompt_logprobs": 1, "stop_token_ids": [EOS]}


@pytest.mark.parametrize(
    ("kind", "num_masks"), [(None, 0), (None, 4), ("eagle3", 0), ("dflash", 2), ("standalone", 5)]
)
def test_others_finish_while_a_mask_never_comes(
    tiny_rig, reference, device, monkeypatch, kind, num_masks
):
    rig = tiny_rig(kind, device=device, page_size=4)
    rig.verifier.grammar_masker.budget = MaskBudget(overrun_wait=0.02)
    slow_grammar, unblock = (
        rig.verifier.grammar_masker.compiler.get_grammar(b"", SLOW),
        threading.Event(),
    )
    compute_mask, num_started = GrammarState._compute_mask, Counter()

    def blocking_mask(state, phase):
        num_started[state._grammar] += 1
        if state._grammar is slow_grammar and num_started[slow_grammar] > num_masks:
            unblock.wait(60)
        return compute_mask(state, phase)

    monkeypatch.setattr(GrammarState, "_compute_mask", blocking_mask)
    slow = rig.submit(job(prompt(0, 12), grammar=SLOW, **SCORED))
    others = [rig.submit(job(prompt(1), 30)), rig.submit(job(prompt(2), 30, grammar=FAST))]
    while not all(other.request.ended for other in others):
        rig.step()
    assert len(slow.tokens) <= num_masks
    unblock.set()
    rig.run()
    reference.check(slow, *others)
    assert rig.scheduler.pool.count_by_state()["used"] == 0


def test_trees_that_are_cut_anywhere_give_the_same_tokens(tiny_rig, reference, monkeypatch):
    compute_draft_masks, rng = GrammarState.compute_draft_masks, random.Random(0)

    def drop_some_masks(state, tokens, parents, masks, deadline):
        compute_draft_masks(state, tokens, parents, masks, deadline)
        for node in list(masks)[rng.randrange(5) :]:
            del masks[node]

    monkeypatch.setattr(GrammarState, "compute_draft_masks", drop_some_masks)
    settings = {"grammar": grammar("[a-f]{60}"), "temperature": 1, "frequency_penalty": 0.5}
    outcomes = tiny_rig(tree=right_for(4)).run(
        *(job(prompt(seed), 50, seed=seed, logprobs=1, **settings) for seed in range(2))
    )
    reference.check(*outcomes)
    assert {length for each in outcomes for length in run_lengths(each)} == {1, 2, 3, 4, 5}


def test_an_ambiguous_grammar_moves_to_the_background_and_still_finishes(tiny_rig):
    rig = tiny_rig(speculation="off")
    rig.verifier.grammar_masker.budget = MaskBudget(per_round=0, per_call=0, per_request=1e-4)
    ambiguous = "start: e\ne: e e | /[a-z ]/"
    slow = rig.submit(job(prompt(0), 100, grammar=ambiguous, logit_bias={EOS: -100}))
    rig.run()
    assert rig.verifier.grammar_masker._requests[0].call.mask_seconds > 1e-4
    assert len(spell(slow.tokens)) == 100 and set(spell(slow.tokens)) <= set(
        map(chr, range(32, 123))
    )


def test_each_of_many_grammars_is_compiled_once_and_never_by_the_round(tiny_rig, monkeypatch):
    compile, threads = GrammarCompiler.compile, []

    def recording_compile(compiler, text):
        threads.append(threading.current_thread())
        return compile(compiler, text)

    monkeypatch.setattr(GrammarCompiler, "compile", recording_compile)
    rig = tiny_rig(speculation="off", max_running_requests=32)
    outcomes = rig.run(*(job([5], 3, grammar=f'start: "{n}"') for n in range(100, 400)))
    assert [spell(outcome.tokens) for outcome in outcomes] == [str(n) for n in range(100, 400)]
    assert len(threads) == 300 and threading.main_thread() not in threads
