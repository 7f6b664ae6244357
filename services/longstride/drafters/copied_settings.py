"""Drops the settings that a draft head's config has copied from a hybrid target, but not followed.

The packages that train heads build Llama's or Qwen3's layers whatever the target is. Those layers
all have softmax attention, and rotate the whole of each head.
"""

import logging
from typing import Any

from longstride.models.config import ModelConfig
from longstride.models.registry import FAMILIES

log = logging.getLogger(__name__)

_PARTIAL = "partial_rotary_factor"
_ROPE_KEYS = (_PARTIAL, "mrope_section", "mrope_interleaved")


def without_copied_settings(
    layer: dict[str, Any], target: ModelConfig, name: str
) -> dict[str, Any]:
    """Return the settings of a head's `layer` as it was trained. The log calls the head `name`."""
    if not target.is_hybrid:
        return layer
    kept = _without_rope_keys(layer, name)
    for section in "rope_parameters", "rope_scaling":
        if isinstance(layer.get(section), dict):
            kept[section] = _without_rope_keys(layer[section], name)
    if FAMILIES.get(str(layer.get("model_type"))) is FAMILIES[target.model_type]:
        del kept["model_type"]
    if "linear_attention" in (layer.get("layer_types") or ()):
        del kept["layer_types"]
    return kept


def _without_rope_keys(settings: dict[str, Any], name: str) -> dict[str, Any]:
    if settings.get(_PARTIAL) not in (None, 1):
        log.info("%s has a %s, which is passed over as it is in training", name, _PARTIAL)
    return {key: value for key, value in settings.items() if key not in _ROPE_KEYS}
