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


def read_settings(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise a SetupError that says what is wrong with it."""
    try:
        settings = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return settings


def read_config(folder: Path) -> dict[str, Any]:
    return read_settings(folder / "config.json")


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's settings, whether or not they lie in a wrapper's `text_config`.

    A wrapper's null or false is its default, and overrules nothing.
    """
    if not isinstance(text := config.get("text_config"), dict):
        return config
    wrapper = {key: value for key, value in config.items() if key != "text_config"}
    stated = {key: value for key in _WRAPPER_SETTINGS if (value := wrapper.get(key)) is not None}
    return wrapper | text | {key: value for key, value in stated.items() if value is not False}
