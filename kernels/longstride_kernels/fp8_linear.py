"""`linear` for FP8 weights. On a GPU `x` is FP8 too, and the tensor cores multiply the bytes.

A matrix with too few tiles to fill the GPU is split along its depth, and `combine` adds the parts.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from longstride_kernels.activation import silu_mul
from longstride_kernels.combine import combine
from longstride_kernels.fp8 import Matrix, Scaled, widen
from longstride_kernels.operation import Operation
from longstride_kernels.prepacked import prepacked
from longstride_kernels.tile import (
    line_block,
    multiply_tile,
    operands,
    store_tile,
    tile_lines,
    tiling,
)

_ENOUGH_TILES = 96


def _twin(
    x: Matrix, weight: Scaled, bias: Tensor | None, dtype: torch.dtype, gated: bool = False
) -> Tensor:
    if isinstance(x, Tensor) and (multiply := prepacked(x, weight)):
        product = multiply(x)
    else:
        product = F.linear(widen(x).float(), widen(weight))
    if bias is not None:
        product = product + bias
    return (silu_mul.twin(product) if gated else product).to(dtype)


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, x_scales, weight, scales, bias, out, rows, scale_stride,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr, SPLITS: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    SPAN: tl.constexpr = DEPTH // SPLITS
    block, split = tl.program_id(1), tl.program_id(2)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    line, real = tile_lines(block, WIDTH, GATED, BLOCK_N), row < rows
    if OVERLAP:
        if BLOCK_M < 128 and SPAN >= 512:  # Memory is idle while `x` is being rounded.
            ahead = weight + line[:, None] * DEPTH + split * SPAN + 128 * tl.arange(0, 4)[None, :]
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [ahead], tl.int32, False, 1
            )
        gdc_wait()
    total = multiply_tile(
        x, x_scales, row, real, weight, scales, line, split * SPAN, scale_stride,
        DEPTH, SPAN, GROUP, BLOCK_K, UNROLL, STAGES, OVERLAP,
    )  # fmt: skip
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + line).to(tl.float32), 0)[:, None]
    store_tile(out, total, row * SPLITS + split, real, block, WIDTH, GATED)


def _launch(
    x: Matrix, weight: Scaled, bias: Tensor | None, dtype: torch.dtype, gated: bool = False
) -> Tensor:
    assert isinstance(x, Scaled) and weight.scales.stride(0) == 1
    (lines, depth), rows = weight.shape, x.scales.numel()
    width, block_m = lines // (1 + gated), min(max(triton.next_power_of_2(rows), 16), 128)
    grid = triton.cdiv(rows, block_m), triton.cdiv(lines, line_block(block_m))
    tiles, splits = grid[0] * grid[1], 1
    if tiles < _ENOUGH_TILES and not gated:
        splits = next((count for count in (4, 2) if depth % (256 * count) == 0), 1)
    out = x.values.new_empty(rows, splits, width, dtype=torch.float32 if splits > 1 else dtype)
    _multiply[(*grid, splits)](
        *operands(x), *operands(weight), bias, out, rows, weight.scales.stride(1),
        width, depth, gated, splits, **tiling(weight, block_m, tiles * splits, depth // splits),
    )  # fmt: skip
    return (combine.kernel(out, dtype) if splits > 1 else out).view(*x.shape[:-1], width)


fp8_linear = Operation(_launch, _twin)
