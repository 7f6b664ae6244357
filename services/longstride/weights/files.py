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


def open_tensors(name: str, revision: str | None) -> dict[str, Tensor]:
    """Map a model's tensors from disk, under their names without any `model.` prefix."""
    files = _weight_files(name, revision, "model", "safetensors")
    files = files or _weight_files(name, revision, "pytorch_model", "bin")
    if not files:
        raise SetupError(f"model {name!r} has no model.safetensors or pytorch_model.bin")
    tensors = {key: tensor for file in files for key, tensor in _read_shard(file).items()}
    return {key.removeprefix("model."): value for key, value in tensors.items()}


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


def _weight_files(name: str, revision: str | None, stem: str, suffix: str) -> list[Path]:
    patterns = [*CONFIG_FILE_PATTERNS, f"{stem}*.{suffix}"]
    folder = locate(name, revision, patterns)
    whole, index = folder / f"{stem}.{suffix}", folder / f"{stem}.{suffix}.index.json"
    if whole.is_file():
        return [whole]
    if not index.is_file():
        return []
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        missing = [shard for shard in shards if not (folder / shard).exists()]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{index} is not a valid index of shards: {error}") from error
    if missing:  # Shards may have any names, such as layers-0.safetensors.
        folder = locate(name, revision, [*patterns, *missing])
    return [folder / shard for shard in shards]
