"""`gemm` computes `x @ weight.T + bias`, in 16 bits or FP8.

    x          [..., K], which is M rows in all; on a GPU, it must be FP8 if the weight is
    weight     [N, K], that is [out_features, in_features]; it is read before the PDL wait, so no
               kernel of the same pass may write it
    bias       [N], or None
    epilogue   see `Epilogue`
    returns    [..., N], a `SplitK` of that, or [..., N / 2] after silu_mul

Up to a few hundred rows, a GEMM mostly streams its weights. On Hopper the kernels here do that
faster than cuBLAS: PDL starts each while the one before it ends, and none needs a second pass.
"""

from typing import Literal

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.elementwise.activation import silu_mul
from longstride_kernels.elementwise.combine import GemmOutput, SplitK, combine
from longstride_kernels.gemm.cpu_prepacked import prepacked_linear
from longstride_kernels.gemm.fp8 import Fp8Tensor, Matrix, dequantize, group_size, raw_values
from longstride_kernels.gemm.gemv import MAX_GEMV_K, gemv
from longstride_kernels.gemm.tile import (
    add_bias,
    matmul_tile,
    prefetch_and_wait,
    store_tile,
    values_and_scales,
    weight_rows,
)
from longstride_kernels.gemm.tiling import (
    NUM_SMS,
    Tiling,
    choose_block_m,
    launch_options,
    split_k_tiling,
    unsplit_tiling,
)
from longstride_kernels.gemm.tma import gemm_tma_kernel, make_descriptors
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_options

Epilogue = Literal[
    "none",  # Return a plain tensor.
    "silu_mul",  # Fuse silu_mul. The weight's first half is the gate, and its second half is up.
    "split_k",  # May return a `SplitK`, for the next kernel to reduce.
    "qkv",  # The same for a QKV projection, which also lets RoPE and attention launch early.
]

_MIN_SPLIT_K_BYTES = 8192  # From this size of a weight's row, split-K pays for its own reduction.
_MAX_ONE_WAVE_N = 2 * 128 * NUM_SMS  # for tiles of 128 rows
_STRETCHED_TILING = Tiling(128, 256 + 16)  # keeps a slightly larger N, such as 34,816, in one wave


def _reference(
    x: Matrix, weight: Matrix, bias: Tensor | None, epilogue: Epilogue = "none"
) -> GemmOutput:
    if isinstance(x, Tensor) and (packed := prepacked_linear(x, weight)):
        out = packed(x) if bias is None else packed(x) + bias
    elif isinstance(x, Tensor) and isinstance(weight, Tensor):
        out = F.linear(x, weight, bias)
    else:
        float_bias = None if bias is None else bias.float()
        out = F.linear(dequantize(x).float(), dequantize(weight), float_bias).to(x.dtype)
    return silu_mul.reference(out) if epilogue == "silu_mul" else out


@triton.jit(do_not_specialize=["M"])
def _gemm_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, out_ptr, M, scales_group_stride,
    GROUP_SIZE: tl.constexpr, NUM_STAGES: tl.constexpr,
    N_OUT: tl.constexpr, K: tl.constexpr, K_PER_SPLIT: tl.constexpr, GATED: tl.constexpr,
    PREFETCH: tl.constexpr, LAUNCH_EARLY: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program computes one tile of one split of the output [M, split_k, N_OUT]."""
    start_n, split = tl.program_id(1) * BLOCK_N, tl.program_id(2)
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = weight_rows(start_n + tl.arange(0, BLOCK_N), N_OUT, GATED, N_OUT % BLOCK_N == 0)
    if USE_PDL:
        prefetch_and_wait(weight_ptr, offs_n, split * K_PER_SPLIT, K, PREFETCH, LAUNCH_EARLY)
    acc = matmul_tile(
        x_ptr, x_scales_ptr, offs_m, offs_m < M, weight_ptr, weight_scales_ptr, offs_n,
        split * K_PER_SPLIT, scales_group_stride,
        K, K_PER_SPLIT, GROUP_SIZE, BLOCK_K, NUM_STAGES, USE_PDL,
    )  # fmt: skip
    acc = add_bias(acc, bias_ptr, offs_n, split)
    out_rows = offs_m * tl.num_programs(2) + split
    store_tile(out_ptr, acc, out_rows, offs_m < M, start_n, N_OUT, GATED)


def _is_aligned_on_hopper(weight: Tensor) -> bool:
    # Triton's interpreter stands in for Hopper.
    is_hopper = pdl_options(weight.device)["USE_PDL"] or not weight.is_cuda
    return is_hopper and weight.shape[1] * weight.element_size() % 16 == 0


def _suits_gemv(M: int, weight: Tensor) -> bool:
    fits = weight.element_size() == 2 and weight.shape[1] <= MAX_GEMV_K
    tiles_are_faster = 2048 <= min(weight.shape) <= 4096  # by 1 to 4% of a dense layer
    return M == 1 and fits and not tiles_are_faster and _is_aligned_on_hopper(weight)


def _choose_kernel(M: int, weight: Matrix, epilogue: Epilogue) -> tuple[Tiling, bool] | None:
    """Return (the tiling, whether to use the TMA kernel), or None to leave the GEMM to cuBLAS."""
    values, gated = raw_values(weight), epilogue == "silu_mul"
    N, k_bytes = len(values), values.shape[1] * values.element_size()
    aligned_on_hopper = _is_aligned_on_hopper(values)
    # TMA is slow to pad a block of rows.
    min_tma_rows = 64 if gated else 32
    use_tma = aligned_on_hopper and min_tma_rows <= M and M % choose_block_m(M) == 0
    use_tma &= not group_size(weight)
    if gated or (epilogue == "none" and k_bytes < _MIN_SPLIT_K_BYTES):
        # In 16 bits, cuBLAS is faster than several waves of 192.
        wide_tiles = (256, 192) if isinstance(weight, Fp8Tensor) else (256,)
        tiling = unsplit_tiling(M, N, wide_tiles if use_tma and gated else ())
    else:
        tiling = split_k_tiling(M, N, k_bytes)
    if isinstance(weight, Fp8Tensor):
        return tiling, use_tma
    if not aligned_on_hopper or values.element_size() != 2:
        return None
    is_wide = gated and N > _MAX_ONE_WAVE_N
    if is_wide and M > 64 and N % 16 == 0 and _STRETCHED_TILING.num_programs(M, N) <= NUM_SMS:
        return _STRETCHED_TILING, True  # One wave is worth even TMA's padding.
    # Past 128 rows a GEMM is compute-bound. Only saving cuBLAS's second pass gains anything.
    num_waves = tiling.num_programs(M, N) / NUM_SMS
    fusion_pays = -num_waves % 1 < 0.1 and M <= 512 if gated else tiling.split_k > 1
    max_streamed_rows = 64 if is_wide else 128
    beats_cublas = max_streamed_rows >= M or (use_tma and fusion_pays)
    return (tiling, use_tma) if beats_cublas else None


def _launch(
    x: Matrix, weight: Matrix, bias: Tensor | None, epilogue: Epilogue = "none"
) -> GemmOutput:
    M, (N, K) = x.shape[:-1].numel(), weight.shape
    gated = epilogue == "silu_mul"
    n_out = N // 2 if gated else N
    if isinstance(weight, Tensor) and _suits_gemv(M, weight):
        return gemv(raw_values(x), weight, bias, gated)
    if not (choice := _choose_kernel(M, weight, epilogue)):
        out = F.linear(raw_values(x), raw_values(weight), bias)
        return silu_mul.kernel(out) if gated else out

    tiling, use_tma = choice
    max_early_rows = {"qkv": 128, "silu_mul": 16}.get(epilogue, 0)
    options = {"PREFETCH": 4 if M <= 256 else 0, "LAUNCH_EARLY": max_early_rows >= M}
    options |= launch_options(weight, tiling, tiling.num_programs(M, N))
    block_k, split_k = options["BLOCK_K"], tiling.split_k
    options |= {
        "N_OUT": n_out,
        "K": K,
        "K_PER_SPLIT": triton.cdiv(K, split_k * block_k) * block_k,
        "GATED": gated,
    }
    reduce_here = epilogue == "none" and split_k > 1
    x_values, x_scales = values_and_scales(x)
    weight_values, weight_scales = values_and_scales(weight)
    x_values = x_values.reshape(M, K).contiguous()
    out = x_values.new_empty(M, split_k, n_out, dtype=torch.float32 if reduce_here else x.dtype)
    assert weight_scales is None or weight_scales.stride(0) == 1
    args, grid = (x_scales, weight_values, weight_scales, bias, out, M), tiling.grid(M, N)
    if use_tma:
        descriptors = make_descriptors(
            x_values, weight_values, tiling.block_m, tiling.block_n, block_k, gated
        )
        gemm_tma_kernel[grid](*descriptors, *args, **options)
    else:
        scales_group_stride = 0 if weight_scales is None else weight_scales.stride(1)
        _gemm_kernel[grid](
            x_values, *args, scales_group_stride,
            GROUP_SIZE=group_size(weight), NUM_STAGES=options["num_stages"], **options,
        )  # fmt: skip
    if split_k > 1 and not reduce_here:
        return SplitK(out.view(*x.shape[:-1], split_k, n_out))
    return (combine.kernel(out, x.dtype) if reduce_here else out).view(*x.shape[:-1], n_out)


gemm = Operation(_launch, _reference)


def linear(x: Matrix, weight: Matrix, bias: Tensor | None, gated: bool = False) -> Tensor:
    """Run `gemm` and return a plain tensor: [..., N], or [..., N / 2] if `gated` fuses silu_mul."""
    result = gemm(x, weight, bias, "silu_mul" if gated else "none")
    assert isinstance(result, Tensor)
    return result
