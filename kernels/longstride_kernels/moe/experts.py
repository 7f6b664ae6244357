"""Multiplies every routed pair by its expert's matrix in `weight` [experts, lines, depth].

`x` has a row for each token, or one for each pair. The result is [pairs, width], and is undefined
for the pairs of padding rows. An expert without rows is not read.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from longstride_kernels.elementwise.activation import silu_mul
from longstride_kernels.gemm.cpu_prepacked import prepacked
from longstride_kernels.gemm.fp8 import (
    Fp8Tensor,
    Matrix,
    dequantize,
    group_of,
    index_matrix,
    raw_values,
)
from longstride_kernels.gemm.tile import multiply_tile, operands, store_tile, tile_lines
from longstride_kernels.gemm.tiling import Tiling, pipeline, row_block
from longstride_kernels.moe.route import Routes
from longstride_kernels.operation import Operation
from longstride_kernels.tables import active, locate


def _reference(x: Matrix, weight: Matrix, routes: Routes, gated: bool = False) -> Tensor:
    inputs, total = dequantize(x), routes.shares.numel()
    out = inputs.new_zeros(total, weight.shape[1], dtype=inputs.dtype)
    for expert, count in active(routes.counts):
        pairs = routes.pairs[expert, :count]
        rows = inputs[pairs // (total // len(inputs))]
        if isinstance(x, Tensor) and (multiply := prepacked(rows, weight, expert)):
            out[pairs] = multiply(rows)
        else:
            out[pairs] = F.linear(rows, dequantize(index_matrix(weight, expert)).to(rows.dtype))
    return (silu_mul.reference(out) if gated else out).to(x.dtype)


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, x_scales, weight, scales, counts, pairs, out, rows, expert_stride, scale_stride,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, COPIES: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr,
    GROUP: tl.constexpr, STAGES: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    if USE_PDL:
        gdc_wait()
    first, every = tl.program_id(0) * BLOCK_N, tl.arange(0, BLOCK_E)
    all_counts = tl.load(counts + every, every < EXPERTS, other=0)
    expert, tile = locate(tl.cdiv(all_counts, BLOCK_M), tl.program_id(1))
    if expert >= EXPERTS:
        return
    place = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    real = place < tl.load(counts + expert)
    pair = tl.load(pairs + expert * rows + place, real, other=0).to(tl.int64)
    weight += expert.to(tl.int64) * (WIDTH * (2 if GATED else 1) * DEPTH)
    if scales is not None:
        scales += expert * expert_stride
    line = tile_lines(first + tl.arange(0, BLOCK_N), WIDTH, GATED, WIDTH % BLOCK_N != 0)
    total = multiply_tile(
        x, x_scales, pair // COPIES, real, weight, scales, line, 0, scale_stride,
        DEPTH, DEPTH, GROUP, BLOCK_K, STAGES, USE_PDL,
    )  # fmt: skip
    store_tile(out, total, pair, real, first, WIDTH, GATED)


def _launch(x: Matrix, weight: Matrix, routes: Routes, gated: bool = False) -> Tensor:
    (experts, lines, depth), total = weight.shape, routes.shares.numel()
    # Routing is uneven, so a tile has room for twice an expert's mean rows.
    block_m = row_block(triton.cdiv(2 * total, experts))
    tiling = Tiling(block_m, max(block_m, 64))  # Hopper's tensor cores take at least 64 lines.
    # Each expert may end on a tile that is nearly empty.
    grid = triton.cdiv(lines, tiling.lines), min(total, experts + total // block_m)
    options = pipeline(weight, tiling, grid[0] * grid[1])
    out = raw_values(x).new_empty(total, lines // (1 + gated), dtype=x.dtype)
    strides = weight.scales.stride() if isinstance(weight, Fp8Tensor) else (0, 1, 0)
    assert strides[1] == 1 and raw_values(x).is_contiguous()
    _multiply[grid](
        *operands(x), *operands(weight), routes.counts, routes.pairs, out, len(routes.shares),
        strides[0], strides[2], experts, triton.next_power_of_2(experts), total // x.shape[0],
        out.shape[1], depth, gated, group_of(weight), options["num_stages"], tiling.lines,
        **options,
    )  # fmt: skip
    return out


expert_linear = Operation(_launch, _reference)
