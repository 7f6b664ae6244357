"""Residual addition and RMSNorm. Returns (the normalised sum, the sum).

With `rounded`, the first is in FP8, as `quantize_rows` would make it. Parts need a residual.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.elementwise.combine import GemmOutput, load_sum, reduce_split_k, terms
from longstride_kernels.gemm.fp8 import Matrix, empty_rows, quantize, store_rounded
from longstride_kernels.gemm.tile import operands
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import follow, pdl_options


def normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], None, eps) * weight


def _reference(
    x: GemmOutput, residual: Tensor | None, weight: Tensor, eps: float, rounded: bool = False
) -> tuple[Matrix, Tensor]:
    total = reduce_split_k(x) if residual is None else reduce_split_k(x) + residual
    out = normalise(total, weight, eps)
    return quantize(out) if rounded else out, total


@triton.jit
def _add_norm(
    x, residual, weight, out, scales, total, eps,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside, cell = column < WIDTH, row * WIDTH + column
    dtype = x.dtype.element_ty
    gain = tl.load(weight + column, inside, other=0).to(tl.float32)
    follow(USE_PDL)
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
    x: GemmOutput, residual: Tensor | None, weight: Tensor, eps: float, rounded: bool = False
) -> tuple[Matrix, Tensor]:
    values, parts = terms(x)
    total = values if residual is None else values.new_empty(residual.shape)
    out = empty_rows(total) if rounded else torch.empty_like(total)
    width = len(weight)
    block = triton.next_power_of_2(width)
    _add_norm[(total.numel() // width,)](
        values, residual, weight, *operands(out), total, eps, parts, width, block,
        num_warps=min(max(block // 256, 1), 16), **pdl_options(total.device),
    )  # fmt: skip
    return out, total


add_rms_norm = Operation(_launch, _reference)
