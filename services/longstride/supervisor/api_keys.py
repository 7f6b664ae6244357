"""Gives the router the keys of --api-key or VLLM_API_KEY in a file that only this user can read.

Config holds only that file's path, so no key reaches a child's command line or a log.
"""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from longstride.errors import SetupError
from longstride.rpc.auth import read_keys
from longstride.supervisor.environment import API_KEY_VARIABLE

log = logging.getLogger(__name__)


def without_api_key(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of Config among `settings`, for a command that has no use for a key."""
    return {name: value for name, value in settings.items() if name != "api_key"}


@contextmanager
def with_key_file(settings: dict[str, Any], folder: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield `settings` with an `api_key_file`, in place of their `api_key` or of the variable."""
    source, keys = "--api-key", settings.get("api_key")
    if settings.get("api_key_file") is not None:
        if keys is not None:
            raise SetupError("give --api-key or --api-key-file, not both")
    elif keys is None and (key := os.environ.get(API_KEY_VARIABLE)):
        source, keys = API_KEY_VARIABLE, [key]
        log.warning("the API key is the one in %s", API_KEY_VARIABLE)
    if keys is None:
        yield settings
        return
    with tempfile.NamedTemporaryFile(prefix="api-keys-", dir=folder, buffering=0) as file:
        file.write("\n".join(keys).encode(errors="replace"))
        _check_keys(source, keys, file.name)
        yield without_api_key(settings) | {"api_key_file": file.name}


def _check_keys(source: str, keys: list[str], file: str) -> None:
    """Refuse keys that the router would not read back, as an empty one from an unset variable."""
    try:
        are_valid = read_keys(source, file) == [key.strip() for key in keys]
    except SetupError:
        are_valid = False
    if not are_valid:
        raise SetupError(
            f"a key in {source} must be 1 to 1,024 ASCII characters, without spaces, quotes "
            "or a leading #"
        )
