"""Adds each row's parts [rows, parts, width], weighted by `shares` [rows, parts] if given.

With `normalise`, a row's shares are first scaled to sum to 1.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import follow, pdl_options


class SplitK(NamedTuple):
    """A product that was split along its depth. The kernel that reads it adds the parts.

    Parts in 16 bits lose about as much as rounding their sum would.
    """

    values: Tensor  # [..., parts, width]


GemmOutput = Tensor | SplitK


def _reference(
    parts: Tensor, dtype: torch.dtype, shares: Tensor | None = None, normalise: bool = False
) -> Tensor:
    if shares is not None:
        parts = parts * (shares / shares.sum(1, keepdim=True) if normalise else shares)[:, :, None]
    return parts.sum(1).to(dtype)


@triton.jit
def _combine(
    parts, shares, out, PARTS: tl.constexpr, WIDTH: tl.constexpr, NORMALISE: tl.constexpr,
    BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    follow(USE_PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, whole = tl.zeros([BLOCK], tl.float32), 0.0
    for part in tl.static_range(PARTS):
        value = tl.load(parts + (row * PARTS + part) * WIDTH + column, column < WIDTH)
        share = 1.0 if shares is None else tl.load(shares + row * PARTS + part)
        total += value.to(tl.float32) * share
        whole += share
    tl.store(out + row * WIDTH + column, total / whole if NORMALISE else total, column < WIDTH)


def _launch(
    parts: Tensor, dtype: torch.dtype, shares: Tensor | None = None, normalise: bool = False
) -> Tensor:
    (rows, count, width), block = parts.shape, 1024
    out = parts.new_empty(rows, width, dtype=dtype)
    _combine[(rows, triton.cdiv(width, block))](
        parts, shares, out, count, width, normalise, block, **pdl_options(out.device)
    )
    return out


combine = Operation(_launch, _reference)


def reduce_split_k(x: GemmOutput) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return combine(x.values.flatten(0, -3), x.values.dtype).view(*x.values.shape[:-2], -1)


def terms(x: GemmOutput) -> tuple[Tensor, int]:
    """What `load_sum` needs."""
    return (x.contiguous(), 1) if isinstance(x, Tensor) else (x.values, x.values.shape[-2])


@triton.jit
def load_sum(x, row, column, inside, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    cells = x + row * PARTS * WIDTH + column
    value = tl.load(cells, inside, other=0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        value += tl.load(cells + part * WIDTH, inside, other=0).to(tl.float32)
    return value
