"""One tile of a matrix product, in FP8 or wider. Dense FP8 products and experts share it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from longstride_kernels.fp8 import E4M3, Matrix, Scaled, decode, stored
from longstride_kernels.overlap import overlapping

MULTIPROCESSORS = 132  # Hopper's


def operands(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Values and scales. Before Ada there is no FP8 type, so the kernel gets bytes to decode."""
    if isinstance(matrix, Tensor):
        return matrix, None
    values = matrix.values
    native = values.is_cuda and torch.cuda.get_device_capability(values.device) >= (8, 9)
    return values.view(E4M3) if native else values, matrix.scales


def line_block(block_m: int) -> int:
    """Hopper's tensor cores take at least 64 lines."""
    return max(block_m, 64)


def tiling(weight: Matrix, block_m: int, programs: int, depth: int) -> dict[str, Any]:
    """Launch options for `programs` tiles that each read `depth` columns.

    The programs on a multiprocessor share its memory. With few rows, this rule gives the bytes a
    stage and the stages that `linear` was tuned to.
    """
    values, block_n = stored(weight), line_block(block_m)
    group = weight.group if isinstance(weight, Scaled) else 0
    options = overlapping(values.device)
    most = 3 if block_m < 128 else 1 if group else 2  # that registers leave room for
    resident = min(triton.cdiv(programs, MULTIPROCESSORS), most)
    room = (216 // resident if options["OVERLAP"] else 64) * 1024 // (block_m + block_n)
    span = 256 if room >= 3 * 256 and block_m < 128 else 128  # bytes of a line in one stage
    columns = min(span // values.element_size(), max(triton.next_power_of_2(depth), 32))
    block_k = min(group or columns, columns)
    stages = min(max(room // span, 3), 6)
    return options | {
        "GROUP": group,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "BLOCK_K": block_k,
        "UNROLL": min(columns // block_k, 2),
        "STAGES": stages,
        "num_stages": stages,
        "num_warps": block_n // 16,
    }


@triton.jit
def tile_lines(block, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr):
    """The weight's lines for a block of outputs. A gate and its partner lie side by side."""
    lane = tl.arange(0, BLOCK_N)
    output = (block * BLOCK_N + lane) // 2 if GATED else block * BLOCK_N + lane
    if WIDTH % BLOCK_N:
        output = tl.minimum(output, WIDTH - 1)
    return output + lane % 2 * WIDTH if GATED else output


@triton.jit
def multiply_tile(
    x, x_scales, row, real, weight, scales, line, first, scale_stride,
    DEPTH: tl.constexpr, SPAN: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """[lines, rows] in float32, summed over SPAN columns from `first`."""
    RAGGED: tl.constexpr = SPAN % (BLOCK_K * UNROLL) != 0
    BYTES: tl.constexpr = weight.dtype.element_ty == tl.uint8
    step = tl.arange(0, BLOCK_K)[None, :]
    left, right = weight + line[:, None] * DEPTH + step, x + row[:, None] * DEPTH + step
    total = tl.zeros([line.shape[0], row.shape[0]], tl.float32)
    if scales is not None:
        row_scales = tl.load(x_scales + row, real, other=0) * (65536.0 if BYTES else 1.0)
        if not GROUP:
            line_scales = tl.load(scales + line)
    # Naming the stages here makes Triton fetch the scales ahead too.
    for start in tl.range(0, SPAN, BLOCK_K * UNROLL, num_stages=STAGES):
        for part in tl.static_range(UNROLL):
            column = first + start + part * BLOCK_K
            if RAGGED:
                block = tl.load(left + column, column + step < DEPTH, other=0.0)
                inputs = tl.load(right + column, real[:, None] & (column + step < DEPTH), other=0.0)
            else:
                block = tl.load(left + column)
                inputs = tl.load(right + column, real[:, None], other=0.0)
            if BYTES:
                block, inputs = decode(block), decode(inputs)
            if GROUP:
                group = tl.minimum(column, DEPTH - 1) // GROUP
                gain = tl.load(scales + group * scale_stride + line)
                total += tl.dot(block, tl.trans(inputs)) * gain[:, None]
            else:
                total = tl.dot(block, tl.trans(inputs), total, input_precision="ieee")
    if OVERLAP:
        gdc_launch_dependents()
    if scales is not None:
        total *= row_scales[None, :]
        if not GROUP:
            total *= line_scales[:, None]
    return total


@triton.jit
def store_tile(out, total, row, real, block, WIDTH: tl.constexpr, GATED: tl.constexpr):
    KEPT: tl.constexpr = total.shape[0] // 2 if GATED else total.shape[0]
    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [row.shape[0], KEPT, 2]))
        result = gate * tl.sigmoid(gate) * up
    kept = (block * KEPT + tl.arange(0, KEPT))[None, :]
    tl.store(out + row[:, None] * WIDTH + kept, result, real[:, None] & (kept < WIDTH))
