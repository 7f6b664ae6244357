"""Reads checkpoints into models."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from longstride.errors import SetupError
from longstride.hub import SETTINGS, locate
from longstride.models.layers import Linear


def open_tensors(name: str, revision: str | None) -> dict[str, Tensor]:
    """A model's tensors, mapped from disk, under their names without any `model.` prefix."""
    files = _weight_files(name, revision, "model", "safetensors")
    files = files or _weight_files(name, revision, "pytorch_model", "bin")
    if not files:
        raise SetupError(f"model {name!r} has no model.safetensors or pytorch_model.bin")
    tensors = {key: tensor for file in files for key, tensor in _read_shard(file).items()}
    return {key.removeprefix("model."): value for key, value in tensors.items()}


def load_pickled(file: Path) -> Any:
    """What `torch.save` wrote, provided that loading it runs no code."""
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
    folder = locate(name, revision, [*SETTINGS, f"{stem}*.{suffix}"])
    whole, index = folder / f"{stem}.{suffix}", folder / f"{stem}.{suffix}.index.json"
    if whole.is_file():
        return [whole]
    if not index.is_file():
        return []
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / shard for shard in sorted(shards)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{index} is not a valid index of shards: {error}") from error


def checkpoint_views(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors as a checkpoint names them. Fused matrices are split into views."""
    for name, tensor in model.state_dict().items():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(module, Linear) and module.parts:
            views = tensor.split(list(module.parts.values()))
            for part, view in zip(module.parts, views, strict=True):
                yield f"{owner.rpartition('.')[0]}.{part}.{leaf}", view
        else:
            yield name, tensor


def match_tensors(
    model: nn.Module, tensors: Mapping[str, Tensor], name: str
) -> list[tuple[Tensor, Tensor]]:
    """(destination, source) for each of the model's tensors. Any misfit is an error."""
    views = dict(checkpoint_views(model))
    # Some checkpoints hold RoPE tables, or a copy of a head that is tied to the embedding.
    spare = {key for key in tensors if key == "lm_head.weight" or "rotary_emb" in key}
    for problem, keys in [
        ("lacks", views.keys() - tensors.keys()),
        ("has unexpected", tensors.keys() - views.keys() - spare),
    ]:
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise SetupError(f"{name} {problem} tensors: {', '.join(sorted(keys)[:3])}{more}")
    for key, view in views.items():
        if tensors[key].shape != view.shape:
            found, wanted = list(tensors[key].shape), list(view.shape)
            raise SetupError(f"{name}: {key} has shape {found}, but {wanted} is needed")
        if tensors[key].is_floating_point() != view.is_floating_point():
            raise SetupError(f"{name}: {key} cannot have the type {tensors[key].dtype}")
    head = None if "lm_head.weight" in views else tensors.get("lm_head.weight")
    if head is not None and not head.equal(tensors.get("embed_tokens.weight", head)):
        raise SetupError(f"{name} sets tie_word_embeddings, but its head and embedding differ")
    return [(view, tensors[key]) for key, view in views.items()]


def materialise(
    model: nn.Module,
    tensors: Mapping[str, Tensor] | None,
    name: str,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Move a model from the meta device and fill it: with `tensors`, or else at random."""
    model.to(dtype).to_empty(device=device).requires_grad_(False)
    if tensors is not None:
        for view, tensor in match_tensors(model, tensors, name):
            view.copy_(tensor)
        return
    for key, view in checkpoint_views(model):
        if not view.is_floating_point():
            view.zero_()
        elif view.dim() == 1 and key.endswith("weight"):
            view.fill_(1)
        else:
            view.normal_(0, 0.02)


def size_in_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    return sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize
