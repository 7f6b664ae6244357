"""Reads a drafter's checkpoint in any of its layouts, and refuses variants that are not served."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, PositiveInt
from torch import Tensor

from longstride.errors import SetupError
from longstride.hub import locate
from longstride.settings_file import read_config
from longstride.weights.files import open_tensors
from longstride.weights.settings import StrictSettings, validate

T = TypeVar("T", bound=BaseModel)

# Variants that are not served, and what gives each away in settings or tensor names.
_REFUSED = {
    "Domino": r"domino|prefix_gru\.|corrector\.",
    "LiLiCorr": r"lilicorr",
    "DMTP": r"mtp_prefix_conditioner\.",
    "DFly": r"dfly",
    "MTP (NEXTN) in DeepSeek's layout": r"eh_proj\.|nextn",
    "Medusa": r"medusa",
    "P-EAGLE": r"peagle|mask_hidden",
    "DSpark with a gated Markov head": r"\bgated\b|markov_head\.gate_proj",
    "DSpark with a recurrent Markov head": r"\brnn\b|markov_head\.joint_proj",
}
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


def aliased(*keys: str, default: Any) -> Any:
    """Declare a setting with several names. The first that is present wins."""
    return Field(default, validation_alias=AliasChoices(*keys))


class Settings(StrictSettings):
    """The settings that several methods share. Each method reads its own with `validate`."""

    architectures: list[str] = Field(default_factory=list)
    speculators_model_type: str = ""
    projector_type: str = ""
    markov_head_type: str = aliased(
        "dspark_markov_head_type", "markov_head_type", default="vanilla"
    )
    medusa_num_heads: int = 0

    layer_types: list[str] = Field(default_factory=list)
    use_swa: bool = False
    window: int | None = aliased("swa_window_size", "sliding_window", default=None)
    qkv_bias: bool = False
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    num_target_layers: int | None = None

    use_aux_hidden_state: bool = True
    # The target's layers whose output is read.
    target_layer_ids: list[int] = aliased("dspark_target_layer_ids", "target_layer_ids", default=[])
    # The target's layers whose input is read. Under `eagle_config`, the last means the output.
    aux_hidden_state_layer_ids: list[int] = Field(default_factory=list)
    layer_ids: list[int] = Field(default_factory=list)
    eagle_aux_hidden_state_layer_ids: list[int] = Field(default_factory=list)

    @property
    def forces_window(self) -> bool:
        """`use_swa` gives every layer the window, unless `layer_types` chooses some."""
        return self.use_swa and "sliding_attention" not in self.layer_types


@dataclass(frozen=True)
class DraftCheckpoint:
    name: str  # for errors
    folder: Path
    raw: dict[str, Any]  # config.json as it is written
    layer: dict[str, Any]  # the part of it that describes the decoder layers
    merged: dict[str, Any]  # all of its sections as one
    settings: Settings
    tensors: dict[str, Tensor] | None = None  # None with random weights
    has_midlayer: bool = False  # Its one layer was named as SpecForge names EAGLE-3's.

    @property
    def layout(self) -> str:
        return "speculators" if self.settings.speculators_model_type else "original"

    @property
    def architecture(self) -> str:
        """The names that the config gives its own kind, in lower case."""
        return " ".join([*self.settings.architectures, self.settings.projector_type]).lower()

    def validate(self, schema: type[T]) -> T:
        """Read a method's own settings, from whichever section holds them."""
        return validate(schema, self.merged, self.name)

    def has(self, key: str) -> bool:
        """Whether it has a tensor of this name."""
        return key in (self.tensors or ())

    def mentions(self, part: str, if_random: bool = False) -> bool:
        """Whether any tensor's name contains `part`. With random weights, it is `if_random`."""
        return if_random if self.tensors is None else any(part in key for key in self.tensors)

    def aux_layers(self, eagle_keys_first: bool) -> tuple[int, ...]:
        """Return the target's layers whose input is read, or nothing if the config names none."""
        settings, section = self.settings, _section(self.raw, "eagle_config", self.name)
        names_outputs = "eagle_aux_hidden_state_layer_ids" in section
        eagle = [layer + names_outputs for layer in settings.eagle_aux_hidden_state_layer_ids]
        others = settings.aux_hidden_state_layer_ids or [i + 1 for i in settings.target_layer_ids]
        return tuple(
            (eagle or others if eagle_keys_first else others or eagle) or settings.layer_ids
        )


def open_checkpoint(
    model: str,
    revision: str | None,
    name: str,
    weights: bool,
    speculators_types: Collection[str] = (),
    prefix: str = "",
    hf_overrides: str | None = None,
) -> DraftCheckpoint:
    """Open a folder or a name on the Hub, and if `weights` is true its tensors under `prefix`."""
    folder = locate(model, revision)
    raw = _section({"config": read_config(folder, hf_overrides)}, "config", name)
    layer = _section(raw, "transformer_layer_config", name) or raw
    merged = layer | raw
    for section in _SECTIONS:
        merged |= _section(raw, section, name)
    checkpoint = DraftCheckpoint(name, folder, raw, layer, merged, validate(Settings, merged, name))
    _refuse_variants(checkpoint, speculators_types)  # Before any weights are downloaded.
    if weights:
        tensors = open_tensors(model, revision, prefix)
        has_midlayer = any(key.startswith("midlayer.") for key in tensors)
        for old, new in _RENAMED.items():
            tensors = {re.sub(old, new, key): value for key, value in tensors.items()}
        checkpoint = replace(checkpoint, tensors=tensors, has_midlayer=has_midlayer)
        _refuse_variants(checkpoint, speculators_types)
    return checkpoint


def _section(config: dict[str, Any], key: str, name: str) -> dict[str, Any]:
    """Return the settings under `key`. A null, or an empty list of layers, counts as absent."""
    section = config.get(key, {})
    if not isinstance(section, dict):
        raise SetupError(f"{name} has an invalid {key} in config.json: it should be an object")
    return {
        key: value
        for key, value in section.items()
        if value is not None and not (value == [] and key.endswith("layer_ids"))
    }


def _refuse_variants(checkpoint: DraftCheckpoint, speculators_types: Collection[str]) -> None:
    settings = checkpoint.settings
    declared, medusa = (
        settings.speculators_model_type,
        "medusa" if settings.medusa_num_heads else "",
    )
    words = [declared, checkpoint.architecture, settings.markov_head_type, medusa]
    evidence = " ".join([*words, *(checkpoint.tensors or ())])
    found = [kind for kind, sign in _REFUSED.items() if re.search(sign, evidence, re.IGNORECASE)]
    if declared and declared not in speculators_types:
        found.append(f"speculators' {declared!r}")
    if settings.projector_type not in ("", "dflash", "dspark"):
        found.append(f"DFlash with the projector {settings.projector_type!r}")
    if found:
        raise SetupError(
            f"{checkpoint.name} is a kind of drafter that is not supported: {found[0]}"
        )
