"""The kernel that `gemm` launches for a single row in 16 bits, which needs no tensor cores.

A program takes a few whole rows of the weight, and loads them into registers before its PDL wait.
So the memory stays busy while the kernels before it finish.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.gemm.tile import add_bias, store_tile, weight_rows
from longstride_kernels.pdl import pdl_options

MAX_GEMV_K = 32768  # Longer rows would not fit in a program's registers.


@triton.jit
def _gemv_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, N_OUT: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program multiplies BLOCK_N rows of the weight."""
    start_n, offs_k = tl.program_id(0) * BLOCK_N, tl.arange(0, BLOCK_K)[None, :]
    offs_n = weight_rows(start_n + tl.arange(0, BLOCK_N), N_OUT, GATED, N_OUT % BLOCK_N == 0)
    weight_ptrs = weight_ptr + offs_n.to(tl.int64)[:, None] * K + offs_k
    blocks = ()  # type: tuple[tl.tensor, ...]
    for k in tl.static_range(0, K, BLOCK_K):
        blocks += (tl.load(weight_ptrs + k, k + offs_k < K, other=0),)
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    acc = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for block in tl.static_range(len(blocks)):
        cols = block * BLOCK_K + offs_k
        x = tl.load(x_ptr + cols, cols < K, other=0)
        acc += blocks[block].to(tl.float32) * x.to(tl.float32)
    out = add_bias(tl.sum(acc, 1, keep_dims=True), bias_ptr, offs_n, 0)
    only_row = tl.arange(0, 1)
    store_tile(out_ptr, out, only_row, only_row == 0, start_n, N_OUT, GATED)


def gemv(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    """Multiply `x` [..., K] by `weight` [N, K]. Return [..., N], or [..., N / 2] if `gated`."""
    N, K = weight.shape
    out = x.new_empty(*x.shape[:-1], N // 2 if gated else N)
    # A warp loads 256 columns at a time. Side by side, the warps need not share any of x.
    block_n, num_warps = (4, 4) if K <= 6144 else (2, 8)
    _gemv_kernel[(triton.cdiv(N, block_n),)](
        x.contiguous(), weight, bias, out, N_OUT=out.shape[-1], K=K, GATED=gated,
        BLOCK_N=block_n, BLOCK_K=256 * num_warps, num_warps=num_warps, **pdl_options(x.device),
    )  # fmt: skip
    return out
