"""Fills a model, or one rank's shard of it, from a checkpoint or at random."""

import logging
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from longstride.layers.attention.base import Attention
from longstride.layers.linear import Linear
from longstride.layers.moe import MoE
from longstride.layers.norm import RMSNorm
from longstride.models.base import Model
from longstride.weights.checkpoint import CALIBRATION, match_tensors
from longstride.weights.quantization.base import QuantizedWeight, Weight
from longstride.weights.sharding import Shard

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Model)
_RANDOM_STD = 0.02


def load_weights(
    model: Model,
    tensors: Mapping[str, Tensor] | None,
    name: str,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Move a model off the meta device and fill it: with `tensors`, or else at random."""
    if unused := {key.rpartition(".")[2] for key in tensors or () if CALIBRATION.search(key)}:
        log.info(
            "%s has scales that are not needed (%s): activations are scaled by token, "
            "and the KV cache is kept in --dtype",
            name,
            ", ".join(sorted(unused)),
        )
    _set_dtype(model, dtype)
    model.to_empty(device=device).requires_grad_(False)
    if tensors is None:
        return _randomize(model, device, dtype)
    held = held_weights(model)
    for key, source in read_weights(unsharded(model), tensors, name):
        if key not in held:
            continue
        view, shard = held[key]
        if (
            isinstance(view, QuantizedWeight)
            and view.shape[1] < source.shape[1]
            and isinstance(source, Tensor)
        ):
            # A scale may cover a whole row, so the row is quantized before it is cut.
            with device:
                whole = view.empty(source.shape)
            whole.copy_(source)
            source = whole
        shard.extract(view, source)


def read_weights(
    model: Model, tensors: Mapping[str, Tensor], name: str
) -> Iterator[tuple[str, Weight]]:
    """Check a checkpoint against an unsharded model, and yield the source of each weight."""
    renamed = {ours: each for key, each in tensors.items() if (ours := model.rename_tensor(key))}
    return match_tensors(dict(checkpoint_views(model)), renamed, model.config.quantization, name)


def unsharded(model: M) -> M:
    """Return the whole model that `model` is a shard of: itself, or a copy on the meta device."""
    if model.tp.size == 1:
        return model
    with torch.device("meta"):
        whole = type(model)(model.config)
    _set_dtype(whole, next(model.parameters()).dtype)
    return whole


def checkpoint_views(model: nn.Module) -> Iterator[tuple[str, Weight]]:
    """Yield the model's weights as a checkpoint names them. Fused matrices become views.

    A view's rows may lie in another order than the checkpoint's, which `held_weights` gives.
    """
    return ((key, view) for key, view, _ in _checkpoint_entries(model))


def held_weights(model: nn.Module) -> dict[str, tuple[Weight, Shard]]:
    """Return this rank's weights by checkpoint name, each with the part of the whole that it is."""
    entries = _checkpoint_entries(model)
    return {key: (view, shard) for key, view, shard in entries if view.shape.numel()}


def _checkpoint_entries(model: nn.Module) -> Iterator[tuple[str, Weight, Shard]]:
    shards = {
        f"{owner}.{parameter}": shard
        for owner, module in model.named_modules()
        if isinstance(module, Attention)
        for parameter, shard in module.shards().items()
    }
    for name, tensor in model.state_dict().items():
        owner, _, parameter = name.rpartition(".")
        module = model.get_submodule(owner)
        if not isinstance(module, Linear):
            yield name, tensor, shards.get(name, Shard())
        elif parameter in ("weight", "bias"):  # The weight's view includes any scales.
            quantized = parameter == "weight" and module.format is not None
            for part, view in module.unfuse(owner, module.matrix if quantized else tensor):
                yield f"{part}.{parameter}", view, module.shard(part.rpartition(".")[2], parameter)


def expert_stacks(model: nn.Module) -> dict[str, Weight]:
    """Return each layer's routed experts as transformers 5 holds and names them."""
    linears = _linears(model).items()
    return {name: each.matrix[: each.num_experts] for name, each in linears if each.num_experts}


def unstack_experts(model: nn.Module, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return `weights` with views of single experts in place of any of the `expert_stacks`."""
    linears = _linears(model)
    found: dict[str, Weight] = {}
    for name, weight in weights.items():
        if name in linears:
            found |= {f"{part}.weight": view for part, view in linears[name].unfuse(name, weight)}
        else:
            found[name] = weight
    return found


def size_in_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """The size of the parameters once loaded in `dtype`. Quantized ones keep their own types."""
    plain = sum(each.numel() * kind.itemsize for each, kind in _plain_parameters(model, dtype))
    return plain + sum(t.nbytes for each in quantized_weights(model) for t in each.tensors.values())


def quantized_weights(model: nn.Module) -> list[QuantizedWeight]:
    matrices = (each.matrix for each in _linears(model).values())
    return [matrix for matrix in matrices if isinstance(matrix, QuantizedWeight)]


def _linears(model: nn.Module) -> dict[str, Linear]:
    return {name: each for name, each in model.named_modules() if isinstance(each, Linear)}


def _plain_parameters(
    model: nn.Module, dtype: torch.dtype
) -> list[tuple[nn.Parameter, torch.dtype]]:
    """List the parameters that are not quantized, each with its type in a model of `dtype`."""
    quantized = {id(t) for each in quantized_weights(model) for t in each.tensors.values()}
    attentions = (each for each in model.modules() if isinstance(each, Attention))
    exact = {id(each.get_parameter(key)) for each in attentions for key in each.float32_parameters}
    return [
        (each, torch.float32 if id(each) in exact else dtype)
        for each in model.parameters()
        if id(each) not in quantized
    ]


def _set_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    for parameter, kind in _plain_parameters(model, dtype):
        parameter.data = parameter.data.to(kind)


def _randomize(model: Model, device: torch.device, dtype: torch.dtype) -> None:
    for key, view in checkpoint_views(model):
        if isinstance(view, QuantizedWeight):
            view.copy_(torch.empty(view.shape, dtype=dtype, device=device).normal_(0, _RANDOM_STD))
        elif not view.is_floating_point():
            view.zero_()
        elif view.dim() == 1 and key.endswith("weight"):
            view.fill_(1)
        else:
            view.normal_(0, _RANDOM_STD)
    for module in model.modules():
        if isinstance(module, RMSNorm) and module.zero_centered:
            module.weight.zero_()
    if model.tp.size > 1:  # Every rank must choose the same experts.
        same = torch.Generator(device).manual_seed(0)
        for moe in (module for module in model.modules() if isinstance(module, MoE)):
            moe.gate.weight.normal_(0, _RANDOM_STD, generator=same)
