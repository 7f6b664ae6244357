"""`x @ weight.T + bias`; if `gated`, silu of its first half times its second half.

With few rows a product only streams its weights. On Hopper the kernel here does that faster than
cuBLAS, since it needs no second pass and starts while the kernel before it ends. Everything else
goes to cuBLAS.
"""

import math

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.activation import silu_mul
from longstride_kernels.operation import Operation
from longstride_kernels.overlap import overlapping
from longstride_kernels.prepacked import prepacked

WIDE = 6144  # outputs that keep every multiprocessor busy in blocks of 64
FEW_ROWS, FEW_ROWS_IF_WIDE = 16, 64


def _twin(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool = False) -> Tensor:
    if multiply := prepacked(x, weight):
        product = multiply(x) if bias is None else multiply(x) + bias
    else:
        product = F.linear(x, weight, bias)
    return silu_mul.twin(product) if gated else product


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, weight, out, rows, WIDTH: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    KEPT: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    row, lane, step = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    # A gate and its partner lie side by side in the block.
    line = tl.program_id(0) * KEPT + (lane // 2 + lane % 2 * WIDTH if GATED else lane)
    real = (row < rows)[:, None]
    if OVERLAP:
        gdc_wait()
    # The weights are the left operand, which is the side that Hopper's tensor cores want tall.
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        column = start + step[None, :]
        block = tl.load(weight + line[:, None] * DEPTH + column, eviction_policy="evict_first")
        inputs = tl.load(x + row[:, None] * DEPTH + column, real, other=0)
        total = tl.dot(block, tl.trans(inputs), total)
    if OVERLAP:  # Any earlier, and the next kernels would only crowd this one.
        gdc_launch_dependents()
    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [BLOCK_M, KEPT, 2]))
        result = gate * tl.sigmoid(gate) * up
    kept = tl.program_id(0) * KEPT + tl.arange(0, KEPT)
    tl.store(out + row[:, None] * WIDTH + kept[None, :], result, real)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool = False) -> Tensor:
    (lines, depth), options = weight.shape, overlapping(x.device)
    rows, wide = x.numel() // depth, lines >= WIDE
    if (
        rows > (FEW_ROWS_IF_WIDE if wide else FEW_ROWS)
        or bias is not None
        or x.element_size() != 2
        or lines % 64 + depth % 64
        or (x.is_cuda and not options["OVERLAP"])
    ):
        product = F.linear(x, weight, bias)
        return silu_mul.kernel(product) if gated else product

    block_m = max(triton.next_power_of_2(rows), 16)
    # One program on a multiprocessor needs a deep pipeline; several must share its memory.
    block_n, block_k, stages = (64, 128, 6) if wide else (32, 256, 6)
    if lines > 64 * 132:
        block_k, stages = (128, 3) if block_m == 16 else (64, 4)
    out = x.new_empty(*x.shape[:-1], lines // (1 + gated))
    _multiply[(lines // block_n,)](
        x.contiguous(), weight, out, rows, out.shape[-1], depth, gated,
        block_m, block_n, math.gcd(block_k, depth), num_stages=stages, **options,
    )  # fmt: skip
    return out


linear = Operation(_launch, _twin)
