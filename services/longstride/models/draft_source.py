"""Reads a drafter's checkpoint, in any of its layouts, and works out what kind it is."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError
from torch import Tensor

from longstride.errors import SetupError
from longstride.hub import locate
from longstride.models.checkpoint import open_tensors
from longstride.models.shape import read_config

# Variants that are not served, and what gives each away in settings or tensor names.
_REFUSED = {
    "DFlash2": r"dflash2|candidate_selector\.|attention_conv\.",
    "Domino": r"domino|prefix_gru\.|corrector\.",
    "LiLiCorr": r"lilicorr",
    "DMTP": r"mtp_prefix_conditioner\.",
    "DFly": r"dfly",
    "MTP (NEXTN)": r"eh_proj\.|nextn",
    "Medusa": r"medusa",
    "P-EAGLE": r"peagle|mask_hidden",
    "DSpark with a gated Markov head": r"\bgated\b|markov_head\.gate_proj",
    "DSpark with a recurrent Markov head": r"\brnn\b|markov_head\.joint_proj",
}
# Other spellings of a head's tensors.
_RENAMED = {
    r"^midlayer\.": "layers.0.",
    r"^logit_head\.": "",
    r"^(layers\.[1-9]\d*)\.hidden_norm\.": r"\1.input_layernorm.",
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
}
# Parts of config.json that count as its top level. Later ones win.
_SECTIONS = ("eagle_config", "dflash_config", "dspark_config")


class Settings(BaseModel, strict=True, allow_inf_nan=False):
    """What a drafter's config.json says beyond the shape of its layers."""

    architectures: list[str] = []
    speculators_model_type: str = ""
    projector_type: str = ""
    medusa_num_heads: int = 0
    rope_is_neox_style: bool = True
    layer_types: list[str] = []
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    num_target_layers: int | None = None

    target_layer_ids: list[int] = []  # layers whose output is read
    aux_hidden_state_layer_ids: list[int] = []  # layers whose input is read

    block_size: int | None = None
    mask_token_id: int | None = None
    is_causal: bool | None = None
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool | None = None
    dspark_bonus_anchor: bool = False
    input_embedding_scale: float = 1
    output_multiplier: float = 1
    final_logit_softcapping: float = 0
    markov_rank: NonNegativeInt | None = None
    markov_head_type: str = "vanilla"

    bias: bool = True
    qkv_bias: bool = False
    eagle_aux_hidden_state_layer_ids: list[int] = []
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False
    fc_norm: bool = Field(False, validation_alias=AliasChoices("fc_norm", "use_aux_norm"))
    norm_before_residual: bool = False
    norm_output: bool | None = None


@dataclass(frozen=True)
class Source:
    name: str  # for errors
    folder: Path
    kind: str  # dflash, dspark, eagle, eagle3 or standalone
    settings: Settings
    layer: dict[str, Any]  # the decoder's config
    nested_taps: bool  # EAGLE-3's list is in eagle_config, where it names layers by their output
    midlayer: bool  # the one layer of an EAGLE-3 head is named as SpecForge names it
    tensors: dict[str, Tensor] | None  # None with random weights

    @property
    def speculators(self) -> bool:
        return bool(self.settings.speculators_model_type)

    def has(self, part: str, if_random: bool = False) -> bool:
        """Whether any tensor's name contains `part`."""
        return if_random if self.tensors is None else any(part in key for key in self.tensors)


def read_source(model: str, revision: str | None, name: str, weights: bool) -> Source:
    folder = locate(model, revision)
    raw = _section({"config": read_config(folder)}, "config", name)
    layer = _section(raw, "transformer_layer_config", name) or raw
    merged = layer | raw
    for section in _SECTIONS:
        merged |= _section(raw, section, name)
    try:
        settings = Settings.model_validate(merged)
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(
            f"{name} has an invalid {first['loc'][0]} in config.json: {first['msg']}"
        ) from error
    _refuse_variants(settings, [], name)  # Before any weights are downloaded.

    tensors = open_tensors(model, revision) if weights else {}
    midlayer = any(key.startswith("midlayer.") for key in tensors)
    for old, new in _RENAMED.items():
        tensors = {re.sub(old, new, key): value for key, value in tensors.items()}
    _refuse_variants(settings, list(tensors), name)
    kind = _detect(raw, settings, list(tensors))
    nested = "eagle_aux_hidden_state_layer_ids" in _section(raw, "eagle_config", name)
    return Source(
        name, folder, kind, settings, layer, nested, midlayer, tensors if weights else None
    )


def _section(config: dict[str, Any], key: str, name: str) -> dict[str, Any]:
    """The settings under `key`. A null is the same as an absent key."""
    section = config.get(key, {})
    if not isinstance(section, dict):
        raise SetupError(f"{name} has an invalid {key} in config.json: it should be an object")
    return {key: value for key, value in section.items() if value is not None}


def _refuse_variants(settings: Settings, keys: list[str], name: str) -> None:
    declared = settings.speculators_model_type
    words = [declared, settings.projector_type, settings.markov_head_type, *settings.architectures]
    evidence = " ".join([*words, "medusa" if settings.medusa_num_heads else "", *keys])
    found = [kind for kind, sign in _REFUSED.items() if re.search(sign, evidence, re.IGNORECASE)]
    if declared not in ("", "dflash", "dspark", "eagle3"):
        found.append(f"speculators' {declared!r}")
    if settings.projector_type not in ("", "dflash", "dspark"):
        found.append(f"DFlash with the projector {settings.projector_type!r}")
    if not settings.rope_is_neox_style:
        found.append("one with interleaved RoPE")
    if found:
        raise SetupError(f"{name} is a kind of drafter that is not supported: {found[0]}")


def _detect(raw: dict[str, Any], settings: Settings, keys: list[str]) -> str:
    """Tensors come before `architectures`: the first EAGLE heads call themselves plain Llamas."""
    if settings.speculators_model_type:
        return settings.speculators_model_type
    names = " ".join([*settings.architectures, settings.projector_type]).lower()
    if "dspark" in names or "dspark_config" in raw or settings.markov_rank:
        return "dspark"
    if "dflash" in names or "dflash_config" in raw or "hidden_norm.weight" in keys:
        return "dflash"
    if "layers.0.hidden_norm.weight" in keys or "eagle3" in names or settings.draft_vocab_size:
        return "eagle3"
    return "eagle" if "fc.weight" in keys or "eagle" in names else "standalone"
