"""Reads a checkpoint's JSON configuration files, such as config.json."""

import json
from pathlib import Path
from typing import Any

from longstride.errors import SetupError

# transformers takes these from a multimodal wrapper, and its other settings from `text_config`.
_WRAPPER_SETTINGS = (
    "model_type", "dtype", "torch_dtype", "eos_token_id", "quantization_config",
    "compression_config", "tie_word_embeddings",
)  # fmt: skip
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")  # two names for one section
_UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor")


def read_settings(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise a SetupError that says what is wrong with it."""
    try:
        return parse_object(path.read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


def parse_object(text: str | bytes, name: str) -> dict[str, Any]:
    """Return the JSON object in `text`. Errors call it `name`."""
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise SetupError(f"{name} does not hold a JSON object")
    return settings


def merge(settings: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with the values of `update`. An object in both is merged in turn."""
    merged = settings | update
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            merged[key] = merge(settings[key], value)
    return merged


def read_config(folder: Path, hf_overrides: str | None = None) -> dict[str, Any]:
    """Read a config.json, and apply --hf-overrides if it is MODEL's.

    An override reaches the language model whether or not either of them has a `text_config`.
    """
    config = read_settings(folder / "config.json")
    if not hf_overrides:
        return config
    overrides = parse_object(hf_overrides, "--hf-overrides")
    overrides |= _section(overrides, "text_config")
    overrides.pop("text_config", None)
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = _override(text, overrides)
    return _override(config, overrides)


def _override(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply the overrides. Those of RoPE go to `rope_scaling`, which prevails over its other keys.

    A RoPE section that names a type replaces the model's scaling, and a null one removes it.
    """
    rope = {key: value for key, value in overrides.items() if key == "rope_theta"}
    for key in _ROPE_SECTIONS:
        if key in overrides:
            rope |= _section(overrides, key) or {"rope_type": "default"}
    merged = merge(settings, {k: v for k, v in overrides.items() if k not in _ROPE_SECTIONS})
    saved = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if rope and isinstance(saved, dict):
        if "rope_type" in rope or "type" in rope:
            saved = {key: value for key, value in saved.items() if key in _UNSCALED_ROPE}
        merged["rope_scaling"] = saved | rope
    return merged


def _section(overrides: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := overrides.get(key) or {}, dict):
        raise SetupError(f"{key} in --hf-overrides must be a JSON object")
    return section


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's settings, whether or not they lie in a wrapper's `text_config`.

    A wrapper's null or false is its default, and overrules nothing.
    """
    if not isinstance(text := config.get("text_config"), dict):
        return config
    wrapper = {key: value for key, value in config.items() if key != "text_config"}
    stated = {key: value for key in _WRAPPER_SETTINGS if (value := wrapper.get(key)) is not None}
    return wrapper | text | {key: value for key, value in stated.items() if value is not False}
