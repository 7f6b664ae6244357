"""What the MTP head drafts: against a reference in plain torch, and after training."""

import pytest
import torch

from longstride.check import trial
from longstride.cli.main import main
from tests.support.draft_oracles import HOT, widen
from tests.support.hybrid_models import write_hybrid
from tests.support.lattice_probe import (
    PROMPT,
    assert_offers_follow,
    assert_same_offers,
    drafting_rig,
    record,
)
from tests.support.mtp_models import (
    ReferenceHead,
    head_tensors,
    replace_head,
    train_head,
    write_learnable_hybrid,
)
from tests.support.rig import Rig, job
from tests.support.tiny_models import greedy

DEPTH = 3
CHAIN = {"no_suffix": True, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 5}


def compare(folder, model, logits, **options):
    script = greedy(model, PROMPT, 10)
    rig = drafting_rig(folder, None, speculative_num_steps=DEPTH, dtype="float32", **options)
    outcome, offers = record(rig, PROMPT, len(script), script)
    assert outcome.tokens == script
    assert_offers_follow(offers, logits, DEPTH)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {"tie_word_embeddings": True}),
        ("qwen3_5", {"fp8": True}),
        ("qwen3_5_moe", {"fp8": True}),
        ("qwen3_next", {}),
    ],
)
def test_the_lattice_is_the_references(tmp_path, family, settings):
    model = write_hybrid(tmp_path, family, mtp=True, **settings)
    compare(tmp_path, model, ReferenceHead(model, head_tensors(tmp_path)).logits)


def test_an_fp8_checkpoint_may_hold_a_16_bit_head_with_stacked_experts(tmp_path):
    model = write_hybrid(tmp_path, "qwen3_5_moe", mtp=True, fp8=True)
    tensors, experts = head_tensors(tmp_path), "mtp.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([tensors[f"{experts}.{i}.{part}_proj.weight"] for i in range(6)])
        for part in ("gate", "up", "down")
    )
    stacks = {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    replace_head(tmp_path, {k: v for k, v in tensors.items() if experts not in k} | stacks)
    compare(tmp_path, model, ReferenceHead(model, tensors).logits)


def test_a_token_map_cuts_the_lm_head(tmp_path):
    model = write_hybrid(tmp_path, mtp=True)
    head, hot = ReferenceHead(model, head_tensors(tmp_path)), str(tmp_path / "hot.pt")
    torch.save(HOT.tolist(), hot)
    compare(tmp_path, model, lambda *at: widen(head.logits(*at)[HOT]), speculative_token_map=hot)


def test_a_prefix_cache_hit_changes_no_draft(tmp_path):
    """The head's KV at a position depends on the next token, so prompts part at a page's end."""
    write_hybrid(tmp_path, mtp=True)
    warm, cold = (drafting_rig(tmp_path, None, page_size=4, dtype="float32") for _ in range(2))
    first, second, third = (PROMPT * 4 + [ending] * 16 for ending in (5, 6, 7))
    for prompt in first, second:
        warm.run(job(prompt, 2))
    (hit, offers), (miss, expected) = (record(rig, third, 6) for rig in (warm, cold))
    assert (hit.request.num_cached_tokens, miss.request.num_cached_tokens) == (
        4 * len(PROMPT) - 4,
        0,
    )
    assert hit.tokens == miss.tokens
    assert_same_offers(offers, expected)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder, the target's answer, and the tokens a round before training."""
    folder = tmp_path_factory.mktemp("trained")
    model = write_learnable_hybrid(folder, mtp=True)
    (before,) = Rig(folder, **CHAIN).run(job(PROMPT, 24))
    train_head(folder, model)
    return folder, greedy(model, PROMPT, 24), before.tokens_per_round


def test_a_trained_head_is_accepted_also_after_a_prefix_cache_hit(trained, device):
    folder, answer, untrained = trained
    rig = Rig(folder, device=device, dtype="float32", page_size=4, **CHAIN)
    (first,), (again,) = rig.run(job(PROMPT, 24)), rig.run(job(PROMPT, 24))
    assert first.tokens == again.tokens == answer
    assert again.request.num_cached_tokens and not first.request.num_cached_tokens
    assert again.tokens_per_round == first.tokens_per_round > 3.5 > 2 * untrained


@pytest.mark.gpu
def test_a_trained_head_is_accepted_in_fp8_as_a_tree(trained):
    options = {"dtype": "bfloat16", "draft_quantization": "fp8", "speculative_num_draft_tokens": 64}
    rig = Rig(trained[0], device="cuda", no_suffix=True, **options)
    outcomes = rig.run(*(job(PROMPT[start:], 40) for start in range(4)))
    assert min(outcome.tokens_per_round for outcome in outcomes) > 3.5


def test_check_tests_the_models_own_head(trained, monkeypatch, capsys):
    monkeypatch.setattr(trial, "_prompts", lambda *_: [PROMPT])
    monkeypatch.setattr(trial, "ANSWER_TOKENS", 24)
    assert main(["check", str(trained[0]), "--device=cpu"]) == 0
    report = capsys.readouterr().out
    assert "mtp" in report and "2 of 2 answers equal" in report and "This pair works." in report
