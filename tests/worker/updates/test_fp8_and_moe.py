"""An updated FP8 or mixture-of-experts model is the one that a fresh start would give."""

import pytest
import torch

from longstride.draft_worker.weights import DraftWeights
from longstride.target_worker.weights import TargetWeights
from longstride.v1.worker_pb2 import WeightStep
from tests.support.fp8_models import MOE, write_fp8
from tests.support.rig import Rig
from tests.support.tiny_models import write_head, write_target
from tests.support.updatable_pair import TREES, fresh_rounds, rounds_of
from tests.support.weight_steps import streamed, update


def fingerprint_of(folder, **options):
    return Rig(folder, speculation="off", **options).replica.weights_fingerprint


@pytest.mark.parametrize("quantization", ["auto", "fp8"])
def test_experts_follow_a_folder_and_the_tensors_of_transformers(tmp_path, quantization):
    old = write_target(tmp_path / "old", "qwen3_moe", **MOE)
    write_target(tmp_path / "new", "qwen3_moe", seed=2, **MOE)
    rig = Rig(tmp_path / "old", speculation="off", quantization=quantization)
    first, weights = rig.replica.weights_fingerprint, TargetWeights(rig.target)
    assert not update(weights, WeightStep(folder=str(tmp_path / "new")))
    assert first != weights.fingerprint()
    assert weights.fingerprint() == fingerprint_of(tmp_path / "new", quantization=quantization)
    assert not update(weights, *streamed(old.state_dict()))
    assert weights.fingerprint() == first


def test_an_fp8_checkpoint_takes_a_folder_like_it_and_refuses_the_rest_unchanged(tmp_path):
    for name, layout, seed in ("old", "qwen", 0), ("new", "qwen", 2), ("other", "channel", 2):
        write_fp8(tmp_path / name, layout, seed=seed)
    rig = Rig(tmp_path / "old", speculation="off")
    weights, key, ones = (
        TargetWeights(rig.target),
        "layers.0.mlp.up_proj.weight",
        torch.ones(48, 32),
    )
    for steps, cause in [
        ([WeightStep(folder=str(tmp_path / "other"))], "in quantization; restart"),
        (streamed({key: ones.to(torch.float8_e4m3fn)}), "send 16-bit ones"),
        (streamed({key + "_scale_inv": torch.ones(3, 1)}), "send 16-bit ones"),
        (streamed({key: ones / 0}), "not finite in FP8"),
    ]:
        assert cause in update(weights, *streamed({"norm.weight": ones[0]}), *steps)
    weights.refresh()
    assert weights.fingerprint() == fingerprint_of(tmp_path / "old")

    assert not update(weights, *streamed({key: 3 * ones}))
    with torch.no_grad():
        product = rig.verifier.model.layers[0].mlp.gate_up_proj(ones[:1])
    torch.testing.assert_close(product[0, 48:], torch.full([48], 96.0))
    assert not update(weights, WeightStep(folder=str(tmp_path / "new")))
    assert weights.fingerprint() == fingerprint_of(tmp_path / "new")


def test_a_rounded_drafter_takes_a_folder(tmp_path):
    write_target(tmp_path / "target", tie_word_embeddings=True)
    old, new = (write_head(tmp_path / str(seed), "dflash", seed) for seed in (0, 2))
    rig = Rig(tmp_path / "target", old, draft_quantization="fp8", **TREES)
    drafter = DraftWeights(rig.proposer, {"embedding": rig.verifier.model.head})
    assert not update(drafter, WeightStep(folder=str(new)))
    assert rounds_of(rig) == fresh_rounds(tmp_path / "target", new, draft_quantization="fp8")
