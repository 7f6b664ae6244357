"""Every drafter with FP8 and mixture-of-experts targets, and in those forms itself."""

import pytest
import torch

from tests.support.fp8_models import MOE, QWEN, set_quantization, write_fp8
from tests.support.lattice_probe import PROMPT, drafting_rig, record
from tests.support.rig import Rig, job
from tests.support.tiny_models import greedy, write_head, write_target

# So wide that even a random head is often accepted.
WIDE = {"no_suffix": True, "speculative_num_draft_tokens": 32, "speculative_eagle_topk": 16}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    moe = write_target(folder / "moe", "qwen3_moe", **MOE)
    fp8 = write_fp8(folder / "fp8", "qwen", "qwen3_moe", mlp_only_layers=[0, 2], **MOE)
    return {
        name: (folder / name, greedy(m, PROMPT, 40)) for name, m in [("moe", moe), ("fp8", fp8)]
    }


@pytest.mark.parametrize("target, draft_quantization", [("moe", "auto"), ("fp8", "fp8")])
@pytest.mark.parametrize("kind", ["dflash", "dspark", "eagle", "eagle3", "standalone"])
def test_every_drafter_is_accepted(targets, tmp_path, kind, target, draft_quantization):
    folder, script = targets[target]
    if kind == "standalone":
        dense = {"mlp_only_layers": [0, 2]} if target == "fp8" else {}
        write_target(tmp_path, "qwen3_moe", noise=0.005, **MOE | dense)
    else:
        write_head(tmp_path, kind)
    rig = Rig(
        folder, tmp_path, draft_quantization=draft_quantization, speculative_num_steps=2, **WIDE
    )
    (outcome,) = rig.run(job(PROMPT, 40))
    assert outcome.tokens == script
    assert outcome.tokens_per_round > (2.5 if kind == "standalone" else 1)
    types = {weight.dtype for weight in rig.proposer.drafter.model.parameters()}
    assert (torch.uint8 in types) == (draft_quantization == "fp8")


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_a_rounded_head_drafts_nearly_as_its_original(targets, tmp_path, kind):
    """The head's config also holds a quantization_config, as if copied from its target's."""
    folder, script = targets["fp8"]
    set_quantization(write_head(tmp_path, kind), QWEN)
    scores = []
    for flag in "auto", "fp8":
        rig = drafting_rig(folder, tmp_path, draft_quantization=flag, speculative_eagle_topk=1)
        outcome, offers = record(rig, PROMPT, 12, script)
        assert outcome.tokens == script[:12] and outcome.tokens_per_round > 1.5
        scores.append(torch.tensor([offer.states[()][1] for offer in offers]))
    assert 0 < (scores[0] - scores[1]).abs().mean() < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["auto", "fp8"])
@torch.no_grad()
def test_a_gpu_has_nearly_the_logits_of_a_cpu(tmp_path, quantization):
    write_target(tmp_path, "qwen3_moe", **MOE | {"num_experts_per_tok": 6}, mlp_only_layers=[1])
    logits = []
    for device in "cpu", "cuda":
        rig = Rig(tmp_path, device=device, dtype="float32", quantization=quantization)
        rig.run(job(PROMPT, 1))
        logits.append(rig.verifier.logits[0].cpu())
    error = (logits[0] - logits[1]).norm() / logits[0].norm()
    assert error < (0.3 if quantization == "fp8" else 1e-2)
