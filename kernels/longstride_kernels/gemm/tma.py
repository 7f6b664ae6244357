"""`linear`'s kernel for whole blocks of rows. Hopper's bulk copy engine loads its tiles."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents
from triton.tools.tensor_descriptor import TensorDescriptor

from longstride_kernels.gemm.fp8 import E4M3
from longstride_kernels.gemm.tile import add_bias, await_inputs, store_tile, tile_lines


def describe(
    x: Tensor, weight: Tensor, rows: int, lines: int, columns: int, gated: bool
) -> list[TensorDescriptor | None]:
    """The blocks of `x` and of the weight. A tile of 192 lines is a block of 128 and one of 64."""
    if weight.element_size() == 1:
        x, weight = x.view(E4M3), weight.view(E4M3)
    sizes = (128, 64) if lines == 192 else (lines, 0)
    if gated:
        weight = weight.unflatten(0, (2, -1)).transpose(0, 1)
    blocks = ([size // 2, 2, columns] if gated else [size, columns] for size in sizes)
    pieces = (TensorDescriptor.from_tensor(weight, block) if block[0] else None for block in blocks)
    return [TensorDescriptor.from_tensor(x, [rows, columns]), *pieces]


@triton.jit
def _accumulate(total, inputs, piece, first, column, GATED: tl.constexpr):
    """The tensor cores take a gated block straight from shared memory only on their right."""
    if GATED:
        block = piece.load([first // 2, 0, column]).reshape(total.shape[1], inputs.shape[1])
        return tl.dot(inputs, block.T, total)
    else:
        return tl.dot(piece.load([first, column]), inputs.T, total)


@triton.jit
def _gains(x_scales, row, real, scales, line):
    if scales is None:
        return 1.0, 1.0
    else:
        return tl.load(scales + line)[:, None], tl.load(x_scales + row, real, other=0)[None, :]


@triton.jit(do_not_specialize=["rows"])
def multiply_in_bulk(
    x, piece, extra, x_scales, weight, scales, bias, out, rows,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr, GATED: tl.constexpr,
    FETCH: tl.constexpr, EARLY: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    TWO: tl.constexpr = extra is not None
    MAIN: tl.constexpr = 128 if TWO else BLOCK_N
    RAGGED: tl.constexpr = WIDTH % BLOCK_N != 0
    top, first, split = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N, tl.program_id(2)
    row = top.to(tl.int64) + tl.arange(0, BLOCK_M)
    real, place = row < rows, row * tl.num_programs(2) + split
    line = tile_lines(first + tl.arange(0, MAIN), WIDTH, GATED, RAGGED)
    if USE_PDL:
        lanes = first + tl.arange(0, 256 if TWO else MAIN) % BLOCK_N
        await_inputs(
            weight, tile_lines(lanes, WIDTH, GATED, RAGGED), split * SPAN, DEPTH, FETCH, EARLY
        )
    line_gain, row_gain = _gains(x_scales, row, real, scales, line)
    total = tl.zeros([BLOCK_M, MAIN] if GATED else [MAIN, BLOCK_M], tl.float32)
    if TWO:
        more_lines = tile_lines(first + MAIN + tl.arange(0, 64), WIDTH, GATED, RAGGED)
        more_gain, _ = _gains(x_scales, row, real, scales, more_lines)
        more = tl.zeros([BLOCK_M, 64], tl.float32)
    for start in range(0, SPAN, BLOCK_K):
        column = split * SPAN + start
        inputs = x.load([top, column])
        total = _accumulate(total, inputs, piece, first, column, GATED)
        if TWO:
            more = _accumulate(more, inputs, extra, first + MAIN, column, GATED)
    if USE_PDL:
        gdc_launch_dependents()
    total = add_bias((total.T if GATED else total) * line_gain * row_gain, bias, line, split)
    store_tile(out, total, place, real, first, WIDTH, GATED)
    if TWO:
        more = add_bias(more.T * more_gain * row_gain, bias, more_lines, split)
        store_tile(out, more, place, real, first + MAIN, WIDTH, GATED)
