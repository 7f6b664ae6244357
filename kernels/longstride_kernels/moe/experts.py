"""`expert_linear` is a grouped GEMM: it multiplies each pair in `Routes` by its expert's weight.

    x         [T, K] with a row for each token, or [num_pairs, K] with one for each pair
    weight    [num_experts, N, K], any shared one last; on a GPU, FP8 weights need `x` in FP8 too
    gated     fuses silu_mul; each expert's first half is the gate, and its second half is up
    returns   [num_pairs, N], or [num_pairs, N / 2] if gated; undefined for padding tokens

The weight of an expert that gets no tokens is not read.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from longstride_kernels.elementwise.activation import silu_mul
from longstride_kernels.gemm.cpu_prepacked import prepacked_linear
from longstride_kernels.gemm.fp8 import (
    Fp8Tensor,
    Matrix,
    dequantize,
    group_size,
    index_matrix,
    raw_values,
)
from longstride_kernels.gemm.tile import matmul_tile, store_tile, values_and_scales, weight_rows
from longstride_kernels.gemm.tiling import Tiling, choose_block_m, launch_options
from longstride_kernels.moe.route import Routes
from longstride_kernels.operation import Operation
from longstride_kernels.tables import find_segment, positive_counts


def _reference(x: Matrix, weight: Matrix, routes: Routes, gated: bool = False) -> Tensor:
    inputs, num_pairs = dequantize(x), routes.num_pairs
    out = inputs.new_zeros(num_pairs, weight.shape[1], dtype=inputs.dtype)
    for expert, count in positive_counts(routes.counts):
        pair_ids = routes.pair_ids[expert, :count]
        rows = inputs[pair_ids // (num_pairs // len(inputs))]
        if isinstance(x, Tensor) and (packed := prepacked_linear(rows, weight, expert)):
            out[pair_ids] = packed(rows)
        else:
            out[pair_ids] = F.linear(rows, dequantize(index_matrix(weight, expert)).to(rows.dtype))
    return (silu_mul.reference(out) if gated else out).to(x.dtype)


@triton.jit(do_not_specialize=["num_tokens"])
def _moe_gemm_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, counts_ptr, pair_ids_ptr, out_ptr,
    num_tokens, scales_expert_stride, scales_group_stride,
    NUM_EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    N_OUT: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr,
    GROUP_SIZE: tl.constexpr, NUM_STAGES: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program computes one tile: BLOCK_M of one expert's pairs by BLOCK_N of its weight."""
    if USE_PDL:
        gdc_wait()
    start_n, offs_e = tl.program_id(0) * BLOCK_N, tl.arange(0, BLOCK_E)
    counts = tl.load(counts_ptr + offs_e, offs_e < NUM_EXPERTS, other=0)
    expert, tile = find_segment(tl.cdiv(counts, BLOCK_M), tl.program_id(1))
    if expert >= NUM_EXPERTS:
        return
    offs_m = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = offs_m < tl.load(counts_ptr + expert)
    pair_ptrs = pair_ids_ptr + expert * num_tokens + offs_m
    pair_ids = tl.load(pair_ptrs, mask=mask_m, other=0).to(tl.int64)
    weight_ptr += expert.to(tl.int64) * (N_OUT * (2 if GATED else 1) * K)
    if weight_scales_ptr is not None:
        weight_scales_ptr += expert * scales_expert_stride
    offs_n = weight_rows(start_n + tl.arange(0, BLOCK_N), N_OUT, GATED, N_OUT % BLOCK_N == 0)
    acc = matmul_tile(
        x_ptr, x_scales_ptr, pair_ids // PAIRS_PER_ROW, mask_m, weight_ptr, weight_scales_ptr,
        offs_n, 0, scales_group_stride, K, K, GROUP_SIZE, BLOCK_K, NUM_STAGES, USE_PDL,
    )  # fmt: skip
    store_tile(out_ptr, acc, pair_ids, mask_m, start_n, N_OUT, GATED)


def _launch(x: Matrix, weight: Matrix, routes: Routes, gated: bool = False) -> Tensor:
    num_experts, N, K = weight.shape
    num_tokens, num_pairs = len(routes.topk_weights), routes.num_pairs
    n_out, num_routed = N // 2 if gated else N, num_experts - routes.shared_expert
    # Routing is uneven, so a tile has room for twice a routed expert's mean number of pairs.
    block_m = choose_block_m(triton.cdiv(2 * routes.topk_weights.numel(), num_routed))
    tiling = Tiling(block_m, max(block_m, 64))  # Hopper's tensor cores need 64 rows of the weight.
    # Each expert may end on a tile that is nearly empty.
    grid = triton.cdiv(N, tiling.block_n), min(num_pairs, num_experts + num_pairs // block_m)
    options = launch_options(weight, tiling, grid[0] * grid[1])
    out = raw_values(x).new_empty(num_pairs, n_out, dtype=x.dtype)
    scales_strides = weight.scales.stride() if isinstance(weight, Fp8Tensor) else (0, 1, 0)
    expert_stride, row_stride, group_stride = scales_strides
    assert row_stride == 1 and raw_values(x).is_contiguous()
    _moe_gemm_kernel[grid](
        *values_and_scales(x), *values_and_scales(weight), routes.counts, routes.pair_ids, out,
        num_tokens, expert_stride, group_stride,
        NUM_EXPERTS=num_experts, BLOCK_E=triton.next_power_of_2(num_experts),
        PAIRS_PER_ROW=num_pairs // x.shape[0], N_OUT=n_out, K=K, GATED=gated,
        GROUP_SIZE=group_size(weight), NUM_STAGES=options["num_stages"], **options,
    )  # fmt: skip
    return out


expert_linear = Operation(_launch, _reference)
