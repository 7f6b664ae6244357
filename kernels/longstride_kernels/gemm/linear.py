"""`x @ weight.T + bias`, in 16 bits or FP8. On a GPU, FP8 weights need `x` in FP8 too.

Up to a few hundred rows, a product mostly streams its weights. On Hopper the kernels here do that
faster than cuBLAS: each starts while the one before it ends, and none needs a second pass.
"""

from typing import Literal

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.elementwise.activation import silu_mul
from longstride_kernels.elementwise.combine import GemmOutput, SplitK, combine
from longstride_kernels.gemm.cpu_prepacked import prepacked
from longstride_kernels.gemm.fp8 import Fp8Tensor, Matrix, dequantize, group_of, raw_values
from longstride_kernels.gemm.tile import (
    add_bias,
    await_inputs,
    multiply_tile,
    operands,
    store_tile,
    tile_lines,
)
from longstride_kernels.gemm.tiling import (
    MULTIPROCESSORS,
    Tiling,
    pipeline,
    row_block,
    split_tiling,
    whole_tiling,
)
from longstride_kernels.gemm.tma import describe, multiply_in_bulk
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_options

# "gated" gives silu of the first half times the second half. "parts" may leave the sum along the
# depth to the next kernel. So may "heads", which also lets attention start preparing at once.
Form = Literal["whole", "gated", "parts", "heads"]

_LONG_LINE = 8192  # bytes, from which splitting pays for a kernel that adds the parts


def _reference(x: Matrix, weight: Matrix, bias: Tensor | None, form: Form = "whole") -> GemmOutput:
    if isinstance(x, Tensor) and (multiply := prepacked(x, weight)):
        out = multiply(x) if bias is None else multiply(x) + bias
    elif isinstance(x, Tensor) and isinstance(weight, Tensor):
        out = F.linear(x, weight, bias)
    else:
        wide_bias = None if bias is None else bias.float()
        out = F.linear(dequantize(x).float(), dequantize(weight), wide_bias).to(x.dtype)
    return silu_mul.reference(out) if form == "gated" else out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, x_scales, weight, scales, bias, out, rows, scale_stride, GROUP: tl.constexpr,
    STAGES: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
    GATED: tl.constexpr, FETCH: tl.constexpr, EARLY: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    first, split = tl.program_id(1) * BLOCK_N, tl.program_id(2)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    line = tile_lines(first + tl.arange(0, BLOCK_N), WIDTH, GATED, WIDTH % BLOCK_N != 0)
    if USE_PDL:
        await_inputs(weight, line, split * SPAN, DEPTH, FETCH, EARLY)
    total = multiply_tile(
        x, x_scales, row, row < rows, weight, scales, line, split * SPAN, scale_stride,
        DEPTH, SPAN, GROUP, BLOCK_K, STAGES, USE_PDL,
    )  # fmt: skip
    total = add_bias(total, bias, line, split)
    store_tile(out, total, row * tl.num_programs(2) + split, row < rows, first, WIDTH, GATED)


def _choose(rows: int, weight: Matrix, form: Form) -> tuple[Tiling, bool] | None:
    """The tiles, and whether they are loaded in bulk. None leaves the product to cuBLAS."""
    values, gated = raw_values(weight), form == "gated"
    lines, line_bytes = len(values), values.shape[1] * values.element_size()
    # The interpreter stands in for Hopper.
    able = (pdl_options(values.device)["USE_PDL"] or not values.is_cuda) and line_bytes % 16 == 0
    # The copy engine is slow to pad a block of rows.
    bulk = able and rows >= (64 if gated else 32) and rows % row_block(rows) == 0
    bulk &= not group_of(weight)
    if gated or (form == "whole" and line_bytes < _LONG_LINE):
        tiling = whole_tiling(rows, lines, bulk and gated)
    else:
        tiling = split_tiling(rows, lines, line_bytes)
    if isinstance(weight, Fp8Tensor):
        return tiling, bulk
    # With more rows, arithmetic is the limit. Only sparing cuBLAS's second pass gains anything.
    waves = tiling.programs(rows, lines) / MULTIPROCESSORS
    spares = -waves % 1 < 0.1 and rows <= 512 if gated else tiling.splits > 1
    faster = rows <= 128 or (bulk and spares)
    return (tiling, bulk) if able and faster and values.element_size() == 2 else None


def _launch(x: Matrix, weight: Matrix, bias: Tensor | None, form: Form = "whole") -> GemmOutput:
    (lines, depth), gated = weight.shape, form == "gated"
    rows, width = x.shape[:-1].numel(), lines // (1 + gated)
    if not (choice := _choose(rows, weight, form)):
        out = F.linear(raw_values(x), raw_values(weight), bias)
        return silu_mul.kernel(out) if gated else out

    tiling, bulk = choice
    options = pipeline(weight, tiling, tiling.programs(rows, lines))
    columns, splits = options["BLOCK_K"], tiling.splits
    options |= {
        "WIDTH": width,
        "DEPTH": depth,
        "SPAN": triton.cdiv(depth, splits * columns) * columns,
        "GATED": gated,
        "FETCH": rows <= 256,
        "EARLY": rows <= {"heads": 128, "gated": 16}.get(form, 0),
        "BLOCK_N": tiling.lines,
    }
    combined = form == "whole" and splits > 1
    (inputs, x_scales), (values, scales) = operands(x), operands(weight)
    inputs = inputs.reshape(rows, depth).contiguous()
    out = inputs.new_empty(rows, splits, width, dtype=torch.float32 if combined else x.dtype)
    assert scales is None or scales.stride(0) == 1
    common, grid = (x_scales, values, scales, bias, out, rows), tiling.grid(rows, lines)
    if bulk:
        tiles = describe(inputs, values, tiling.rows, tiling.lines, columns, gated)
        multiply_in_bulk[grid](*tiles, *common, **options)
    else:
        groups = (
            (weight.scales.stride(1), weight.group) if isinstance(weight, Fp8Tensor) else (0, 0)
        )
        _multiply[grid](inputs, *common, *groups, options["num_stages"], **options)
    if splits > 1 and not combined:
        return SplitK(out.view(*x.shape[:-1], splits, width))
    return (combine.kernel(out, x.dtype) if combined else out).view(*x.shape[:-1], width)


gemm = Operation(_launch, _reference)


def linear(x: Matrix, weight: Matrix, bias: Tensor | None, gated: bool = False) -> Tensor:
    result = gemm(x, weight, bias, "gated" if gated else "whole")
    assert isinstance(result, Tensor)
    return result
