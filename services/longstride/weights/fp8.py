"""Turns a checkpoint's matrices, stacked or in FP8, into the form in which they are served."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor
from triton import cdiv

from longstride.errors import SetupError
from longstride.weights.quantization import Quantization
from longstride_kernels.gemm.fp8 import Fp8Tensor, Matrix, dequantize, index_matrix, quantize

SCALE = "_scale"  # follows the name of an FP8 weight
_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv|_scale)?")
# Scales that were calibrated for activations and the KV cache. Neither needs them: a row of
# activations is scaled as it comes, and attention is not quantised.
CALIBRATED = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)$"
)
_SLICE = 2**23  # numbers rounded at a time, since that takes a few copies in float32


def standardise(tensors: Mapping[str, Tensor], how: Quantization | None) -> dict[str, Tensor]:
    """Views with a matrix for each expert, and with one name for an FP8 weight's scales."""
    found: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        if stack := _STACK.fullmatch(key):
            found |= _unstack(stack, tensor, how)
        elif CALIBRATED.search(key):
            continue
        elif not how:
            found[key] = tensor
        elif not key.endswith("weight_zero_point") or tensor.float().any():
            found[key.replace("weight_scale_inv", "weight" + SCALE)] = tensor  # It multiplies too.
    return found


def _unstack(name: re.Match[str], stack: Tensor, how: Quantization | None) -> dict[str, Tensor]:
    """transformers 5 can save a layer's experts as it holds them, in two tensors."""
    owner, kind, scales = name.groups()
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    if stack.dim() != 3:
        raise SetupError(f"{name[0]} has shape {list(stack.shape)}, but is a stack of matrices")
    lines = stack.shape[1]
    if how and how.block and not scales and kind == "gate_up_proj" and lines // 2 % how.block[0]:
        raise SetupError(f"{name[0]} has blocks of scales that straddle its two halves")
    pieces = stack.tensor_split(len(parts), dim=1) if lines > 1 else [stack] * len(parts)
    return {
        f"{owner}.{expert}.{part}.weight{SCALE if scales else ''}": matrix
        for part, piece in zip(parts, pieces, strict=True)
        for expert, matrix in enumerate(piece)
    }


def scale_block(weight: Tensor, scales: Tensor, how: Quantization) -> tuple[int, int] | None:
    """The lines and columns (0 is all) under each scale, or None if the two do not fit."""
    if weight.dim() != 2 or not scales.is_floating_point():
        return None
    lines, depth = weight.shape
    if scales.shape in ((lines,), (lines, 1)):
        return 1, 0
    if how.block and scales.shape == (cdiv(lines, how.block[0]), cdiv(depth, how.block[1])):
        return how.block
    return (lines, 0) if scales.numel() == 1 else None


def read_matrix(tensors: Mapping[str, Tensor], key: str, how: Quantization | None) -> Matrix:
    """Every layout of scales becomes one scale for each line, so that parts can be fused."""
    weight = tensors[key]
    if key + SCALE not in tensors:
        return weight
    scales = tensors[key + SCALE]
    block = how and scale_block(weight, scales, how)
    assert block
    table = scales.float().reshape(cdiv(len(weight), block[0]), -1)
    by_line = table.repeat_interleave(block[0], 0)[: len(weight)]
    return Fp8Tensor(weight.view(torch.uint8), by_line, block[1])


def write(place: Matrix, source: Matrix) -> None:
    """Copies in place, widening from FP8 or rounding to it as needed."""
    if isinstance(place, Tensor):
        place.copy_(dequantize(source))
        return
    step = cdiv(_SLICE, place.shape[1:].numel())
    for start in range(0, place.shape[0], step):
        lines = slice(start, start + step)
        part = index_matrix(source, lines)
        if isinstance(part, Tensor) or part.group not in (0, place.group):
            part = quantize(dequantize(part).to(place.values.device), place.group)
        place.values[lines].copy_(part.values)
        place.scales[lines].copy_(part.scales)
