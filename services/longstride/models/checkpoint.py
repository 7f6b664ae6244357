"""Reads checkpoints into models."""

import json
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path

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
    tensors = {}
    for file in files:
        try:
            if file.suffix == ".bin":
                tensors |= torch.load(file, "cpu", weights_only=True, mmap=True)
            else:
                tensors |= load_file(file)
        except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
            raise SetupError(f"cannot read {file}: {str(error).splitlines()[0]}") from error
    return {key.removeprefix("model."): value for key, value in tensors.items()}


def _weight_files(name: str, revision: str | None, stem: str, suffix: str) -> list[Path]:
    folder = locate(name, revision, [*SETTINGS, f"{stem}*.{suffix}"])
    whole, index = folder / f"{stem}.{suffix}", folder / f"{stem}.{suffix}.index.json"
    if whole.is_file():
        return [whole]
    if not index.is_file():
        return []
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
    except (ValueError, KeyError) as error:
        raise SetupError(f"{index} is not a valid index of shards: {error}") from error
    return [folder / shard for shard in sorted(shards)]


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
