"""RoPE's settings in a config.json, and the frequencies and the context that they give."""

from collections.abc import Collection
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longstride.errors import SetupError
from longstride.layers.rotary import RopeConfig
from longstride.weights.settings import StrictSettings, Unsupported, refuse_unsupported

# The other kinds change their frequencies as a sequence grows, which would spoil cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_UNSUPPORTED = {
    "partial_rotary_factor": Unsupported("RoPE over part of a head", 1),
    "extrapolation_factor": Unsupported("YaRN with weighted extrapolation", 1),
    "use_fope": Unsupported("Fourier position embedding"),
    "full_attention": Unsupported("RoPE for each type of layer"),
    "sliding_attention": Unsupported("RoPE for each type of layer"),
}
# Keys that are followed here, and that transformers would warn of.
_OURS = {"rope_dim", "attn_factor", "apply_yarn_scaling", "llama_4_scaling_beta"}

Theta = Annotated[float, Field(gt=1)]
Fraction = Annotated[float, Field(gt=0, le=1)]


class _Parameters(StrictSettings):
    """The section `rope_parameters`, whose older name is `rope_scaling`."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: Theta | None = None
    partial_rotary_factor: Fraction | None = None
    rope_dim: PositiveInt | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    beta_fast: NonNegativeFloat | None = None
    beta_slow: NonNegativeFloat | None = None
    truncate: bool = True
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    apply_yarn_scaling: bool = True
    attn_factor: PositiveFloat | None = None  # multiplies YaRN's own attention factor
    attention_factor: PositiveFloat | None = None  # replaces that factor
    llama_4_scaling_beta: float | None = None

    @property
    def kind(self) -> str | None:
        return self.rope_type or self.type


class _DualChunkAttention(StrictSettings):
    chunk_size: PositiveInt | None = None
    original_max_position_embeddings: NonNegativeInt | None = None


class _QueryScaling(StrictSettings):
    original_max_position_embeddings: PositiveInt
    beta: float


class RopeSettings(StrictSettings):
    """The top-level keys of config.json that concern positions."""

    rope_theta: Theta | None = None
    partial_rotary_factor: Fraction | None = None
    rope_scaling: _Parameters | None = None
    rope_parameters: _Parameters | None = None
    original_max_position_embeddings: PositiveFloat | None = None
    dual_chunk_attention_config: _DualChunkAttention | None = None
    llama_4_scaling: _QueryScaling | None = None

    @property
    def rope(self) -> _Parameters:
        scaling = self.rope_scaling
        stated = scaling if scaling and scaling.model_fields_set else self.rope_parameters
        return stated or _Parameters()

    def standard_rope(self, name: str, followed: Collection[str]) -> dict[str, Any]:
        """Return the rope_parameters to give transformers. Errors call the model `name`."""
        unsupported = {key: each for key, each in _UNSUPPORTED.items() if key not in followed}
        rope, saved = self.rope, self.rope_parameters or _Parameters()
        for section in self, rope, saved:
            refuse_unsupported(unsupported, dict(section), name)
        if rope.kind not in (None, *ROPE_TYPES):
            raise SetupError(
                f"{name} has an unusable config: RoPE type is {rope.kind!r}; "
                f"supported: {', '.join(ROPE_TYPES)}"
            )
        if not rope.kind and rope.factor not in (None, 1):
            raise SetupError(f"{name} has a RoPE factor in config.json, but no rope_type")
        parameters = rope.model_dump(exclude_unset=True, exclude_none=True, exclude=_OURS)
        # transformers would lose the base in rope_parameters when rope_scaling is added beside it.
        if theta := rope.rope_theta or self.rope_theta or saved.rope_theta:
            parameters["rope_theta"] = theta
        elif any("rope_theta" in section.model_fields_set for section in (self, rope, saved)):
            raise SetupError(f"{name} has an invalid rope_theta in config.json: it is null")
        if fraction := rope.partial_rotary_factor or saved.partial_rotary_factor:
            parameters["partial_rotary_factor"] = fraction
        if rope.kind == "yarn" and "factor" in rope.model_fields_set:
            parameters["factor"] = rope.factor  # A null is the ratio of the two contexts.
        return parameters


def read_rope(config: Any, settings: RopeSettings) -> RopeConfig:
    """Compute the frequencies. `config` is transformers' reading of the `settings`."""
    rope, kind = settings.rope, config.rope_parameters["rope_type"]
    rotary_dim = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    if not rotary_dim or rotary_dim % 2:
        raise ValueError("head_dim * partial_rotary_factor must be a positive even number")
    if rope.rope_dim not in (None, rotary_dim):
        raise ValueError(f"rope_dim differs from the {rotary_dim} dimensions that are rotated")
    if kind == "default":
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        return RopeConfig(tuple((1.0 / config.rope_parameters["rope_theta"] ** exponents).tolist()))
    inv_freq, factor = ROPE_INIT_FUNCTIONS[kind](config)
    if kind == "yarn" and rope.attention_factor is None:
        factor = (factor if rope.apply_yarn_scaling else 1.0) * (rope.attn_factor or 1.0)
    return RopeConfig(tuple(inv_freq.tolist()), factor)


def stated_context(config: Any) -> int:
    """YaRN reaches `factor` times its original context, even if the config states fewer."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] != "yarn" or not rope.get("factor"):
        return stated
    return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))


def context_limits(settings: RopeSettings) -> dict[str, int]:
    """Map each setting that we do not follow to the context within which it changes nothing."""
    limits, rope = {}, settings.rope
    if chunks := settings.dual_chunk_attention_config:
        # Past the first, distances are clipped; past the second, scores are scaled.
        lengths = chunks.chunk_size, chunks.original_max_position_embeddings
        limits["dual_chunk_attention_config"] = min(filter(None, lengths), default=0)
    if (scaling := settings.llama_4_scaling) and scaling.beta:
        limits["llama_4_scaling"] = scaling.original_max_position_embeddings
    if rope.llama_4_scaling_beta:
        limits["llama_4_scaling_beta"] = int(rope.original_max_position_embeddings or 0)
    return {key: positions for key, positions in limits.items() if positions}
