"""Which drafters are quantized to FP8, and what that covers."""

import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.config import Config
from longstride.drafters import base
from longstride.drafters.registry import open_drafter, target_config
from longstride.layers.linear import Linear
from longstride.weights.quantization import fp8
from longstride.weights.quantization.base import dense
from longstride_kernels.gemm.fp8 import E4M3, dequantize, quantize
from tests.support.fp8_models import QWEN, set_quantization
from tests.support.paths import SHAPES
from tests.support.rig import Rig, job
from tests.support.tiny_models import write_head, write_target

# So wide that even a random head is often accepted.
TREES = {"no_suffix": True, "speculative_num_draft_tokens": 32, "speculative_eagle_topk": 16}
TREES |= {"speculative_num_steps": 2}


def answer(rig):
    return rig.run(*(job(list(range(start, start + 20)), 40) for start in range(10, 70, 10)))


@pytest.mark.parametrize(
    ("flag", "hopper", "least", "rounded"),
    [
        ("auto", True, 4096, True),
        ("auto", True, 4097, False),
        ("auto", False, 4096, False),
        ("unquant", True, 4096, False),
        ("fp8", False, 4097, True),
    ],
)
def test_auto_rounds_a_wide_drafter_on_hopper(monkeypatch, flag, hopper, least, rounded):
    monkeypatch.setattr(base, "pdl_options", lambda device: {"USE_PDL": hopper})
    monkeypatch.setattr(base, "FP8_MIN_HIDDEN_SIZE", least)
    model, head = str(SHAPES / "qwen3-8b"), str(SHAPES / "qwen3-8b-dflash")
    config = Config(model, draft=head, random_weights=True, draft_quantization=flag)
    draft = open_drafter(config, target_config(config), torch.device("cuda:0"))
    found = {each.format is not None for each in draft.model.modules() if isinstance(each, Linear)}
    assert found == {rounded} == {bool(draft.fp8_lm_head)}


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark", "eagle", "eagle3", "standalone"])
def test_every_product_is_fp8_and_as_much_is_accepted(tmp_path, monkeypatch, caplog, kind):
    """Activations are rounded too, as on a GPU."""
    target, draft = tmp_path / "target", tmp_path / "draft"
    write_target(target)
    write_target(draft, noise=0.02) if kind == "standalone" else write_head(draft, kind)
    monkeypatch.setattr(fp8, "quantize_activations", quantize)
    caplog.set_level(logging.INFO)
    rigs = {}
    for flag in "unquant", "fp8":
        rigs[flag] = Rig(target, draft, draft_quantization=flag, **TREES)
        assert ("quantized to FP8" in caplog.text) == (flag == "fp8")
    drafter = rigs["fp8"].proposer.drafter
    wide = {
        name
        for name, each in drafter.model.named_modules()
        if isinstance(each, Linear) and each.format is None
    }
    kept = {"embed_tokens", "lm_head", "markov_w1", "kernel_projection", "hidden_projection"}
    assert {name.rpartition(".")[2] for name in wide} <= kept
    before, after = (answer(rig) for rig in rigs.values())
    assert [each.tokens for each in after] == [each.tokens for each in before]
    accepted = [sum(each.tokens_per_round - 1 for each in run) for run in (before, after)]
    assert accepted[1] > 0.85 * accepted[0] > 0.4

    drafter.fp8_lm_head.weight.fill_(0x7F)  # NaN, to show that the logits come from the copy
    answer(rigs["fp8"])
    assert rigs["fp8"].proposer.num_faults > 0


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_random_weights_are_rounded_beside_a_16_bit_pool(tmp_path, kind):
    write_target(tmp_path / "target")
    options = {"random_weights": True, "draft_quantization": "fp8", "dtype": "bfloat16"}
    rig = Rig(tmp_path / "target", write_head(tmp_path / "draft", kind), **TREES | options)
    answer(rig)
    assert (
        rig.proposer.drafter.runner.pool.caches[0].tensor.dtype == torch.bfloat16
        and rig.proposer.num_faults == 0
    )


def test_an_fc_that_is_stored_in_blocks_is_rounded_by_lines(tmp_path):
    write_target(tmp_path / "target")
    file = write_head(tmp_path / "draft", "dflash") / "model.safetensors"
    set_quantization(file.parent, QWEN | {"weight_block_size": [1, 32]})
    tensors = load_file(file)
    fc = quantize(tensors["fc.weight"], 32)
    stored = {"fc.weight": fc.values.view(E4M3), "fc.weight_scale_inv": fc.scales.contiguous()}
    save_file(tensors | stored, file)
    for flag, error in ("unquant", 0), ("fp8", 1 / 16):
        rig = Rig(tmp_path / "target", file.parent, draft_quantization=flag)
        served = dense(rig.proposer.drafter.model.fc.matrix)
        torch.testing.assert_close(served, dequantize(fc), rtol=error, atol=1e-4)


def test_rounding_in_slices_changes_nothing(monkeypatch):
    monkeypatch.setattr(fp8, "_CHUNK_ELEMENTS", 100)
    source, weight = torch.randn(50, 32), Linear(32, 50, method=fp8.empty_fp8).matrix
    weight.copy_(source)
    assert dense(weight).equal(dequantize(quantize(source)))
