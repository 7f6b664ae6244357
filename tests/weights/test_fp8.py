"""FP8 checkpoints serve the weights that they hold, and other formats are refused by name."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.config import Config
from longstride.drafters.registry import target_config
from longstride.errors import SetupError
from longstride.models.registry import read_model_config
from tests.support.fp8_models import (
    LAYOUTS,
    MOE,
    NUMBERS,
    QWEN,
    compressed,
    published_tensors,
    round_in_place,
    set_quantization,
    write_fp8,
)
from tests.support.lattice_probe import PROMPT
from tests.support.rig import Rig, job
from tests.support.tiny_models import TINY_CONFIG, greedy, write_target


@torch.no_grad()
def served(folder, model, **options):
    """Checks the logits against those of `model`, and returns the names of the FP8 matrices."""
    rig = Rig(folder, speculation="off", **options)
    rig.run(job(PROMPT, 1))
    exact = model(torch.tensor([PROMPT])).logits[0, -1]
    torch.testing.assert_close(rig.verifier.logits[0], exact, atol=3e-4, rtol=0)
    return [name for name, p in rig.verifier.model.named_parameters() if p.dtype == torch.uint8]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(tmp_path, layout, family):
    model = write_fp8(tmp_path, layout, family, **MOE if family == "qwen3_moe" else {})
    assert len(served(tmp_path, model, quantization="fp8" if layout == "qwen" else "auto")) == 16


@pytest.mark.parametrize(
    "layout, section",
    [
        ("qwen", QWEN | {"modules_to_not_convert": ["model.layers.1", "k_proj", "mlp.gate"]}),
        ("channel", compressed("channel", [r"re:model\.layers\.1\.", "re:.*k_proj"])),
    ],
)
def test_ignored_modules_stay_wide_and_so_does_what_is_fused_with_them(tmp_path, layout, section):
    model = write_fp8(tmp_path, layout, plain=["layers.1.", "k_proj"], section=section)
    names = served(tmp_path, model)
    assert len(names) == 9 and not any("qkv" in name or ".1." in name for name in names)


@pytest.mark.parametrize("layout", ["qwen", "channel"])
def test_scales_are_laid_out_as_the_kernels_read_them(tmp_path, layout):
    """The references take any strides, so nothing else on a CPU would notice."""
    write_fp8(tmp_path, layout, "qwen3_moe", **MOE)
    model = Rig(tmp_path, speculation="off", dtype="bfloat16").verifier.model
    scales = [each for name, each in model.named_parameters() if name.endswith(".scales")]
    assert {(each.stride(-2), each.dtype) for each in scales} == {(1, torch.float32)}


def test_experts_stacked_by_transformers(tmp_path):
    model = write_fp8(tmp_path, "qwen", "qwen3_moe", **MOE)
    tensors = load_file(file := tmp_path / "model.safetensors")
    for layer in range(4):
        owner = f"model.layers.{layer}.mlp.experts"
        for stack, parts in (
            ("gate_up_proj", ["gate_proj", "up_proj"]),
            ("down_proj", ["down_proj"]),
        ):
            for end in "", "_scale_inv":
                each = [
                    [tensors.pop(f"{owner}.{e}.{p}.weight{end}") for p in parts] for e in range(6)
                ]
                tensors[f"{owner}.{stack}{end}"] = torch.stack([torch.cat(own) for own in each])
    save_file(tensors, file)
    assert len(served(tmp_path, model)) == 16


def test_the_flag_rounds_each_line_of_the_layers_and_changes_the_fingerprint(tmp_path):
    model = write_target(tmp_path, "qwen3_moe", mlp_only_layers=[1], **MOE)
    assert not served(tmp_path, model)
    for key, tensor in published_tensors(model):
        if key.endswith("_proj.weight"):
            round_in_place(tensor, "channel")
    assert len(served(tmp_path, model, quantization="fp8")) == 16
    rigs = [Rig(tmp_path, speculation="off", quantization=q) for q in ("auto", "fp8", "fp8")]
    wide, first, second = (rig.replica.weights_fingerprint for rig in rigs)
    assert wide != first == second


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_random_weights_in_16_bits(tmp_path, dtype):
    write_target(tmp_path, "qwen3_moe", **MOE)
    rig = Rig(tmp_path, random_weights=True, quantization="fp8", dtype=dtype)
    assert len(rig.run(job(PROMPT, 3))[0].tokens) == 3
    assert 0 < rig.verifier.logits[0].std() < 1


def test_a_tied_model_may_store_both_tables_in_fp8(tmp_path):
    write_fp8(tmp_path, "channel", tie_word_embeddings=True)
    tensors = load_file(file := tmp_path / "model.safetensors")
    table = tensors.pop("model.embed_tokens.weight").to(torch.float8_e4m3fn)
    for name in "model.embed_tokens", "lm_head":
        tensors |= {f"{name}.weight": table.clone(), f"{name}.weight_scale": torch.ones(1)}
    save_file(tensors, file)
    assert Rig(tmp_path).verifier.model.head.equal(table.float())


def test_an_fp8_checkpoint_drafts_for_its_original(tmp_path):
    target = write_target(tmp_path / "target", "qwen3")
    write_fp8(tmp_path / "draft", "qwen")
    rig = Rig(tmp_path / "target", tmp_path / "draft", speculative_num_draft_tokens=8)
    (outcome,) = rig.run(job(PROMPT, 24))
    assert outcome.tokens == greedy(target, PROMPT, 24) and outcome.tokens_per_round > 2


def scheme(**changes):
    section = compressed("channel")
    section["config_groups"]["group_0"] |= changes
    return section


KV_SCHEME = {"kv_cache_scheme": NUMBERS | {"strategy": "tensor"}}
ATTENTION_ONLY = {"targets": ["Qwen3Attention"], "weights": None, "input_activations": NUMBERS}


def add_scales(folder, *names):
    tensors = load_file(file := folder / "model.safetensors")
    added = {f"model.layers.1.self_attn.{name}": torch.tensor([0.03]) for name in names}
    save_file(tensors | added, file)


@pytest.mark.parametrize(
    "layout, section, scales",
    [
        ("channel", compressed("channel") | KV_SCHEME, ["k_scale", "v_scale", "k_zero_point"]),
        ("channel", scheme(output_activations=NUMBERS), ["k_proj.output_scale"]),
        ("autofp8", LAYOUTS["autofp8"][0] | {"kv_cache_scheme": "static"}, ["kv_scale"]),
        ("qwen", QWEN, ["k_proj.k_scale", "q_scale", "prob_scale", "q_proj.input_scale"]),
    ],
)
def test_scales_of_the_kv_cache_and_activations_are_logged(
    tmp_path, caplog, layout, section, scales
):
    model = write_fp8(tmp_path, layout, section=section, num_hidden_layers=2)
    add_scales(tmp_path, *scales)
    caplog.set_level("INFO")
    assert len(served(tmp_path, model)) == 8
    assert all(name.rpartition(".")[2] in caplog.text for name in scales)


@pytest.mark.parametrize("groups", [None, {"attention": ATTENTION_ONLY}])
def test_a_checkpoint_that_quantizes_only_its_kv_cache_is_a_16_bit_one(tmp_path, caplog, groups):
    model = write_target(tmp_path, "qwen3", num_hidden_layers=2)
    model.save_pretrained(tmp_path)
    add_scales(tmp_path, "k_scale", "v_scale")
    section = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": groups}
    set_quantization(tmp_path, section | KV_SCHEME)
    caplog.set_level("INFO")
    assert served(tmp_path, model) == []
    assert "quantized KV cache" in caplog.text
    assert target_config(Config(str(tmp_path), quantization="fp8")).quantization.on_load


@pytest.mark.parametrize(
    "section, cause",
    [
        *(
            ({"quant_method": m}, rf"\({m}\)")
            for m in ("gptq", "bitsandbytes", "mxfp4", "modelopt")
        ),
        (QWEN | {"fmt": "e5m2"}, "e5m2 weights"),
        (QWEN | {"expert_dtype": "fp4"}, "fp4 weights"),
        (QWEN | {"weight_block_size": [128, 100]}, "blocks of 100 columns"),
        (QWEN | {"weight_block_size": [128]}, "invalid quantization_config.weight_block_size"),
        (compressed("channel", type="int"), "int8 weights"),
        (compressed("tensor_group", num_bits=4), "float4 weights"),
        (compressed("channel", symmetric=False), "asymmetric float8"),
        (compressed("group"), "strategy group"),
        (compressed("channel", ["re:("]), "bad pattern"),
        (compressed("channel") | {"sparsity_config": {"format": "sparse-bitmask"}}, "bitmask"),
        (compressed("channel") | {"transform_config": {"config_groups": {}}}, "transforms"),
        (scheme(format="mxfp8-quantized"), "mxfp8-quantized"),
        (scheme(input_activations={"type": "int"}), "int8 activations"),
    ],
)
def test_other_schemes_are_refused_by_name(section, cause):
    with pytest.raises(SetupError, match=cause):
        read_model_config(
            TINY_CONFIG | {"model_type": "llama", "quantization_config": section}, "model"
        )


WEIGHT = "model.layers.0.mlp.down_proj.weight"
SCALES = WEIGHT + "_scale_inv"


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({SCALES: None}, "lacks tensors: layers.0.mlp.down_proj.weight_scale"),
        ({SCALES: torch.ones(2, 3)}, "does not fit its scales"),
        ({SCALES: torch.ones(2, 2, dtype=torch.uint8)}, "does not fit its scales"),
        ({WEIGHT: torch.ones(32, 48), SCALES: None}, "says that it is FP8"),
        ({WEIGHT: torch.ones(32, 48)}, "unexpected tensors: layers.0.mlp.down_proj.weight_scale"),
        ({WEIGHT: torch.ones(32, 48).to(torch.float8_e5m2), SCALES: None}, "float8_e5m2"),
        ({WEIGHT + "_zero_point": torch.ones(1)}, "unexpected tensors: .*zero_point"),
        ({WEIGHT.replace("weight", "pre_quant_scale"): torch.ones(48)}, "unexpected .*pre_quant"),
        ({}, "unexpected tensors: .*weight_scale_inv.* has no quantization_config"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, changes, cause):
    write_fp8(tmp_path, "qwen", num_hidden_layers=2)
    tensors = load_file(file := tmp_path / "model.safetensors") | changes
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, file)
    set_quantization(tmp_path, QWEN if changes else None)
    with pytest.raises(SetupError, match=cause):
        Rig(tmp_path, speculation="off")
