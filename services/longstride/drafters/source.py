"""Reads a drafter's checkpoint, in any of its layouts, and works out what kind it is."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field, PositiveInt
from torch import Tensor

from longstride.errors import SetupError
from longstride.hub import SETTINGS, locate
from longstride.models.config import UNSUPPORTED
from longstride.settings_file import read_config
from longstride.weights.files import open_tensors
from longstride.weights.settings import StrictSettings, Unsupported, refuse_unsupported, validate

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
# A head's settings that are not followed, besides those that no decoder may have.
_UNSUPPORTED = UNSUPPORTED | {
    "attention_sink_bias": Unsupported("an attention sink"),
    "add_swa_attention_sink_bias": Unsupported("an attention sink"),
    "attention_value_scale": Unsupported("scaling attention's values", 1),
    "use_gemma_norm": Unsupported("Gemma's norm"),
    "use_hc": Unsupported("more than one residual stream"),
}
_MASK_EMBEDDING = "mask_embedding.pt"
# Other spellings of a head's tensors.
_RENAMED = {
    r"^midlayer\.": "layers.0.",
    r"^logit_head\.": "",
    r"^(markov_w[12])\.": r"markov_head.\1.",
    r"^confidence_proj\.": "confidence_head.proj.",
    r"^(layers\.[1-9]\d*)\.hidden_norm\.": r"\1.input_layernorm.",
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
}
# Parts of config.json that count as its top level. Later ones win.
_SECTIONS = ("eagle_config", "dflash_config", "dspark_config")

_Rank = Annotated[int, Field(ge=0, le=2**20)]


def _spelled(*keys: str, default: Any) -> Any:
    """A setting with several names. The first that is present wins."""
    return Field(default, validation_alias=AliasChoices(*keys))


class Settings(StrictSettings):
    """What a drafter's config.json says beyond the shape of its layers."""

    architectures: list[str] = Field(default_factory=list)
    speculators_model_type: str = ""
    projector_type: str = ""
    medusa_num_heads: int = 0
    layer_types: list[str] = Field(default_factory=list)
    use_swa: bool = False
    window: int | None = _spelled("swa_window_size", "sliding_window", default=None)
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    num_target_layers: int | None = None

    # Layers whose output is read.
    target_layer_ids: list[int] = _spelled(
        "dspark_target_layer_ids", "target_layer_ids", default=[]
    )
    # Layers whose input is read.
    aux_hidden_state_layer_ids: list[int] = Field(default_factory=list)
    layer_ids: list[int] = Field(default_factory=list)

    block_size: int | None = _spelled("dspark_block_size", "block_size", default=None)
    mask_token_id: int | None = _spelled("dspark_noise_token_id", "mask_token_id", default=None)
    mask_token: str = "<|MASK|>"
    has_own_lm_head: bool = False
    is_causal: bool | None = _spelled("is_causal", "causal", default=None)
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool | None = None
    dspark_bonus_anchor: bool = False
    input_embedding_scale: float = 1
    output_multiplier: float = 1
    final_logit_softcapping: float = 0
    markov_rank: _Rank | None = _spelled("dspark_markov_rank", "markov_rank", default=None)
    markov_head_type: str = _spelled(
        "dspark_markov_head_type", "markov_head_type", default="vanilla"
    )

    bias: bool = True
    qkv_bias: bool = False
    eagle_aux_hidden_state_layer_ids: list[int] = Field(default_factory=list)
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False
    fc_norm: bool = _spelled("fc_norm", "use_aux_norm", default=False)
    norm_before_residual: bool = False
    norm_output: bool = False

    @property
    def forces_window(self) -> bool:
        """`use_swa` gives every layer the window, unless `layer_types` chooses some."""
        return self.use_swa and "sliding_attention" not in self.layer_types


@dataclass(frozen=True)
class Source:
    name: str  # for errors
    folder: Path
    kind: str  # dflash, dspark, eagle, eagle3 or standalone
    settings: Settings
    layer: dict[str, Any]  # the decoder's config
    aux_layers: tuple[int, ...]  # empty if the config names none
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
    settings = validate(Settings, merged, name)
    _refuse_variants(settings, [], name)  # Before any weights are downloaded.

    tensors = open_tensors(model, revision) if weights else {}
    midlayer = any(key.startswith("midlayer.") for key in tensors)
    for old, new in _RENAMED.items():
        tensors = {re.sub(old, new, key): value for key, value in tensors.items()}
    _refuse_variants(settings, list(tensors), name)
    kind = _detect(raw, settings, list(tensors))
    if kind != "standalone":
        refuse_unsupported(_UNSUPPORTED, settings.model_extra or {}, name)
        if (locate(model, revision, [*SETTINGS, _MASK_EMBEDDING]) / _MASK_EMBEDDING).exists():
            raise SetupError(
                f"{name} has {_MASK_EMBEDDING}, but a mask embedding of its own is not supported"
            )
    aux_layers = _taps(settings, kind, _section(raw, "eagle_config", name))
    return Source(
        name, folder, kind, settings, layer, aux_layers, midlayer, tensors if weights else None
    )


def _taps(settings: Settings, kind: str, eagle_config: dict[str, Any]) -> tuple[int, ...]:
    """The target's layers whose input is read. A method's own keys come before the others'."""
    by_output = "eagle_aux_hidden_state_layer_ids" in eagle_config
    eagle = [layer + by_output for layer in settings.eagle_aux_hidden_state_layer_ids]
    block = settings.aux_hidden_state_layer_ids or [i + 1 for i in settings.target_layer_ids]
    own = eagle if kind == "eagle3" else block
    return tuple(own or eagle or block or settings.layer_ids)


def _section(config: dict[str, Any], key: str, name: str) -> dict[str, Any]:
    """The settings under `key`. A null, or an empty list of taps, is the same as an absent key."""
    section = config.get(key, {})
    if not isinstance(section, dict):
        raise SetupError(f"{name} has an invalid {key} in config.json: it should be an object")
    return {
        key: value
        for key, value in section.items()
        if value is not None and not (value == [] and key.endswith("layer_ids"))
    }


def _refuse_variants(settings: Settings, keys: list[str], name: str) -> None:
    declared = settings.speculators_model_type
    words = [declared, settings.projector_type, settings.markov_head_type, *settings.architectures]
    evidence = " ".join([*words, "medusa" if settings.medusa_num_heads else "", *keys])
    found = [kind for kind, sign in _REFUSED.items() if re.search(sign, evidence, re.IGNORECASE)]
    if declared not in ("", "dflash", "dspark", "eagle3"):
        found.append(f"speculators' {declared!r}")
    if settings.projector_type not in ("", "dflash", "dspark"):
        found.append(f"DFlash with the projector {settings.projector_type!r}")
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
