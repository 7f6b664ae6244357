"""The shape of a decoder, read from a Hugging Face config."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longstride.errors import SetupError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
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

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kv_width(self) -> int:
        """Numbers in the KV pool for each token."""
        return 2 * self.layers * self.kv_heads * self.head_dim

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
    if quantised := settings.get("quantization_config"):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else None
        raise SetupError(f"{name} is quantised ({method or 'somehow'}), which is not supported")
    for key, most in _SIZES.items():
        if type(settings.get(key)) is not int or not 1 <= settings[key] <= most:
            raise SetupError(f"{name} needs {key} in config.json, as an integer from 1 to {most}")
    try:
        return _shape(AutoConfig.for_model(**copy.deepcopy(settings)))
    except Exception as error:  # transformers validates with exception types of its own.
        raise SetupError(
            f"{name} has an unusable config: {' '.join(str(error).split())}"
        ) from error


def _shape(config: Any) -> Shape:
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
    uniform = "sliding_attention" if family == "mistral" else "full_attention"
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
        qk_norm=family == "qwen3",
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=bool(getattr(config, "mlp_bias", False)),
        tied=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
        frequencies=tuple(frequencies.tolist()),
        rope_gain=gain,
        dtype=config.dtype,
    )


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
