"""The shape of a decoder, read from a Hugging Face config."""

import copy
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longstride.errors import SetupError
from longstride.models.quantisation import Quantisation, read_quantisation

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
# The other kinds change their frequencies as a sequence grows, which would spoil cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# transformers would fill in a 7B model's sizes, so these must be stated, each up to a limit.
_SIZES = {
    "vocab_size": 2**24,
    "hidden_size": 2**20,
    "intermediate_size": 2**20,
    "num_hidden_layers": 1024,
    "num_attention_heads": 1024,
}


@dataclass(frozen=True)
class Mixture:
    layers: tuple[int, ...]  # those that have experts in place of the MLP
    experts: int
    top: int  # experts for each token
    width: int  # of an expert
    normalised: bool  # the shares of a token's experts sum to 1


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # for each layer: its sliding window, or 0
    eps: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied: bool
    max_positions: int
    frequencies: tuple[float, ...]  # RoPE's, after scaling
    rope_gain: float
    dtype: torch.dtype | None  # of the checkpoint
    mixture: Mixture | None
    quantisation: Quantisation | None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kv_width(self) -> int:
        """Numbers in the KV pool for each token."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def fp8_group(self, layer: int, modules: Iterable[str]) -> int | None:
        """See `Quantisation.group`. The modules are named from within the layer."""
        names = (f"model.layers.{layer}.{module}" for module in modules)
        return self.quantisation.group(names) if self.quantisation else None

    def rope_table(self, positions: int, device: torch.device) -> Tensor:
        """[positions, head_dim] float32: each position's cosines, then its sines."""
        steps = torch.arange(positions, dtype=torch.float32, device=device)
        angles = steps[:, None] * torch.tensor(self.frequencies, device=device)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_gain


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return settings


def read_shape(settings: dict[str, Any], name: str) -> Shape:
    """The shape that `settings` describe. Errors call the model `name`."""
    family = settings.get("model_type")
    if family not in FAMILIES:
        raise SetupError(f"{name} has model_type {family!r}; supported: {', '.join(FAMILIES)}")
    quantisation = read_quantisation(settings, name)
    for key, most in _SIZES.items():
        if type(settings.get(key)) is not int or not 1 <= settings[key] <= most:
            raise SetupError(f"{name} needs {key} in config.json, as an integer from 1 to {most}")
    try:
        return _shape(AutoConfig.for_model(**copy.deepcopy(settings)), quantisation)
    except Exception as error:  # transformers validates with exception types of its own.
        raise SetupError(
            f"{name} has an unusable config: {' '.join(str(error).split())}"
        ) from error


def _shape(config: Any, quantisation: Quantisation | None) -> Shape:
    family, heads, kv_heads = (
        config.model_type,
        config.num_attention_heads,
        config.num_key_value_heads,
    )
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if config.hidden_act != "silu":
        raise ValueError(f"hidden_act is {config.hidden_act!r}; only silu is supported")
    if kv_heads < 1 or heads % kv_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    if head_dim not in range(2, 1025, 2):
        raise ValueError("head_dim must be even, from 2 to 1024")
    window = getattr(config, "sliding_window", None) or 0
    uniform = "sliding_attention" if family in ("mistral", "qwen3_moe") else "full_attention"
    kinds = getattr(config, "layer_types", None) or [uniform] * config.num_hidden_layers
    if other := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ValueError(f"layer type {min(other)!r} is not supported")
    if type(window) is not int or window < 0:
        raise ValueError("sliding_window must be a positive integer")
    bias = bool(getattr(config, "attention_bias", False))
    frequencies, gain = _rope(config, head_dim)
    return Shape(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=tuple(window if kind == "sliding_attention" else 0 for kind in kinds),
        eps=config.rms_norm_eps,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=bool(getattr(config, "mlp_bias", False)),
        tied=config.tie_word_embeddings,
        max_positions=_positions(config),
        frequencies=tuple(frequencies.tolist()),
        rope_gain=gain,
        dtype=config.dtype,
        mixture=_mixture(config) if family == "qwen3_moe" and config.num_experts else None,
        quantisation=quantisation,
    )


def _positions(config: Any) -> int:
    """YaRN reaches `factor` times its original context, even if the config states fewer."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] != "yarn" or not rope.get("factor"):
        return stated
    return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))


def _mixture(config: Any) -> Mixture:
    experts, top, step = config.num_experts, config.num_experts_per_tok, config.decoder_sparse_step
    if not 1 <= top <= min(experts, 64) or experts > 1024:
        raise ValueError("num_experts_per_tok must be from 1 to 64, of at most 1024 num_experts")
    if step < 1 or not 1 <= config.moe_intermediate_size <= 2**20:
        raise ValueError("decoder_sparse_step or moe_intermediate_size is out of range")
    stepped = range(step - 1, config.num_hidden_layers, step)
    layers = tuple(layer for layer in stepped if layer not in config.mlp_only_layers)
    return Mixture(layers, experts, top, config.moe_intermediate_size, config.norm_topk_prob)


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind not in ROPE_TYPES:
        raise ValueError(f"RoPE type is {kind!r}; supported: {', '.join(ROPE_TYPES)}")
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    if kind != "default":
        return ROPE_INIT_FUNCTIONS[kind](config)
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
