"""Residual addition and RMSNorm. Returns (the normalised sum, the sum).

With `rounded`, the first is in FP8, as `quantise_rows` would make it. Parts need a residual.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.combine import Sum, load_sum, terms, whole
from longstride_kernels.fp8 import Matrix, empty_rows, quantise, store_rounded
from longstride_kernels.operation import Operation
from longstride_kernels.overlap import follow, overlapping
from longstride_kernels.tile import operands


def normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], None, eps) * weight


def _twin(
    x: Sum, residual: Tensor | None, weight: Tensor, eps: float, rounded: bool = False
) -> tuple[Matrix, Tensor]:
    total = whole(x) if residual is None else whole(x) + residual
    out = normalise(total, weight, eps)
    return quantise(out) if rounded else out, total


@triton.jit
def _add_norm(
    x, residual, weight, out, scales, total, eps,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside, cell = column < WIDTH, row * WIDTH + column
    dtype = x.dtype.element_ty
    gain = tl.load(weight + column, inside, other=0).to(tl.float32)
    follow(OVERLAP)
    value = load_sum(x, row, column, inside, PARTS, WIDTH)
    if residual is not None:
        summed = (value + tl.load(residual + cell, inside, other=0).to(tl.float32)).to(dtype)
        tl.store(total + cell, summed, inside)
        value = summed.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    value = (value.to(dtype).to(tl.float32) * gain).to(dtype)
    if scales is None:
        tl.store(out + cell, value, inside)
    else:
        store_rounded(out + cell, scales + row, value.to(tl.float32), inside)


def _launch(
    x: Sum, residual: Tensor | None, weight: Tensor, eps: float, rounded: bool = False
) -> tuple[Matrix, Tensor]:
    values, parts = terms(x)
    total = values if residual is None else values.new_empty(residual.shape)
    out = empty_rows(total) if rounded else torch.empty_like(total)
    width = len(weight)
    block = triton.next_power_of_2(width)
    _add_norm[(total.numel() // width,)](
        values, residual, weight, *operands(out), total, eps, parts, width, block,
        num_warps=min(max(block // 256, 1), 16), **overlapping(total.device),
    )  # fmt: skip
    return out, total


add_rms_norm = Operation(_launch, _twin)
