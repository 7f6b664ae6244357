"""A hybrid model gives plain decoding's text, and transformers', through each kind of cache hit."""

import time

import pytest
import torch

from longstride.scheduler import admission, snapshot_planner
from longstride.target_worker.sampling.grammar import GrammarState
from longstride.target_worker.sampling.mask_pool import MaskBudget
from tests.support.engine_reference import counted, grammar, prompt
from tests.support.hybrid_models import write_hybrid
from tests.support.rig import Rig, job
from tests.support.tiny_models import write_head, write_tokenizer

PAGE = 4


@pytest.fixture(autouse=True)
def short_distances(monkeypatch):
    """Shrink the distances between snapshots to suit short prompts."""
    monkeypatch.setattr(admission, "MIN_SHARED_PREFILL_TOKENS", 16)
    monkeypatch.setattr(snapshot_planner, "MIN_SHARED_TOKENS", 16)
    monkeypatch.setattr(snapshot_planner, "MIN_SHARED_TOKENS_AFTER_TURN", 24)
    monkeypatch.setattr(snapshot_planner, "ROLLING_TOKENS", 12)
    monkeypatch.setattr(snapshot_planner, "QUESTION_TOKENS", 48)


class Hybrid:
    """A tiny hybrid with an EAGLE-3 head, whose pages depend on the token after them."""

    def __init__(self, folder):
        self.folder, self.model = folder, write_hybrid(folder / "target")
        write_tokenizer(folder / "target")
        write_head(folder / "eagle3", "eagle3")
        self.plain = Rig(folder / "target", speculation="off", dtype="float32", state_snapshots=0)

    def rig(self, **options):
        sizes = {"speculative_num_draft_tokens": 8, "page_size": PAGE, "dtype": "float32"}
        return Rig(self.folder / "target", self.folder / "eagle3", **sizes | options)

    def job(self, tokens, max_tokens=4):
        """Return a job that predicts its own answer, so that its drafts are accepted."""
        (plain,) = self.plain.run(job(tokens, max_tokens))
        return job(tokens, max_tokens, prediction=plain.tokens, logprobs=0)

    def check(self, outcome):
        asked = outcome.request.job
        logits = self.model(torch.tensor([[*asked.prompt, *outcome.tokens]])).logits[0]
        best = logits[len(asked.prompt) - 1 : -1].log_softmax(1).max(1)
        assert outcome.tokens == asked.prediction == best.indices.tolist()
        logprobs = torch.tensor([score.logprob for run in outcome.runs for score in run.scores])
        torch.testing.assert_close(logprobs, best.values, atol=1e-3, rtol=0)

    def cached(self, rig, *prompts, max_tokens=4):
        """Run the prompts at once, check their answers, and return the length of each hit."""
        self.outcomes = rig.run(*(self.job(tokens, max_tokens) for tokens in prompts))
        for outcome in self.outcomes:
            self.check(outcome)
        return [outcome.request.num_cached_tokens for outcome in self.outcomes]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return Hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def rig(hybrid):
    return hybrid.rig()


def test_a_prompt_that_is_repeated_extended_or_rewritten_at_its_end(hybrid, rig):
    first = prompt(0, 43)
    assert hybrid.cached(rig, first) == [0]
    later = first, first + prompt(1), first[:-5] + prompt(2)
    assert hybrid.cached(rig, *later) == [32, 32, 32]


@pytest.mark.parametrize("max_tokens", [25, 28])
def test_a_turn_that_continues_an_answer_whose_runs_passed_the_snapshot(hybrid, rig, max_tokens):
    first = prompt(max_tokens, 21)
    hybrid.cached(rig, first, max_tokens=max_tokens)
    (answer,) = hybrid.outcomes
    assert answer.tokens_per_round > 2
    (hit,) = hybrid.cached(rig, first + answer.tokens + prompt(3))
    assert hit >= len(first) + max_tokens - snapshot_planner.ROLLING_TOKENS - PAGE


@pytest.mark.parametrize("predicts", [False, True], ids=["plain rounds", "trees"])
def test_a_second_turn_and_its_repeat_on_each_device(hybrid, device, predicts):
    rig, first = hybrid.rig(device=device), prompt(17, 101)
    asked = hybrid.job(first, 30)
    asked.speculation = predicts
    (answer,) = rig.run(asked)
    hybrid.check(answer)
    assert (answer.tokens_per_round > 2) == predicts
    hits = hybrid.cached(rig, first + answer.tokens + prompt(18), first)
    assert hits[0] >= 116 and hits[1] == 92


def test_a_root_that_waits_for_its_mask_enters_a_snapshot_once(hybrid, monkeypatch):
    compute_mask = GrammarState._compute_mask

    def late_mask(state, phase):
        time.sleep(0.03)
        return compute_mask(state, phase)

    monkeypatch.setattr(GrammarState, "_compute_mask", late_mask)
    rig, first = hybrid.rig(), prompt(19, 21)
    rig.verifier.grammar_masker.budget = MaskBudget(overrun_wait=0, background_wait=0)
    rig.submit(job(prompt(20), 200, speculation=False))  # A round never waits while this can emit.
    slow, rounds = rig.submit(job(first, 20, grammar=grammar("[a-z]+"))), 0
    while not slow.request.ended:
        rounds += rig.step()
    assert rounds > len(slow.tokens) + 2
    for request in list(rig.scheduler.running):
        rig.scheduler.end(request)
    assert hybrid.cached(rig, first + slow.tokens + prompt(21))[0] > len(first)


def test_questions_on_one_document(hybrid, rig):
    document = prompt(4, 100)
    hits = [hybrid.cached(rig, document + prompt(seed, 20)) for seed in (5, 6, 7)]
    assert hits == [[0], [72], [100 - PAGE]]  # The last page's key covers the question's start.


def test_a_system_prompt_and_equal_prompts_that_arrive_together(hybrid, rig):
    prompts = [prompt(8, 25) + prompt(seed, 36) for seed in (9, 10, 9)]
    assert hybrid.cached(rig, *prompts) == [0, 24, 52]


@pytest.mark.parametrize("chunk", [11, 16, 31, 33])
def test_a_snapshot_at_or_near_the_edge_of_a_chunk(hybrid, chunk):
    rig, first = hybrid.rig(max_batch_tokens=chunk), prompt(11, 43)
    assert [hybrid.cached(rig, first) for _ in range(2)] == [[0], [32]]


def test_retracted_requests_resume_from_snapshots(hybrid):
    rig, before = hybrid.rig(kv_tokens=144), [counted("retractions"), counted("snapshot_hits")]
    hybrid.cached(rig, *(prompt(seed, 21) for seed in (12, 13, 14)), max_tokens=40)
    assert counted("retractions") > before[0] and counted("snapshot_hits") > before[1]


def test_the_head_drafts_after_a_hit_what_it_drafts_without_one(hybrid):
    rig, trees = hybrid.rig(no_suffix=True), []
    proposals = rig.proposer.exchange.proposals
    rig.tamper = lambda round: trees.extend(proposals.tokens[: round.num_trees].tolist())
    first = prompt(15, 43)
    hybrid.cached(rig, first[:32] + prompt(16, 11))  # Only the token after its snapshot differs.
    trees.clear()
    assert hybrid.cached(rig, first, max_tokens=6) == [0]
    cold, trees[:] = trees[:], []
    assert hybrid.cached(rig, first, max_tokens=6) == [32]
    assert trees == cold != []
