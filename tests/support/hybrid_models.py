"""Tiny random Qwen3.5, Qwen3.5-MoE and Qwen3-Next checkpoints, in the layouts that are published.

They have the vocabulary, hidden size and depth of `tiny_models`, so its heads and tokenizer fit.
"""

import copy
import json
import math
import re

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.fp8_models import MOE, QWEN, published_tensors, round_in_place
from tests.support.tiny_models import TINY_CONFIG

FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
HYBRID_CONFIG = TINY_CONFIG | {
    "head_dim": 16,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_EXPERTS = MOE | {"shared_expert_intermediate_size": MOE["moe_intermediate_size"]}
_QWEN3_5 = {
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "mamba_ssm_dtype": "float32",
    "rope_parameters": _ROPE | {"mrope_interleaved": True, "mrope_section": [1, 1, 0]},
}
_QUANTIZED = re.compile(r".*(_proj|in_proj_(qkv|z|qkvz))\.weight")
_WRAPPER = "model.language_model."


def hybrid_settings(family="qwen3_5", **settings):
    """The language model's settings. `family` may also be qwen3_5_text or qwen3_5_moe_text."""
    family = family.removesuffix("_text")
    if family == "qwen3_next":
        text = HYBRID_CONFIG | _EXPERTS | {"model_type": family, "rope_theta": 100.0}
    else:
        text = HYBRID_CONFIG | _QWEN3_5 | {"model_type": f"{family}_text"}
    if family == "qwen3_5_moe":
        text = {key: value for key, value in text.items() if key != "intermediate_size"} | _EXPERTS
    return copy.deepcopy(text | settings)  # transformers edits it.


def hybrid_config(family="qwen3_5", **settings):
    """The whole config.json: qwen3_5 and qwen3_5_moe are multimodal wrappers."""
    text = hybrid_settings(family, **settings)
    if text["model_type"] == family:
        return text
    tied, vision = text.pop("tie_word_embeddings", False), {"model_type": family, "depth": 1}
    wrapper = {"model_type": family, "tie_word_embeddings": tied, "image_token_id": 95}
    return wrapper | {"text_config": text, "vision_config": vision}


def hybrid_model(family="qwen3_5", seed=0, noise=0.0, **settings):
    """The language model in transformers. `noise` blurs its weights."""
    config = AutoConfig.for_model(**hybrid_settings(family, **settings))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator, blur = (torch.Generator().manual_seed(each) for each in (seed, seed + 1))
    for name, parameter in model.named_parameters():
        values = _random_values(name, parameter.shape, generator)
        parameter.data.copy_(values + noise * torch.randn(parameter.shape, generator=blur))
    return model.eval().requires_grad_(False)


def _random_values(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if name.endswith("A_log"):  # Heads remember from under one token to hundreds.
        rates = torch.linspace(math.log(0.003), math.log(3), len(noise))
        return rates[noise.argsort()] + 0.1 * noise
    if name.endswith("linear_attn.norm.weight"):  # Every other norm adds 1 by itself.
        return 1 + 0.2 * noise
    scales = {"dt_bias": 0.5, "conv1d": 0.5, "norm": 0.2, "out_proj": 0.1}
    return noise * next((scale for part, scale in scales.items() if part in name), 0.25)


def write_hybrid(folder, family="qwen3_5", seed=0, noise=0.0, fp8=False, mtp=False, **settings):
    """Returns the transformers model, whose weights `fp8` rounds. `mtp` adds a random head."""
    model = hybrid_model(family, seed, noise, **settings)
    stacked = not fp8 and family != "qwen3_next"
    tensors = dict(model.state_dict().items() if stacked else published_tensors(model))
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if mtp:
        tensors |= _mtp_tensors(family, seed + 2, settings)
        settings = settings | {"mtp_num_hidden_layers": 1}
    config = hybrid_config(family, **settings)
    if "text_config" in config:
        tensors = {re.sub(r"^model\.", _WRAPPER, key): each for key, each in tensors.items()}
        tensors["model.visual.blocks.0.attn.qkv.weight"] = torch.ones(24, 8)
    if fp8:
        config["quantization_config"] = QWEN | {"modules_to_not_convert": _quantize(tensors)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: each.clone() for key, each in tensors.items()}, folder / "model.safetensors")
    return model


def _mtp_tensors(family, seed, settings):
    """A full-attention layer of the family, with the norms and the projection around it."""
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    decoder = hybrid_model(family, seed, **settings | one_layer).model
    tensors = {key: each for key, each in published_tensors(decoder) if "embed_tokens" not in key}
    hidden, generator = decoder.config.hidden_size, torch.Generator().manual_seed(seed)
    shapes = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden"), hidden)
    for name, shape in (shapes | {"fc": (hidden, 2 * hidden)}).items():
        tensors[f"{name}.weight"] = _random_values(name, shape, generator)
    return {f"mtp.{key}": each for key, each in tensors.items()}


def _quantize(tensors):
    """Replaces the large matrices with FP8 blocks, and lists the modules that it leaves alone."""
    plain = []
    for key, tensor in list(tensors.items()):
        if _QUANTIZED.fullmatch(key):
            tensors[key], tensors[f"{key}_scale_inv"] = round_in_place(tensor, "block")
        elif tensor.dim() > 1:
            plain.append(key.removesuffix(".weight"))
    return plain
