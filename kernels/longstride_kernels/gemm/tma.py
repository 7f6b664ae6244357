"""The kernel that `gemm` prefers when M is whole blocks: Hopper's TMA loads its tiles.

Triton's blocks are powers of two, so a BLOCK_N such as 192 is a main block of 128 and a tail of 64.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents
from triton.tools.tensor_descriptor import TensorDescriptor

from longstride_kernels.gemm.fp8 import E4M3
from longstride_kernels.gemm.tile import add_bias, prefetch_and_wait, store_tile, weight_rows


def make_descriptors(
    x: Tensor, weight: Tensor, block_m: int, block_n: int, block_k: int, gated: bool
) -> tuple[TensorDescriptor, TensorDescriptor, TensorDescriptor | None]:
    """Return TMA descriptors for `x` [M, K], and for the main block and tail of `weight` [N, K]."""
    if weight.element_size() == 1:
        x, weight = x.view(E4M3), weight.view(E4M3)
    if gated:  # [N / 2, 2, K] interleaves gate and up, as `weight_rows` does.
        weight = weight.unflatten(0, (2, -1)).transpose(0, 1)

    def describe_weight(num_rows: int) -> TensorDescriptor:
        block_shape = [num_rows // 2, 2, block_k] if gated else [num_rows, block_k]
        return TensorDescriptor.from_tensor(weight, block_shape)

    x_desc = TensorDescriptor.from_tensor(x, [block_m, block_k])
    main_n = 2 ** (block_n.bit_length() - 1)
    tail_desc = describe_weight(block_n - main_n) if block_n > main_n else None
    return x_desc, describe_weight(main_n), tail_desc


@triton.jit
def _accumulate(acc, x, weight_desc, start_n, k, GATED: tl.constexpr):
    """Add one block along K to `acc`, which is [N, M], or [M, N] if GATED.

    The tensor cores take a gated block straight from shared memory only as their right operand.
    """
    if GATED:
        weight = weight_desc.load([start_n // 2, 0, k]).reshape(acc.shape[1], x.shape[1])
        return tl.dot(x, weight.T, acc)
    else:
        return tl.dot(weight_desc.load([start_n, k]), x.T, acc)


@triton.jit
def _load_scales(x_scales_ptr, offs_m, mask_m, weight_scales_ptr, offs_n):
    """Return the FP8 scales of the weight [N, 1] and of x [1, M], or ones in 16 bits."""
    if weight_scales_ptr is None:
        return 1.0, 1.0
    else:
        weight_scales = tl.load(weight_scales_ptr + offs_n)[:, None]
        return weight_scales, tl.load(x_scales_ptr + offs_m, mask=mask_m, other=0)[None, :]


@triton.jit(do_not_specialize=["M"])
def gemm_tma_kernel(
    x_desc, weight_desc, tail_desc, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, out_ptr,
    M, N_OUT: tl.constexpr, K: tl.constexpr, K_PER_SPLIT: tl.constexpr, GATED: tl.constexpr,
    PREFETCH: tl.constexpr, LAUNCH_EARLY: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program computes one tile of one split of the output [M, split_k, N_OUT]."""
    HAS_TAIL: tl.constexpr = tail_desc is not None
    MAIN_N: tl.constexpr = 2 * weight_desc.block_shape[0] if GATED else BLOCK_N
    TAIL_N: tl.constexpr = BLOCK_N - MAIN_N
    EVEN_N: tl.constexpr = N_OUT % BLOCK_N == 0
    start_m, start_n = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    split = tl.program_id(2)
    offs_m = start_m.to(tl.int64) + tl.arange(0, BLOCK_M)
    mask_m, out_rows = offs_m < M, offs_m * tl.num_programs(2) + split
    offs_n = weight_rows(start_n + tl.arange(0, MAIN_N), N_OUT, GATED, EVEN_N)
    if USE_PDL:
        whole_tile = start_n + tl.arange(0, 2 * MAIN_N if HAS_TAIL else MAIN_N) % BLOCK_N
        prefetch_n = weight_rows(whole_tile, N_OUT, GATED, EVEN_N)
        prefetch_and_wait(weight_ptr, prefetch_n, split * K_PER_SPLIT, K, PREFETCH, LAUNCH_EARLY)
    weight_scales, x_scales = _load_scales(x_scales_ptr, offs_m, mask_m, weight_scales_ptr, offs_n)
    acc = tl.zeros([BLOCK_M, MAIN_N] if GATED else [MAIN_N, BLOCK_M], tl.float32)
    if HAS_TAIL:  # Only a gated GEMM has one.
        tail_n = weight_rows(start_n + MAIN_N + tl.arange(0, TAIL_N), N_OUT, GATED, EVEN_N)
        tail_scales, _ = _load_scales(x_scales_ptr, offs_m, mask_m, weight_scales_ptr, tail_n)
        tail_acc = tl.zeros([BLOCK_M, TAIL_N], tl.float32)
    for start in range(0, K_PER_SPLIT, BLOCK_K):
        k = split * K_PER_SPLIT + start
        x = x_desc.load([start_m, k])
        acc = _accumulate(acc, x, weight_desc, start_n, k, GATED)
        if HAS_TAIL:
            tail_acc = _accumulate(tail_acc, x, tail_desc, start_n + MAIN_N, k, GATED)
    if USE_PDL:
        gdc_launch_dependents()
    acc = add_bias((acc.T if GATED else acc) * weight_scales * x_scales, bias_ptr, offs_n, split)
    store_tile(out_ptr, acc, out_rows, mask_m, start_n, N_OUT, GATED)
    if HAS_TAIL:
        tail_acc = add_bias(tail_acc.T * tail_scales * x_scales, bias_ptr, tail_n, split)
        store_tile(out_ptr, tail_acc, out_rows, mask_m, start_n + MAIN_N, N_OUT, GATED)
