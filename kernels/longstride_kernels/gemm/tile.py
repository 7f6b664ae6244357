"""The steps of one GEMM tile, which the dense kernels and the experts' kernel share.

The activations are [M, K] and the weight is [N, K]. The weight is the left operand of `tl.dot`, so
accumulators are transposed: [BLOCK_N, BLOCK_M]. N_OUT is the width of the output, which is N, or
N / 2 for a GATED GEMM that fuses silu_mul.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.gemm.fp8 import Matrix, as_fp8_if_supported, decode_e4m3


def values_and_scales(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Return a matrix as two arguments of a kernel. A plain tensor has no scales."""
    if isinstance(matrix, Tensor):
        return matrix, None
    return as_fp8_if_supported(matrix.values), matrix.scales


@triton.jit
def weight_rows(offsets, N_OUT: tl.constexpr, GATED: tl.constexpr, EVEN_N: tl.constexpr):
    """Map a tile's `offsets` along N to rows of the weight, clamped to stay in bounds.

    A gated GEMM interleaves the weight's halves, so that a gate and its up lie in the same tile.
    """
    out_cols = offsets // 2 if GATED else offsets
    if not EVEN_N:
        out_cols = tl.minimum(out_cols, N_OUT - 1)
    return out_cols + offsets % 2 * N_OUT if GATED else out_cols


@triton.jit
def prefetch_l2(ptrs):
    """Start bringing the cache lines at `ptrs` into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [ptrs], tl.int32, False, 1
    )


@triton.jit
def prefetch_and_wait(
    weight_ptr, offs_n, start_k, K: tl.constexpr, PREFETCH: tl.constexpr, LAUNCH_EARLY: tl.constexpr
):
    """Wait for the previous kernel under PDL.

    Memory is idle meanwhile, so it first brings PREFETCH cache lines of each weight row into L2.
    LAUNCH_EARLY lets the next kernel start right after the wait, and not after the main loop.
    """
    if PREFETCH:
        PER_CACHE_LINE: tl.constexpr = 1024 // weight_ptr.dtype.element_ty.primitive_bitwidth
        offs_k = tl.minimum(start_k + PER_CACHE_LINE * tl.arange(0, PREFETCH), K - 1)
        prefetch_l2(weight_ptr + offs_n[:, None] * K + offs_k[None, :])
    gdc_wait()
    if LAUNCH_EARLY:
        gdc_launch_dependents()


@triton.jit
def matmul_tile(
    x_ptr, x_scales_ptr, offs_m, mask_m, weight_ptr, weight_scales_ptr, offs_n, start_k,
    scales_group_stride, K: tl.constexpr, K_PER_SPLIT: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr, NUM_STAGES: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Return weight[offs_n] @ x[offs_m].T over K_PER_SPLIT columns from `start_k`.

    The result is [BLOCK_N, BLOCK_M] in float32, with any FP8 scales applied. GROUP_SIZE is 0 unless
    the weight is block-scaled.
    """
    DOT_K: tl.constexpr = min(GROUP_SIZE, BLOCK_K) if GROUP_SIZE else BLOCK_K
    UNROLL: tl.constexpr = 2 if DOT_K < BLOCK_K else 1
    EVEN_K: tl.constexpr = K_PER_SPLIT % (DOT_K * UNROLL) + K % K_PER_SPLIT == 0
    EMULATE_FP8: tl.constexpr = weight_ptr.dtype.element_ty == tl.uint8
    EVICTION: tl.constexpr = "evict_first" if offs_m.shape[0] < 128 else ""
    offs_k = tl.arange(0, DOT_K)[None, :]
    weight_ptrs = weight_ptr + offs_n[:, None] * K + offs_k
    x_ptrs = x_ptr + offs_m[:, None] * K + offs_k
    acc = tl.zeros([offs_n.shape[0], offs_m.shape[0]], tl.float32)
    if weight_scales_ptr is not None:
        x_scales = tl.load(x_scales_ptr + offs_m, mask=mask_m, other=0)
        # Both decoded operands are 256 times too small.
        x_scales *= 65536.0 if EMULATE_FP8 else 1.0
        if not GROUP_SIZE:
            weight_scales = tl.load(weight_scales_ptr + offs_n)
    # Naming the stages here makes Triton fetch the scales ahead too.
    for start in tl.range(0, K_PER_SPLIT, DOT_K * UNROLL, num_stages=NUM_STAGES):
        for step in tl.static_range(UNROLL):
            k = start_k + start + step * DOT_K
            if EVEN_K:
                weight = tl.load(weight_ptrs + k, eviction_policy=EVICTION)
                x = tl.load(x_ptrs + k, mask_m[:, None], other=0.0)
            else:
                mask_k = k + offs_k < K
                weight = tl.load(weight_ptrs + k, mask=mask_k, other=0.0, eviction_policy=EVICTION)
                x = tl.load(x_ptrs + k, mask_m[:, None] & mask_k, other=0.0)
            if EMULATE_FP8:
                weight, x = decode_e4m3(weight), decode_e4m3(x)
            if GROUP_SIZE:
                group = tl.minimum(k, K - 1) // GROUP_SIZE
                group_scales = tl.load(weight_scales_ptr + group * scales_group_stride + offs_n)
                acc += tl.dot(weight, tl.trans(x)) * group_scales[:, None]
            else:
                acc = tl.dot(weight, tl.trans(x), acc, input_precision="ieee")
    if USE_PDL:  # Any earlier, and the next GEMM would be spread unevenly over the SMs.
        gdc_launch_dependents()
    if weight_scales_ptr is not None:
        acc *= x_scales[None, :]
        if not GROUP_SIZE:
            acc *= weight_scales[:, None]
    return acc


@triton.jit
def add_bias(acc, bias_ptr, offs_n, split):
    """Add any bias to `acc` [BLOCK_N, BLOCK_M], in the first split only."""
    if bias_ptr is not None:
        acc += tl.where(split == 0, tl.load(bias_ptr + offs_n).to(tl.float32), 0)[:, None]
    return acc


@triton.jit
def store_tile(out_ptr, acc, out_rows, mask_m, start_n, N_OUT: tl.constexpr, GATED: tl.constexpr):
    """Store `acc` [BLOCK_N, BLOCK_M], the tile at `start_n`, after silu_mul if GATED."""
    BLOCK_OUT: tl.constexpr = acc.shape[0] // 2 if GATED else acc.shape[0]
    out = tl.trans(acc)
    if GATED:
        gate, up = tl.split(tl.reshape(out, [out_rows.shape[0], BLOCK_OUT, 2]))
        out = gate * tl.sigmoid(gate) * up
    # Stores take up to 8 columns at once. A wider tile must be a multiple of that.
    first_col = tl.multiple_of(start_n // 2 if GATED else start_n, min(BLOCK_OUT, 8))
    cols = first_col + tl.arange(0, BLOCK_OUT)[None, :]
    tl.store(out_ptr + out_rows[:, None] * N_OUT + cols, out, mask_m[:, None] & (cols < N_OUT))
