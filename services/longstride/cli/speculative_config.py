"""Translates vLLM's --speculative-config into fields of Config."""

import json
from typing import Any

from longstride.errors import SetupError

_TOKENS = "num_speculative_tokens"
_FIELDS = {
    "method": "speculative_algorithm",
    "model": "draft",
    "revision": "draft_revision",
    "quantization": "draft_quantization",
}


def read_speculative_config(text: str) -> dict[str, Any]:
    """Return the fields that the JSON object in `text` stands for."""
    try:
        given = json.loads(text)
    except ValueError as error:
        raise SetupError(f"--speculative-config is not valid JSON: {error}") from error
    if not isinstance(given, dict):
        raise SetupError("--speculative-config must be a JSON object")
    settings: dict[str, Any] = {}
    for key, value in given.items():
        if key not in (*_FIELDS, _TOKENS):
            known = ", ".join([*_FIELDS, _TOKENS])
            raise SetupError(f"--speculative-config has the key {key!r}; supported: {known}")
        if value is None:
            continue
        if key == _TOKENS:  # vLLM drafts a chain.
            if type(value) is not int or not 1 <= value <= 31:
                raise SetupError(f"{key} in --speculative-config must be an integer from 1 to 31")
            settings["speculative_num_steps"], settings["speculative_eagle_topk"] = value, 1
            settings["speculative_num_draft_tokens"] = value + 1
        elif isinstance(value, str):
            settings[_FIELDS[key]] = value
        else:
            raise SetupError(f"{key} in --speculative-config must be a string")
    return settings
