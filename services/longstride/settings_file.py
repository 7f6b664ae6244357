"""Reads a checkpoint's JSON configuration files, such as config.json."""

import json
from pathlib import Path
from typing import Any

from longstride.errors import SetupError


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
