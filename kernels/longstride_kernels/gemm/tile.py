"""One tile of a matrix product, in FP8 or wider. Dense products and experts share these steps."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.gemm.fp8 import Matrix, decode, native


def operands(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Values and scales."""
    return (matrix, None) if isinstance(matrix, Tensor) else (native(matrix.values), matrix.scales)


@triton.jit
def tile_lines(lanes, WIDTH: tl.constexpr, GATED: tl.constexpr, RAGGED: tl.constexpr):
    """The weight's line in each lane of a product. A gate and its partner lie side by side."""
    output = lanes // 2 if GATED else lanes
    if RAGGED:
        output = tl.minimum(output, WIDTH - 1)
    return output + lanes % 2 * WIDTH if GATED else output


@triton.jit
def await_inputs(
    weight, line, first, DEPTH: tl.constexpr, FETCH: tl.constexpr, EARLY: tl.constexpr
):
    """Memory is idle while the inputs are being made, so the lines' first bytes are fetched."""
    if FETCH:
        LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth  # of the cache
        column = tl.minimum(first + LINE * tl.arange(0, 4), DEPTH - 1)
        ahead = weight + line[:, None] * DEPTH + column[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [ahead], tl.int32, False, 1
        )
    gdc_wait()
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def multiply_tile(
    x, x_scales, row, real, weight, scales, line, first, scale_stride,
    DEPTH: tl.constexpr, SPAN: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """[lines, rows] in float32, summed over SPAN columns from `first`."""
    STEP: tl.constexpr = min(GROUP, BLOCK_K) if GROUP else BLOCK_K
    UNROLL: tl.constexpr = 2 if STEP < BLOCK_K else 1
    RAGGED: tl.constexpr = SPAN % (STEP * UNROLL) + DEPTH % SPAN != 0
    BYTES: tl.constexpr = weight.dtype.element_ty == tl.uint8
    REUSE: tl.constexpr = "evict_first" if row.shape[0] < 128 else ""
    step = tl.arange(0, STEP)[None, :]
    left, right = weight + line[:, None] * DEPTH + step, x + row[:, None] * DEPTH + step
    total = tl.zeros([line.shape[0], row.shape[0]], tl.float32)
    if scales is not None:
        row_scales = tl.load(x_scales + row, real, other=0) * (65536.0 if BYTES else 1.0)
        if not GROUP:
            line_scales = tl.load(scales + line)
    # Naming the stages here makes Triton fetch the scales ahead too.
    for start in tl.range(0, SPAN, STEP * UNROLL, num_stages=STAGES):
        for part in tl.static_range(UNROLL):
            column = first + start + part * STEP
            if RAGGED:
                inside = column + step < DEPTH
                block = tl.load(left + column, inside, other=0.0, eviction_policy=REUSE)
                inputs = tl.load(right + column, real[:, None] & inside, other=0.0)
            else:
                block = tl.load(left + column, eviction_policy=REUSE)
                inputs = tl.load(right + column, real[:, None], other=0.0)
            if BYTES:
                block, inputs = decode(block), decode(inputs)
            if GROUP:
                group = tl.minimum(column, DEPTH - 1) // GROUP
                gain = tl.load(scales + group * scale_stride + line)
                total += tl.dot(block, tl.trans(inputs)) * gain[:, None]
            else:
                total = tl.dot(block, tl.trans(inputs), total, input_precision="ieee")
    if USE_PDL:  # Any earlier, and the next product would be spread unevenly over the GPU.
        gdc_launch_dependents()
    if scales is not None:
        total *= row_scales[None, :]
        if not GROUP:
            total *= line_scales[:, None]
    return total


@triton.jit
def store_tile(out, total, row, real, first, WIDTH: tl.constexpr, GATED: tl.constexpr):
    """`total` is [lines, rows], from lane `first` on."""
    KEPT: tl.constexpr = total.shape[0] // 2 if GATED else total.shape[0]
    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [row.shape[0], KEPT, 2]))
        result = gate * tl.sigmoid(gate) * up
    kept = tl.multiple_of(first // 2 if GATED else first, 32) + tl.arange(0, KEPT)[None, :]
    tl.store(out + row[:, None] * WIDTH + kept, result, real[:, None] & (kept < WIDTH))


@triton.jit
def add_bias(total, bias, line, split):
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + line).to(tl.float32), 0)[:, None]
    return total
