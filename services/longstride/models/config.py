"""The shape of a decoder, read from a Hugging Face config."""

import copy
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from transformers import AutoConfig

from longstride.errors import SetupError
from longstride.layers.rotary import RopeSettings, context_limits, rope_frequencies, stated_context
from longstride.weights.quantization import Quantization, read_quantization
from longstride.weights.settings import Unsupported, refuse_unsupported, validate

log = logging.getLogger(__name__)

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_MAX_POSITIONS = 2**30  # The kernels count positions in 32 bits.
# transformers would fill in a 7B model's sizes, so these must be stated, each up to a limit.
_SIZES = {
    "vocab_size": 2**24,
    "hidden_size": 2**20,
    "intermediate_size": 2**20,
    "num_hidden_layers": 1024,
    "num_attention_heads": 1024,
}
# Features that bring tensors of their own are not listed: those are refused as unexpected.
UNSUPPORTED = {
    "is_causal": Unsupported("attention that is not causal", True),
    "rope_is_neox_style": Unsupported("interleaved RoPE", True),
    "is_neox_style": Unsupported("interleaved RoPE", True),
    "logit_scale": Unsupported("scaling the logits", 1),
    "final_logit_softcapping": Unsupported("capping the logits", 0),
    "per_layer_config": Unsupported("a config for each layer", {}),
}


def _check_dtype(name: str) -> str:
    if not isinstance(getattr(torch, name, None), torch.dtype):
        raise ValueError("it should name a type, such as bfloat16")
    return name


class _Settings(RopeSettings):
    """What is read besides the sizes. transformers gives each family's defaults.

    It also checks types, but only of the keys that the family declares, and never ranges.
    """

    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt | None = Field(None, le=_MAX_POSITIONS)
    rms_norm_eps: NonNegativeFloat | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    layer_types: list[str] | None = None
    sliding_window: int | None = Field(None, le=_MAX_POSITIONS)
    num_experts: NonNegativeInt | None = None
    num_local_experts: NonNegativeInt | None = None
    dtype: Annotated[str, AfterValidator(_check_dtype)] | None = None
    torch_dtype: Annotated[str, AfterValidator(_check_dtype)] | None = None


@dataclass(frozen=True)
class MoEConfig:
    layers: tuple[int, ...]  # those that have experts in place of the MLP
    experts: int
    top: int  # experts for each token
    width: int  # of an expert
    normalised: bool  # the shares of a token's experts sum to 1


@dataclass(frozen=True)
class ModelConfig:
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
    mixture: MoEConfig | None
    quantization: Quantization | None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kv_width(self) -> int:
        """Numbers in the KV pool for each token."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def fp8_group(self, layer: int, modules: Iterable[str]) -> int | None:
        """See `Quantization.group`. The modules are named from within the layer."""
        names = (f"model.layers.{layer}.{module}" for module in modules)
        return self.quantization.group(names) if self.quantization else None

    def rope_table(self, positions: int, device: torch.device) -> Tensor:
        """[positions, head_dim] float32: each position's cosines, then its sines."""
        steps = torch.arange(positions, dtype=torch.float32, device=device)
        angles = steps[:, None] * torch.tensor(self.frequencies, device=device)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_gain


def read_model_config(settings: dict[str, Any], name: str) -> ModelConfig:
    """The shape that `settings` describe. Errors call the model `name`."""
    family = settings.get("model_type")
    if family not in FAMILIES:
        raise SetupError(f"{name} has model_type {family!r}; supported: {', '.join(FAMILIES)}")
    quantization = read_quantization(settings, name)
    for key, most in _SIZES.items():
        if type(settings.get(key)) is not int or not 1 <= settings[key] <= most:
            raise SetupError(f"{name} needs {key} in config.json, as an integer from 1 to {most}")
    refuse_unsupported(UNSUPPORTED, settings, name)
    checked = validate(_Settings, settings, name)
    standard = {k: v for k, v in settings.items() if k not in ("rope_theta", "rope_scaling")}
    standard["rope_parameters"] = checked.standard_rope(name)
    try:
        shape = _shape(AutoConfig.for_model(**copy.deepcopy(standard)), checked, quantization)
    except Exception as error:  # transformers validates with exception types of its own.
        raise SetupError(
            f"{name} has an unusable config: {' '.join(str(error).split())}"
        ) from error
    for key, positions in context_limits(checked).items():
        if positions < shape.max_positions:
            log.info(
                "%s has %d positions: more need %s, which is not supported", name, positions, key
            )
            shape = replace(shape, max_positions=positions)
    return shape


def _shape(config: Any, settings: RopeSettings, quantization: Quantization | None) -> ModelConfig:
    family, heads, kv_heads = (
        config.model_type,
        config.num_attention_heads,
        config.num_key_value_heads,
    )
    head_dim = config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if config.hidden_act != "silu":
        raise ValueError(f"hidden_act is {config.hidden_act!r}; only silu is supported")
    if heads % kv_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    if head_dim not in range(2, 1025, 2):
        raise ValueError("head_dim must be even, from 2 to 1024")
    window = getattr(config, "sliding_window", None) or 0
    uniform = "sliding_attention" if family in ("mistral", "qwen3_moe") else "full_attention"
    kinds = getattr(config, "layer_types", None) or [uniform] * config.num_hidden_layers
    if other := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ValueError(f"layer type {min(other)!r} is not supported")
    if window < 0:
        raise ValueError("sliding_window must be a positive integer")
    bias = bool(getattr(config, "attention_bias", False))
    frequencies, gain = rope_frequencies(config, settings)
    return ModelConfig(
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
        max_positions=min(stated_context(config), _MAX_POSITIONS),
        frequencies=tuple(frequencies.tolist()),
        rope_gain=gain,
        dtype=config.dtype,
        mixture=_mixture(config) if family == "qwen3_moe" and config.num_experts else None,
        quantization=quantization,
    )


def _mixture(config: Any) -> MoEConfig:
    experts, top, step = config.num_experts, config.num_experts_per_tok, config.decoder_sparse_step
    if not 1 <= top <= min(experts, 64) or experts > 1024:
        raise ValueError("num_experts_per_tok must be from 1 to 64, of at most 1024 num_experts")
    if step < 1 or not 1 <= config.moe_intermediate_size <= 2**20:
        raise ValueError("decoder_sparse_step or moe_intermediate_size is out of range")
    stepped = range(step - 1, config.num_hidden_layers, step)
    layers = tuple(layer for layer in stepped if layer not in config.mlp_only_layers)
    return MoEConfig(layers, experts, top, config.moe_intermediate_size, config.norm_topk_prob)
