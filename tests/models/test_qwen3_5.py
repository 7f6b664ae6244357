"""Qwen3.5, Qwen3.5-MoE and Qwen3-Next against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from longstride.errors import SetupError
from longstride.models.loader import checkpoint_views, quantized_weights, size_in_bytes
from longstride.models.registry import build_model, read_model_config
from longstride.router.text.generation_config import GenerationConfig
from longstride.settings_file import text_settings
from longstride.target_worker.weights import TargetWeights
from longstride.v1.worker_pb2 import WeightStep
from tests.support.fp8_models import QWEN
from tests.support.hybrid_models import FAMILIES, hybrid_config, hybrid_model, write_hybrid
from tests.support.rig import Rig, job
from tests.support.tiny_models import fix_weights
from tests.support.tree_logits import check_logits, tree_logits
from tests.support.weight_steps import streamed, update

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "text alone, tied, with a short convolution": (
        "qwen3_5_text",
        {"tie_word_embeddings": True, "linear_conv_kernel_dim": 2, "linear_num_value_heads": 2},
    ),
    "YaRN over half of a head, and biases": (
        "qwen3_5",
        {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "attention_bias": True},
    ),
    "some dense layers, and attention first": (
        "qwen3_next",
        {
            "layer_types": ["full_attention", "linear_attention"] * 2,
            "mlp_only_layers": [1],
            "norm_topk_prob": False,
        },
    ),
}


def read(family="qwen3_5", **settings):
    return read_model_config(hybrid_config(family, **settings), "model")


def serve(folder, **options):
    return Rig(folder, speculation="off", **options)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_node_has_the_logits_of_its_path(tmp_path, family, fp8):
    rig = check_logits(tmp_path, write_hybrid(tmp_path, family, fp8=fp8))
    attention = rig.verifier.model.layers[0].attention
    assert len(quantized_weights(attention)) == 2 * fp8 and bool(attention.ba_proj) == fp8


@pytest.mark.parametrize("variant", VARIANTS)
def test_settings_are_followed(tmp_path, variant):
    family, settings = VARIANTS[variant]
    check_logits(tmp_path, write_hybrid(tmp_path, family, **settings))


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_wrapper_that_transformers_saved_is_served(tmp_path, family):
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
    config = AutoConfig.for_model(**hybrid_config(family) | {"vision_config": vision})
    wrapper, text = AutoModelForImageTextToText.from_config(config), hybrid_model(family)
    wrapper.model.language_model, wrapper.lm_head = text.model, text.lm_head
    wrapper.save_pretrained(tmp_path)
    weights = TargetWeights(check_logits(tmp_path, wrapper.eval()).target)
    before = weights.fingerprint()
    assert not update(weights, *streamed(wrapper.state_dict()))
    assert weights.fingerprint() == before


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_near_to_float32_as_transformers_is(tmp_path, family):
    check_logits(tmp_path, write_hybrid(tmp_path, family), "bfloat16", "cuda")


@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_stays_near_float32(tmp_path, device, family):
    """A CPU quantizes on load. A GPU reads blocks, and quantizes the activations too."""
    # A deeper random model amplifies rounding, and so does a choice of experts.
    calm = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts_per_tok": 6}
    model = write_hybrid(tmp_path, family, fp8=device == "cuda", **calm)
    options = {"speculative_num_draft_tokens": 8, "max_batch_tokens": 16, "quantization": "fp8"}
    rig = Rig(tmp_path, device=device, **options)
    assert len(quantized_weights(rig.verifier.model.layers[0].attention)) == 2
    _, seen = tree_logits(rig, list(range(10, 50)))
    exact = torch.stack([model(torch.tensor([path])).logits[0, -1] for path, _ in seen[::3]])
    errors = torch.stack([logits for _, logits in seen[::3]]) - exact
    assert 0.01 < errors.norm() / exact.norm() < 0.3


def test_decay_rates_are_not_rounded_to_16_bits(tmp_path):
    stored = write_hybrid(tmp_path).model.layers[0].linear_attn
    model = serve(tmp_path, dtype="bfloat16").verifier.model
    served = model.layers[0].attention
    assert served.A_log.equal(stored.A_log) and served.dt_bias.equal(stored.dt_bias)
    assert served.in_proj.weight.dtype == torch.bfloat16
    assert size_in_bytes(model, torch.bfloat16) == sum(each.nbytes for each in model.parameters())


def test_random_weights_give_finite_logits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(hybrid_config("qwen3_5_moe_text")))
    (outcome,) = serve(tmp_path, random_weights=True).run(job([3, 4, 5], 4, logprobs=0))
    scores = [score.logprob for run in outcome.runs for score in run.scores]
    assert len(scores) == 4 and all(-10 < score < 0 for score in scores)


@pytest.mark.parametrize("quantization", ["auto", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_gives_what_a_fresh_start_would(tmp_path, family, quantization):
    old = write_hybrid(tmp_path / "old", family)
    write_hybrid(tmp_path / "new", family, seed=2, mtp=True)
    weights = TargetWeights(serve(tmp_path / "old", quantization=quantization).target)
    first = weights.fingerprint()
    second = serve(tmp_path / "new", quantization=quantization).replica.weights_fingerprint
    assert first != second
    for steps, expected in [
        ([WeightStep(folder=str(tmp_path / "new"))], second),
        (streamed(old.state_dict()), first),
        (streamed(load_file(tmp_path / "new" / "model.safetensors")), second),
    ]:
        assert not update(weights, *steps)
        assert weights.fingerprint() == expected


def test_a_wrapper_takes_an_update_from_its_language_model_saved_alone(tmp_path):
    write_hybrid(tmp_path / "old")
    hybrid_model(seed=2).save_pretrained(tmp_path / "new")
    weights = TargetWeights(serve(tmp_path / "old").target)
    assert not update(weights, WeightStep(folder=str(tmp_path / "new")))
    assert weights.fingerprint() == serve(tmp_path / "new").replica.weights_fingerprint


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3_5", "bd7bfea783ad83ad"),
        ("qwen3_5_moe", "af0b6a72c2ae06df"),
        ("qwen3_next", "b00921467f1797cb"),
    ],
)
def test_fingerprints_keep_their_values(tmp_path, family, expected):
    write_hybrid(tmp_path, family)
    fix_weights(tmp_path)
    assert serve(tmp_path).replica.weights_fingerprint == expected


@pytest.mark.parametrize("in_wrapper", [True, False])
def test_shared_settings_may_lie_at_either_level(tmp_path, in_wrapper):
    shared = {"tie_word_embeddings": True, "dtype": "float16", "quantization_config": QWEN}
    settings = hybrid_config()
    (settings if in_wrapper else settings["text_config"]).update(shared, eos_token_id=[0, 7])
    config = read_model_config(settings, "model")
    assert config.tie_word_embeddings and config.dtype == torch.float16 and config.quantization
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert GenerationConfig(tmp_path).eos_ids == {0, 7}
    assert text_settings(settings)["vocab_size"] == 96


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_modules_that_stay_in_16_bits_may_be_named_with_or_without_the_wrapper(prefix):
    plain = [f"{prefix}layers.1.linear_attn", f"{prefix}layers.2.linear_attn.out_proj"]
    model = build_model(read(quantization_config=QWEN | {"modules_to_not_convert": plain}))
    assert [len(quantized_weights(layer.attention)) for layer in model.layers] == [2, 0, 1, 2]


def test_yarn_beside_the_saved_parameters_keeps_their_base_and_fraction():
    saved = {"rope_theta": 1e7, "partial_rotary_factor": 0.5}
    added = read(rope_parameters=saved, rope_scaling=YARN)
    assert added == read(rope_parameters=saved | YARN) != read(rope_parameters=saved)
    assert len(added.layers[3].attention.rope.inv_freq) == 4


def test_attention_may_have_no_gate():
    views = dict(checkpoint_views(build_model(read(attn_output_gate=False))))
    assert views["layers.3.self_attn.q_proj.weight"].shape == (4 * 16, 32)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("linear_key_head_dim", 256),
        ("linear_value_head_dim", 0),
        ("linear_conv_kernel_dim", 1),
        ("linear_conv_kernel_dim", 5),
        ("linear_num_key_heads", 4),
        ("linear_num_value_heads", "6"),
        ("output_gate_type", "sigmoid"),
        ("attn_output_gate", "yes"),
        ("hidden_act", "gelu"),
        ("full_attention_interval", 0),
        ("full_attention_interval", 5),
        ("layer_types", ["linear_attention", "full_attention"]),
        ("partial_rotary_factor", 2),
        ("partial_rotary_factor", 0.2),
        ("partial_rotary_factor", 0.01),
        ("shared_expert_intermediate_size", -1),
        ("norm_topk_prob", "no"),
        ("num_experts_per_tok", 7),
        ("hidden_size", None),
    ],
)
def test_a_bad_setting_is_refused_by_name(key, value):
    with pytest.raises(SetupError, match=key):
        read("qwen3_5_moe", **{key: value})


def test_a_text_config_that_is_not_an_object_is_refused():
    with pytest.raises(SetupError, match="invalid text_config"):
        read_model_config(hybrid_config() | {"text_config": "qwen"}, "model")
