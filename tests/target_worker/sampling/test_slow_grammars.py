"""A grammar that is slow, or that reaches a dead end, costs only its own request."""

import random
import threading
from collections import Counter

import pytest

from longstride.target_worker.sampling.grammar import Compiler, Follower
from longstride.target_worker.sampling.masking import Allowance
from longstride.v1.job_pb2 import FINISH_ERROR
from tests.support.engine_reference import EOS, grammar, prompt, right_for, run_lengths, spell
from tests.support.rig import job

SLOW, QUICK = grammar("[a-z]{3}=[0-9]{12}"), grammar("[A-Z]+")
SCORED = {"logprobs": 2, "prompt_logprobs": 1, "stop_token_ids": [EOS]}


@pytest.mark.parametrize(
    ("kind", "masks"), [(None, 0), (None, 4), ("eagle3", 0), ("dflash", 2), ("standalone", 5)]
)
def test_others_finish_while_a_mask_never_comes(
    tiny_rig, reference, device, monkeypatch, kind, masks
):
    rig = tiny_rig(kind, device=device, page_size=4)
    rig.verifier.masking.allowance = Allowance(overrun=0.02)
    stuck, thaw = rig.verifier.masking.compiler.grammar(b"", SLOW), threading.Event()
    mask, begun = Follower._mask, Counter()

    def freezing(follower, phase):
        begun[follower._grammar] += 1
        if follower._grammar is stuck and begun[stuck] > masks:
            thaw.wait(60)
        return mask(follower, phase)

    monkeypatch.setattr(Follower, "_mask", freezing)
    slow = rig.submit(job(prompt(0, 12), grammar=SLOW, **SCORED))
    others = [rig.submit(job(prompt(1), 30)), rig.submit(job(prompt(2), 30, grammar=QUICK))]
    while not all(other.request.ended for other in others):
        rig.step()
    assert len(slow.tokens) <= masks
    thaw.set()
    rig.run()
    reference.check(slow, *others)
    assert rig.core.pool.census()["used"] == 0


def test_trees_that_are_cut_anywhere_give_the_same_tokens(tiny_rig, reference, monkeypatch):
    visit, rng = Follower.visit, random.Random(0)

    def in_part(follower, tokens, parents, masks, deadline):
        visit(follower, tokens, parents, masks, deadline)
        for node in list(masks)[rng.randrange(5) :]:
            del masks[node]

    monkeypatch.setattr(Follower, "visit", in_part)
    settings = {"grammar": grammar("[a-f]{60}"), "temperature": 1, "frequency_penalty": 0.5}
    outcomes = tiny_rig(tree=right_for(4)).run(
        *(job(prompt(seed), 50, seed=seed, logprobs=1, **settings) for seed in range(2))
    )
    reference.check(*outcomes)
    assert {length for each in outcomes for length in run_lengths(each)} == {1, 2, 3, 4, 5}


def test_an_ambiguous_grammar_leaves_the_rounds_and_gets_there_in_the_end(tiny_rig):
    rig = tiny_rig(speculation="off")
    rig.verifier.masking.allowance = Allowance(shared=0, call=0, each=1e-4)
    ambiguous = "start: e\ne: e e | /[a-z ]/"
    slow = rig.submit(job(prompt(0), 100, grammar=ambiguous, logit_bias={EOS: -100}))
    rig.run()
    assert rig.verifier.masking._seats[0].call.cost > 1e-4
    assert len(spell(slow.tokens)) == 100 and set(spell(slow.tokens)) <= set(
        map(chr, range(32, 123))
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('start: "a" start', "dead end after 1 tokens"),
        ('start: "ab" /[é]/', "dead end after 2 tokens"),
        ("start: nowhere", "cannot be compiled"),
    ],
)
def test_a_dead_end_is_the_fault_of_its_request_alone(tiny_rig, reference, text, cause):
    doomed, sound = tiny_rig().run(job(prompt(0), grammar=text), job(prompt(1), 8, grammar=QUICK))
    last = doomed.runs[-1]
    assert last.finish == FINISH_ERROR and last.invalid
    assert cause in last.error and "verbose" not in last.error
    reference.check(sound)


def test_a_dead_end_that_only_a_draft_enters_leaves_no_trace(tiny_rig):
    text, bias = 'start: /[x-z]/* "!" /[é]/', {2: -100}  # Token 2 is "!".
    plain, drafted = (
        rig.run(job(prompt(0), 8, grammar=text, logit_bias=bias))[0]
        for rig in (tiny_rig(speculation="off"), tiny_rig(tree=[(2, 0), (3, 1)]))
    )
    assert drafted.tokens == plain.tokens and len(plain.tokens) == 8


def test_each_of_many_grammars_is_compiled_once_and_never_by_the_round(tiny_rig, monkeypatch):
    compile, threads = Compiler.compile, []

    def noting(compiler, text):
        threads.append(threading.current_thread())
        return compile(compiler, text)

    monkeypatch.setattr(Compiler, "compile", noting)
    rig = tiny_rig(speculation="off", max_running_requests=32)
    outcomes = rig.run(*(job([5], 3, grammar=f'start: "{n}"') for n in range(100, 400)))
    assert [spell(outcome.tokens) for outcome in outcomes] == [str(n) for n in range(100, 400)]
    assert len(threads) == 300 and threading.main_thread() not in threads
