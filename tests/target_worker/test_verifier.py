"""Scripted drafts: what is accepted, where a run is cut, and what a bad draft can do."""

import pytest
import torch

from longstride.v1.job_pb2 import FINISH_ERROR, FINISH_STOP
from tests.support.engine_reference import (
    counted,
    other,
    prompt,
    right_for,
    run_lengths,
    skipping_first_branches,
)
from tests.support.rig import job
from tests.support.tiny_models import VOCAB


@pytest.mark.parametrize("k", [0, 1, 3, 8])
def test_a_draft_right_for_k_tokens_gives_runs_of_k_plus_one(tiny_rig, reference, k):
    names = "speculation_rounds", "speculation_drafted", "speculation_accepted", "generated_tokens"
    before = [counted(name) for name in names]
    count = 1 + 3 * (k + 1)
    jobs = job(prompt(0), count), job(prompt(1), count, temperature=1, seed=7)
    outcomes = tiny_rig(tree=right_for(k)).run(*jobs)
    reference.check(*outcomes)
    assert [run_lengths(outcome) for outcome in outcomes] == [[k + 1] * 3] * 2
    trees = 3 if k else 2  # The last token alone needs no draft.
    expected = [2 * 3, 2 * trees * min(k + 3, 8), 2 * 3 * k, 2 * count]
    assert [counted(name) - then for name, then in zip(names, before, strict=True)] == expected


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_a_path_that_skips_first_branches_across_page_edges(tiny_rig, reference, page_size):
    rig = tiny_rig(tree=skipping_first_branches, page_size=page_size)
    outcomes = rig.run(job(prompt(0), 31), job(prompt(1, 14), 31))
    reference.check(*outcomes)
    assert [run_lengths(outcome) for outcome in outcomes] == [[5] * 6] * 2


@pytest.mark.parametrize("kind", ["dflash", "eagle3", "standalone"])
def test_the_drafter_extends_over_such_a_path_as_it_would_a_prompt(tiny_rig, kind):
    def draft_kv(rig, job, positions):
        rig.run(job)
        drafter = rig.proposer.drafter
        return drafter.runner.pool.caches[0].tensor[
            :, :, drafter.runner.requests.kv_slots(0, torch.arange(positions))
        ]

    decoded = tiny_rig(kind, tree=skipping_first_branches)
    from_trees = draft_kv(decoded, job(prompt(0), 21), 29)
    text = decoded.verifier.requests.tokens[0, :30].tolist()
    from_prefill = draft_kv(tiny_rig(kind, max_batch_tokens=16), job(text, 1), 29)
    torch.testing.assert_close(from_trees, from_prefill, atol=1e-3, rtol=1e-3)


def test_a_rejected_draft_that_overflows_harms_nothing(tiny_rig, reference):
    text = prompt(0) + tiny_rig().run(job(prompt(0), 9))[0].tokens
    unused = max(set(range(VOCAB)) - set(text))
    rig = tiny_rig(tree=lambda truth: [(unused, 0), (truth[0], 0)])
    rig.verifier.model.embed_tokens.weight[unused] = torch.inf
    (outcome,) = rig.run(job(prompt(0), 9))
    assert outcome.tokens == text[-9:] and run_lengths(outcome) == [2] * 4


def test_of_equal_branches_the_deepest_wins(tiny_rig, reference):
    def twice(truth):
        return [(truth[0], 0), (other(truth[1]), 1), (truth[0], 0), (truth[1], 3), (truth[1], 0)]

    (outcome,) = tiny_rig(tree=twice).run(job(prompt(0), 13))
    reference.check(outcome)
    assert run_lengths(outcome) == [3] * 4


@pytest.mark.parametrize(
    ("table", "cell", "value"),
    [
        ("num_drafts", 0, 0),
        ("num_drafts", 0, -1),
        ("num_drafts", 0, 2**30),
        ("rounds", 0, 0),
        ("positions", 0, 3),
        ("tokens", (0, 2), VOCAB),
        ("tokens", (0, 2), -1),
        ("parents", (0, 2), 2),
        ("parents", (0, 2), 3),
        ("parents", (0, 2), -1),
    ],
)
def test_an_empty_or_malformed_tree_counts_as_its_root(tiny_rig, reference, table, cell, value):
    rig = tiny_rig(tree=right_for(3))
    write = rig.tamper

    def spoil(round):
        write(round)
        if round.entries[0].future_index == 0:
            getattr(rig.proposer.exchange.proposals, table)[cell] = value

    rig.tamper = spoil
    corrupted, sound = rig.run(job(prompt(0), 9), job(prompt(1), 9))
    reference.check(corrupted, sound)
    assert (run_lengths(corrupted), run_lengths(sound)) == ([1] * 8, [4, 4])
    assert not any(run.drafted for run in corrupted.runs)


def test_a_tree_deeper_than_the_reservation_counts_as_its_root(tiny_rig, reference):
    rig = tiny_rig("target", right_for(8), no_suffix=True, speculative_num_steps=2)
    (outcome,) = rig.run(job(prompt(0), 12))
    reference.check(outcome)
    assert run_lengths(outcome) == [1] * 11


def test_a_stop_token_or_the_length_cap_at_each_offset_of_a_run(tiny_rig, reference):
    rig = tiny_rig(tree=right_for(4))
    seeded = {"temperature": 3, "seed": 0}
    text = reference.unending(job(prompt(0), **seeded), 8)
    assert len(set(text)) == 8
    for count, token in enumerate(text, 1):
        stops = [text[-1], token]
        jobs = job(prompt(0), stop_token_ids=stops, **seeded), job(prompt(0), count, **seeded)
        both = job(prompt(0), count, stop_token_ids=stops, **seeded)
        outcomes = rig.run(*jobs, both)
        reference.check(*outcomes)
        assert [outcome.tokens for outcome in outcomes] == [text[:count]] * 3
        assert outcomes[0].finish == outcomes[2].finish == FINISH_STOP
        assert len(outcomes[0].runs) == 1 + -(-(count - 1) // 5)


def test_a_stop_token_in_a_rejected_branch_stops_nothing(tiny_rig, reference):
    text = reference.unending(job(prompt(0)), 12)
    stop = min(set(range(VOCAB)) - set(text))
    rig = tiny_rig(tree=lambda truth: [(stop, 0), (truth[0], 0), (stop, 2)])
    (outcome,) = rig.run(job(prompt(0), 12, stop_token_ids=[stop]))
    assert outcome.tokens == text


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", [None, "dflash", "eagle3"])
def test_logits_that_are_not_finite_fail_only_their_request(tiny_rig, reference, kind, value):
    rig = tiny_rig(kind, kv_tokens=160)
    controls = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.1, "logprobs": 1}
    sound, *doomed = (
        rig.submit(one)
        for one in (job(prompt(0), 12), job(prompt(1)), job(prompt(2), seed=1, **controls))
    )

    def corrupt_after_the_prefill(round):
        for outcome in doomed if round.number == 2 else ():
            slots = rig.verifier.requests.kv_slots(outcome.request.future_index, torch.arange(9))
            rig.verifier.pool.caches[0].tensor[1, 1, slots] = value

    rig.tamper = corrupt_after_the_prefill
    rig.run()
    for outcome in doomed:
        assert (outcome.finish, len(outcome.tokens)) == (FINISH_ERROR, 1)
        assert "not finite" in outcome.runs[-1].error
    # The same prompts, in the same slots and pages.
    reference.check(sound, *rig.run(*(outcome.request.job for outcome in [sound, *doomed])))
