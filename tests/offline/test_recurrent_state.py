"""A hybrid's state stays exact through every kind of round, however many there are."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from longstride.layers.forward_batch import ForwardMode
from longstride.scheduler import scheduler
from tests.support.engine_reference import (
    Reference,
    counted,
    grammar,
    prompt,
    right_for,
    run_lengths,
    script,
    skipping_first_branches,
)
from tests.support.hybrid_models import write_hybrid
from tests.support.rig import Rig, job
from tests.support.serving_probes import FLOAT32_NEAR_TIE, shortfalls
from tests.support.tiny_models import VOCAB, write_tokenizer

SUFFIX_ONLY = {"speculative_algorithm": "ngram", "speculative_num_draft_tokens": 16}
# The tests that also run on a GPU share these sizes, and so their compiled kernels.
SIZES = {"kv_tokens": 192, "max_batch_tokens": 64, "speculative_num_draft_tokens": 32}
SCORED = {"logprobs": 2, "prompt_logprobs": 1}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A checkpoint with an MTP head, and its Reference."""
    folder = tmp_path_factory.mktemp("hybrid")
    model = write_hybrid(folder, mtp=True)
    write_tokenizer(folder)
    return folder, Reference(model)


def record_rounds(rig):
    """Return a list that gets each round that the target runs, with the entries that it defers."""
    rounds, verify = [], rig.verifier.verify

    def recording_verify(round):
        logprobs = verify(round)
        rounds.append((round, list(rig.verifier.grammar_masker.deferred_entries)))
        return logprobs

    rig.verifier.verify = recording_verify
    return rounds


def behind_wrong_siblings(truth):
    """Return a tree of 30 drafts, in which the right path lies past the sixteenth node."""
    wrong = [((truth[0] + 2 + step) % VOCAB, 0) for step in range(18)]
    right = skipping_first_branches(truth)
    return wrong + [(token, parent and parent + len(wrong)) for token, parent in right]


def test_two_thousand_rounds_give_the_text_of_plain_decoding(tmp_path):
    """Each request takes up one of three texts at a random place, and must continue it."""
    model = write_hybrid(tmp_path, num_hidden_layers=2, full_attention_interval=2)
    plain = Rig(tmp_path, speculation="off", dtype="float32", state_snapshots=0)
    openings = [prompt(seed) for seed in range(3)]
    answers = plain.run(*(job(opening, 300) for opening in openings))
    texts = [opening + answer.tokens for opening, answer in zip(openings, answers, strict=True)]
    for text in texts:
        assert shortfalls(model, text[:9], text[9:]).max() < FLOAT32_NEAR_TIE

    def continuation(asked, count):
        (text,) = (text for text in texts if text[:9] == asked.prompt[:9])
        return text[len(asked.prompt) :][:count]

    rng, trees = random.Random(0), [skipping_first_branches, *map(right_for, range(3))]
    sizes = {"kv_tokens": 448, "max_running_requests": 3, "max_batch_tokens": 48}
    rig = Rig(tmp_path, dtype="float32", state_snapshots=6, **SUFFIX_ONLY | sizes)
    script(rig, SimpleNamespace(unending=continuation), lambda truth: rng.choice(trees)(truth))
    rounds, retractions, outcomes = record_rounds(rig), counted("retractions"), []
    while sum(round.num_nodes > len(round.entries) for round, _ in rounds) < 2000:
        starts = [rng.randrange(9, 200) for _ in range(6)]
        outcomes += rig.run(*(job(rng.choice(texts)[:start], 280 - start) for start in starts))

    for outcome in outcomes:
        asked = outcome.request.job
        assert outcome.tokens == continuation(asked, asked.max_tokens)
    assert min(outcome.tokens_per_round for outcome in outcomes) > 2
    assert sum(outcome.request.num_cached_tokens > 0 for outcome in outcomes) > 10
    assert counted("retractions") > retractions + 10
    assert sum(round.num_tokens == sizes["max_batch_tokens"] for round, _ in rounds) > 10


def test_every_forward_mode_with_hits_a_grammar_and_retraction(hybrid, device):
    folder, reference = hybrid
    rig = Rig(folder, device=device, dtype="float32", **SIZES)
    script(rig, reference, behind_wrong_siblings)
    rounds, retractions = record_rounds(rig), counted("retractions")

    first = prompt(0, 75)
    (plain,) = rig.run(job(first, 6, speculation=False, **SCORED))
    (again,) = rig.run(job(first, 20, logprobs=0))
    crowd = rig.run(
        job(prompt(2, 12), 95, temperature=1, seed=2, top_k=8),
        job(prompt(3, 14), 95, logprobs=0),
        job(prompt(1, 13), 18, grammar=grammar("[a-m]{6}-[0-9]+"), **SCORED),
        job(prompt(4, 11), 10, repetition_penalty=1.2),
    )
    script(rig, reference, skipping_first_branches)
    narrow = rig.run(*(job(first[:length], 12, logprobs=0) for length in range(1, 5)))
    reference.check(plain, again, *crowd, *narrow)
    assert again.request.num_cached_tokens == 64 and counted("retractions") > retractions
    assert min(outcome.tokens_per_round for outcome in (again, *crowd, *narrow)) > 2
    with_drafts = {round.mode for round, _ in rounds if round.num_nodes > len(round.entries)}
    assert with_drafts == set(ForwardMode) - {ForwardMode.DECODE}
    assert any(round.mode is ForwardMode.DECODE for round, _ in rounds)


@pytest.mark.parametrize("speculation", [False, True], ids=["plain rounds", "trees"])
def test_a_root_whose_mask_is_late_enters_the_state_once(hybrid, device, monkeypatch, speculation):
    """Each root is held back twice, starting with the last token of the prompt."""
    folder, reference = hybrid
    rig = script(Rig(folder, device=device, dtype="float32", **SIZES), reference, right_for(2))
    masker, num_asked = rig.verifier.grammar_masker, Counter()
    compute = masker._pool.compute

    def late_compute(trees, *args, **options):
        for tree in trees:
            num_asked[position := tree.request.state.num_tokens] += 1
            if num_asked[position] > 2:
                compute(trees, *args, **options)

    monkeypatch.setattr(scheduler, "PLAIN_ROUNDS_AFTER_LATE_MASK", 0)
    monkeypatch.setattr(masker._pool, "prefetch", lambda requests: None)
    monkeypatch.setattr(masker._pool, "compute", late_compute)
    rounds = record_rounds(rig)
    asked = job(prompt(5, 75), 10, grammar=grammar("[a-z]+"), speculation=speculation, **SCORED)
    (outcome,) = rig.run(asked)
    reference.check(outcome)
    assert max(run_lengths(outcome)) == (3 if speculation else 1)
    deferred = [round for round, entries in rounds if entries]
    assert deferred[0].mode is ForwardMode.MIXED and len(deferred) > 2 * len(run_lengths(outcome))
