"""Residual addition and RMSNorm. Returns (the normalised sum, the sum)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.overlap import follow, overlapping


def normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], None, eps) * weight


def _twin(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return normalise(total, weight, eps), total


@triton.jit
def _add_norm(
    x,
    residual,
    weight,
    out,
    total,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    cell = tl.program_id(0) * WIDTH + column
    dtype = out.dtype.element_ty
    gain = tl.load(weight + column, inside).to(tl.float32)
    follow(OVERLAP)
    value = tl.load(x + cell, inside, other=0).to(tl.float32)
    if residual is not None:
        rounded = (value + tl.load(residual + cell, inside, other=0).to(tl.float32)).to(dtype)
        tl.store(total + cell, rounded, inside)
        value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    tl.store(out + cell, value.to(dtype).to(tl.float32) * gain, inside)


def _launch(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    out = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    _add_norm[(x.numel() // width,)](
        x,
        residual,
        weight,
        out,
        total,
        eps,
        width,
        block,
        num_warps=min(max(block // 512, 1), 16),
        **overlapping(x.device),
    )
    return out, total


add_rms_norm = Operation(_launch, _twin)
