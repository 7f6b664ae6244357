"""Checks a config.json, and has transformers fill in its family's defaults."""

import copy
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from transformers import AutoConfig

from longstride.errors import SetupError
from longstride.layers.rotary import RopeConfig
from longstride.models.rope_settings import RopeSettings, context_limits, read_rope, stated_context
from longstride.weights.settings import Unsupported, refuse_unsupported, validate

log = logging.getLogger(__name__)

_MAX_POSITIONS = 2**30  # The kernels count positions in 32 bits.
# transformers would fill in a 7B model's sizes, so these must be stated, each up to a limit.
_MAX_SIZES = {
    "vocab_size": 2**24,
    "hidden_size": 2**20,
    "intermediate_size": 2**20,
    "num_hidden_layers": 1024,
    "num_attention_heads": 1024,
}
# Features that bring tensors of their own are not listed: those tensors are refused as unexpected.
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
    """The types and ranges of the settings that are read besides the sizes.

    transformers checks types only for the keys that a family declares, and never checks ranges.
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


class Parsed(NamedTuple):
    hf_config: Any  # transformers' config class for the family, with `head_dim` always set
    rope: RopeConfig
    max_positions: int


@contextmanager
def naming_config_errors(name: str) -> Iterator[None]:
    """Turn an error in reading the config of the model called `name` into a SetupError."""
    try:
        yield
    except Exception as error:  # transformers validates with exception types of its own.
        cause = " ".join(str(error).split())
        raise SetupError(f"{name} has an unusable config: {cause}") from error


def parse_config(settings: dict[str, Any], name: str, followed: Collection[str] = ()) -> Parsed:
    """Refuse a setting that is mistyped, out of range, or changes maths that we do not follow.

    `followed` names the settings that are otherwise refused, and that this family does follow.
    """
    for key, most in _MAX_SIZES.items():
        if type(settings.get(key)) is not int or not 1 <= settings[key] <= most:
            raise SetupError(f"{name} needs {key} in config.json, as an integer from 1 to {most}")
    refuse_unsupported({k: v for k, v in UNSUPPORTED.items() if k not in followed}, settings, name)
    checked = validate(_Settings, settings, name)
    standard = {k: v for k, v in settings.items() if k not in ("rope_theta", "rope_scaling")}
    standard["rope_parameters"] = checked.standard_rope(name, followed)
    with naming_config_errors(name):
        hf_config: Any = AutoConfig.for_model(**copy.deepcopy(standard))
        default_head_dim = hf_config.hidden_size // hf_config.num_attention_heads
        hf_config.head_dim = getattr(hf_config, "head_dim", None) or default_head_dim
        if hf_config.head_dim not in range(2, 1025, 2):
            raise ValueError("head_dim must be even, from 2 to 1024")
        if (getattr(hf_config, "sliding_window", None) or 0) < 0:
            raise ValueError("sliding_window must be a positive integer")
        rope = read_rope(hf_config, checked)
        max_positions = min(stated_context(hf_config), _MAX_POSITIONS)
    for key, limit in context_limits(checked).items():
        if limit < max_positions:
            log.info("%s has %d positions: more need %s, which is not supported", name, limit, key)
            max_positions = limit
    return Parsed(hf_config, rope, max_positions)
