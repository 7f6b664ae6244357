"""Tells whether two targets compute the same thing.

Replicas of different releases compare fingerprints, so a model's fingerprint may never change.
Tests pin one for each version of the settings' text.
"""

import hashlib
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any

import torch

from longstride.layers.attention.gqa import GQAConfig
from longstride.layers.mlp import MLPConfig
from longstride.layers.moe import MoEConfig
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder
from longstride.target_worker.parallel.gather import ShardedWeights

_WORDS = 512  # of 8 bytes, in each sum
_V1_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")  # Never add to this.


def fingerprint(model: Decoder) -> str:
    """Hash the settings and every weight. The device first sums each 4 KiB as integers.

    Every rank calls this. Rank 0 gets what it would get without the others.
    """
    digest = hashlib.sha256(describe_settings(model.config, model.head.dtype).encode())
    parameters = ([each] for each in model.parameters())
    for pieces in parameters if model.tp.size == 1 else ShardedWeights(model).gather():
        rest = model.head.new_empty(0, dtype=torch.uint8)
        for piece in pieces:
            raw = piece.detach().reshape(-1).view(torch.uint8)
            raw = torch.cat([rest, raw]) if len(rest) else raw
            blocks = len(raw) // (8 * _WORDS)
            words, rest = raw.tensor_split([blocks * 8 * _WORDS])
            if blocks:
                digest.update(words.view(torch.int64).view(blocks, -1).sum(1).cpu().numpy().data)
        digest.update(rest.cpu().numpy().data)
    return digest.hexdigest()[:16]


def describe_settings(config: ModelConfig, dtype: torch.dtype) -> str:
    """Return the text that is hashed before the weights, for a model served in `dtype`."""
    if config.model_type in _V1_FAMILIES:
        return _describe_v1(config, dtype)
    # The context changes no logit, and the weights show how they are quantized.
    return _describe_v2(replace(config, max_positions=0, dtype=dtype, quantization=None))


def _describe_v2(value: Any) -> str:
    """List the fields that are not at a default, so adding one with a default changes no text."""
    if is_dataclass(value):
        settings = ((each.name, getattr(value, each.name), each.default) for each in fields(value))
        listed = (
            f"{k}={_describe_v2(v)}"
            for k, v, default in settings
            if default is MISSING or v != default
        )
        return f"({', '.join(listed)})"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_describe_item, value))}]"
    return str(value)


def _describe_item(value: Any) -> str:
    """Floats in a tuple are RoPE's frequencies, in whose last bits processors differ."""
    return f"{value:.3g}" if isinstance(value, float) else _describe_v2(value)


def _describe_v1(config: ModelConfig, dtype: torch.dtype) -> str:
    """List a fixed set of keys, for families whose layers differ only in windows and experts."""
    attentions = [each.attention for each in config.layers if isinstance(each.attention, GQAConfig)]
    mlps, first = [layer.mlp for layer in config.layers], attentions[0]
    assert first.rope
    settings: dict[str, object] = {
        "vocab": config.vocab_size,
        "hidden": config.hidden_size,
        "intermediate": config.intermediate_size,
        "heads": first.num_heads,
        "kv_heads": first.num_kv_heads,
        "head_dim": first.head_dim,
        "windows": tuple(each.window for each in attentions),
        "eps": config.rms_norm_eps,
        "qk_norm": first.qk_norm,
        "qkv_bias": first.qkv_bias,
        "output_bias": first.output_bias,
        "mlp_bias": any(mlp.bias for mlp in mlps if isinstance(mlp, MLPConfig)),
        "tied": config.tie_word_embeddings,
        "max_positions": None,
        "frequencies": [_describe_item(frequency) for frequency in first.rope.inv_freq],
        "rope_gain": first.rope.attention_factor,
        "dtype": None,
    }
    if moes := {index: mlp for index, mlp in enumerate(mlps) if isinstance(mlp, MoEConfig)}:
        moe = moes[min(moes)]
        settings["mixture"] = (
            f"Mixture(layers={tuple(moes)}, experts={moe.num_experts}, top={moe.top_k}, "
            f"width={moe.intermediate_size}, normalised={moe.renormalize})"
        )
    listed = ", ".join(f"'{key}': {value}" for key, value in settings.items())
    return f"({{{listed}}}, {dtype})"
