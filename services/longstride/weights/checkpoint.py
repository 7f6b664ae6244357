"""Reads checkpoints into models."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from longstride.drafters.head import DraftHead
from longstride.errors import SetupError
from longstride.layers.linear import Linear
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder
from longstride.weights.fp8 import CALIBRATED, SCALE, read_matrix, scale_block, standardise, write
from longstride.weights.quantization import Quantization
from longstride_kernels.gemm.fp8 import E4M3, Fp8Tensor, Matrix, index_matrix, quantize, raw_values

log = logging.getLogger(__name__)


def with_stored_head(shape: ModelConfig, tensors: Mapping[str, Tensor] | None) -> ModelConfig:
    """As in transformers, a head that differs from the embedding overrules tie_word_embeddings."""
    head, table = ((tensors or {}).get(f"{key}.weight") for key in ("lm_head", "embed_tokens"))
    if shape.tied and head is not None and table is not None and not head.to(table).equal(table):
        log.info("tie_word_embeddings is passed over, since the checkpoint has a head of its own")
        return replace(shape, tied=False)
    return shape


def checkpoint_views(model: nn.Module) -> Iterator[tuple[str, Matrix]]:
    """The model's tensors as a checkpoint names them. Fused matrices are split into views."""
    for name, tensor in model.state_dict().items():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        if not isinstance(module, Linear):
            yield name, tensor
        elif leaf != "scales":
            fp8 = leaf == "weight" and module.scales is not None
            for part, view in _split(module, owner, module.matrix if fp8 else tensor):
                yield f"{part}.{leaf}", view


def parts_of(model: nn.Module, parameter: str) -> list[str]:
    """The checkpoint's names for what a parameter holds, in its order."""
    owner, _, leaf = parameter.rpartition(".")
    module = model.get_submodule(owner)
    if not isinstance(module, Linear):
        return [parameter]
    leaf = "weight" if leaf == "scales" else leaf
    return [f"{part}.{leaf}" for part, _ in _split(module, owner, module.weight)]


def unstacked(model: nn.Module, tensors: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """`tensors`, with views of single experts in place of any of the `expert_stacks`."""
    stacks = expert_stacks(model)
    found: dict[str, Matrix] = {}
    for name, tensor in tensors.items():
        if name in stacks and isinstance(module := model.get_submodule(name), Linear):
            found |= {f"{part}.weight": view for part, view in _split(module, name, tensor)}
        else:
            found[name] = tensor
    return found


def _split(module: Linear, name: str, whole: Matrix) -> Iterator[tuple[str, Matrix]]:
    parent, dot, own = name.rpartition(".")
    parts = module.parts or {own: module.weight.shape[-2]}
    owners = {
        f"{parent}.{expert}.": index_matrix(whole, expert) for expert in range(module.experts)
    }
    for owner, matrix in (owners or {parent + dot: whole}).items():
        for (part, lines), end in zip(parts.items(), itertools.accumulate(parts.values())):  # noqa: B905
            yield owner + part, index_matrix(matrix, slice(end - lines, end))


def expert_stacks(model: nn.Module) -> dict[str, Matrix]:
    """Each layer's experts as transformers 5 holds and names them."""
    modules = model.named_modules()
    return {
        name: each.matrix for name, each in modules if isinstance(each, Linear) and each.experts
    }


def match_tensors(
    model: Decoder | DraftHead, tensors: Mapping[str, Tensor], name: str
) -> Iterator[tuple[str, Matrix]]:
    """The source of each of the model's tensors, read on demand. Any misfit is an error now."""
    views, how = dict(checkpoint_views(model)), model.config.quantization
    tensors = standardise(tensors, how)
    if "lm_head.weight" in tensors.keys() - views.keys():  # A tied table may have either name.
        tensors.setdefault("embed_tokens.weight", tensors["lm_head.weight"])
    # Some checkpoints hold RoPE tables, or a copy of a head that is tied to the embedding.
    spare = {key for key in tensors if key == "lm_head.weight" or "rotary_emb" in key}
    fp8 = {key for key, tensor in tensors.items() if how and tensor.dtype == E4M3}
    wanted = views.keys() | {key + SCALE for key in fp8 if key.endswith(".weight")}
    for problem, keys in [
        ("lacks", wanted - tensors.keys()),
        ("has unexpected", tensors.keys() - wanted - spare),
    ]:
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            if not how and any("weight_scale" in key for key in keys):
                more += "; it is quantised, but its config.json has no quantization_config"
            raise SetupError(f"{name} {problem} tensors: {', '.join(sorted(keys)[:3])}{more}")
    for key, view in views.items():
        if problem := _misfit(tensors[key], tensors.get(key + SCALE), view, how):
            raise SetupError(f"{name}: {key} {problem}")
    return ((key, read_matrix(tensors, key, how)) for key in views)


def _misfit(tensor: Tensor, scales: Tensor | None, view: Matrix, how: Quantization | None) -> str:
    if tensor.shape != view.shape:
        return f"has shape {list(tensor.shape)}, but {list(view.shape)} is needed"
    if how and scales is not None:
        fits = scale_block(tensor, scales, how)
        return "" if fits else f"does not fit its scales: {list(scales.shape)} of {scales.dtype}"
    floating = isinstance(view, Fp8Tensor) or view.is_floating_point()
    if tensor.is_floating_point() != floating or (floating and tensor.element_size() == 1):
        return f"cannot have the type {tensor.dtype}"
    if how and isinstance(view, Fp8Tensor) and not how.on_load:
        return f"is {tensor.dtype}, but quantization_config says that it is FP8"
    return ""


def load_weights(
    model: Decoder | DraftHead,
    tensors: Mapping[str, Tensor] | None,
    name: str,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Move a model from the meta device and fill it: with `tensors`, or else at random."""
    if unused := sorted(
        {key.rpartition(".")[2] for key in tensors or () if CALIBRATED.search(key)}
    ):
        log.info(
            "%s has scales that are not needed (%s): activations are scaled by row, "
            "and the KV cache is kept in --dtype",
            name,
            ", ".join(unused),
        )
    _set_types(model, dtype)
    model.to_empty(device=device).requires_grad_(False)
    views = dict(checkpoint_views(model))
    if isinstance(model, Decoder) and model.ranks.size > 1:
        _fill_shard(model, views, tensors, name)
    elif tensors is None:
        _randomise(views, dtype)
    else:
        for key, source in match_tensors(model, tensors, name):
            write(views[key], source)


def outline(model: Decoder) -> Decoder:
    """The whole model that `model` is a shard of, with its types, on the meta device."""
    with torch.device("meta"):
        whole = Decoder(model.split.whole)
    _set_types(whole, model.head.dtype)
    return whole


def _set_types(model: nn.Module, dtype: torch.dtype) -> None:
    model.to(dtype)
    for module in model.modules():
        if isinstance(module, Linear) and module.scales is not None:
            module.scales.data = module.scales.float()


def _fill_shard(
    model: Decoder, views: dict[str, Matrix], tensors: Mapping[str, Tensor] | None, name: str
) -> None:
    if tensors is None:
        _randomise(views, model.head.dtype)
        same = torch.Generator(model.head.device).manual_seed(0)
        for router in (view for key, view in views.items() if key.endswith("mlp.gate.weight")):
            # Every rank must choose the same experts.
            raw_values(router).normal_(0, 0.02, generator=same)
        return
    for key, source in match_tensors(outline(model), tensors, name):
        if (view := views.get(key)) is None:
            continue
        if (
            isinstance(view, Fp8Tensor)
            and isinstance(source, Tensor)
            and view.shape[1] < source.shape[1]
        ):
            # A scale covers the whole of its line, so the weights are those of a lone rank.
            source = quantize(source.to(model.head.device), view.group)
        write(view, model.split.cut(key, source))


def _randomise(views: dict[str, Matrix], dtype: torch.dtype) -> None:
    for key, view in views.items():
        if isinstance(view, Fp8Tensor):
            write(view, raw_values(view).new_empty(view.shape, dtype=dtype).normal_(0, 0.02))
        elif not view.is_floating_point():
            view.zero_()
        elif view.dim() == 1 and key.endswith("weight"):
            view.fill_(1)
        else:
            view.normal_(0, 0.02)


def size_in_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """FP8 weights and their scales keep their own types."""
    return sum(
        each.numel()
        * (1 if each.dtype == torch.uint8 else 4 if "scales" in name else dtype.itemsize)
        for name, each in model.named_parameters()
    )
