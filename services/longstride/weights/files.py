"""Opens a checkpoint's weight files."""

import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from longstride.errors import SetupError
from longstride.hub import CONFIG_FILE_PATTERNS, locate


def open_tensors(name: str, revision: str | None, prefix: str = "") -> dict[str, Tensor]:
    """Map a model's tensors from disk, under their names without any `model.` prefix.

    Only those that then start with `prefix` are returned, and only their shards are downloaded.
    """
    for whole in "model.safetensors", "pytorch_model.bin":
        if (files := _weight_files(name, revision, whole, prefix)) is not None:
            return {
                key.removeprefix("model."): tensor
                for file in files
                for key, tensor in _read_shard(file).items()
                if _is_under(prefix, key)
            }
    raise SetupError(f"model {name!r} has no model.safetensors or pytorch_model.bin")


def load_pickled(file: Path) -> Any:
    """Load what `torch.save` wrote, provided that loading it runs no code."""
    try:
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise SetupError(
            f"cannot read {file}: it is damaged, or holds more than tensors and plain values"
        ) from error


def _read_shard(file: Path) -> dict[str, Tensor]:
    try:
        tensors = load_pickled(file) if file.suffix == ".bin" else load_file(file)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read {file}: {error}") from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise SetupError(f"{file} does not hold tensors by name")
    return tensors


def _is_under(prefix: str, key: str) -> bool:
    return key.removeprefix("model.").startswith(prefix)


def _weight_files(name: str, revision: str | None, whole: str, prefix: str) -> list[Path] | None:
    """Return the file `whole`, or else the shards that its index lists. None if neither exists."""
    folder = locate(name, revision, [*CONFIG_FILE_PATTERNS, whole])
    if (folder / whole).is_file():
        return [folder / whole]
    if not (index := folder / f"{whole}.index.json").is_file():
        return None
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        shards = sorted({shard for key, shard in weight_map.items() if _is_under(prefix, key)})
        is_complete = all((folder / shard).exists() for shard in shards)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{index} is not a valid index of shards: {error}") from error
    if not is_complete:  # Shards may have any names, such as layers-0.safetensors.
        folder = locate(name, revision, [*CONFIG_FILE_PATTERNS, *shards])
    return [folder / shard for shard in shards]
