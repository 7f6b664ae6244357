"""Chooses tile sizes, split-K and pipeline stages for a GEMM of x [M, K] and a weight [N, K].

The rules come from timing whole layers on an H200.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton

from longstride_kernels.gemm.fp8 import Matrix, group_size, raw_values
from longstride_kernels.pdl import pdl_options

NUM_SMS = 132  # On Hopper.
MAX_SPLIT_K = 4
_BLOCK_K_BYTES = 256  # BLOCK_K in bytes, if shared memory has room.


class Tiling(NamedTuple):
    """How a GEMM is cut into programs."""

    block_m: int
    block_n: int
    split_k: int = 1

    def grid(self, M: int, N: int) -> tuple[int, int, int]:
        return triton.cdiv(M, self.block_m), triton.cdiv(N, self.block_n), self.split_k

    def num_programs(self, M: int, N: int) -> int:
        return math.prod(self.grid(M, N))


def choose_block_m(M: int) -> int:
    return min(max(triton.next_power_of_2(M), 16), 128)


def split_k_tiling(M: int, N: int, k_bytes: int) -> Tiling:
    """Split K so that each SM gets one program, as nearly as possible."""
    tiling = Tiling(choose_block_m(M), 64)
    num_waves = tiling.num_programs(M, N) / NUM_SMS
    if tiling.block_m == 64 and 0.5 < num_waves < 2 / 3 and 8192 <= k_bytes < 16384:
        return tiling._replace(split_k=3)  # With so short a K, two programs an SM start faster.
    if M > 128 or 0.5 < num_waves < 0.7:
        tiling = tiling._replace(block_n=128)
    elif num_waves * MAX_SPLIT_K <= 1:
        tiling = tiling._replace(block_m=min(tiling.block_m, 64))
    splits_that_fit = NUM_SMS // tiling.num_programs(M, N)
    if not splits_that_fit:
        return unsplit_tiling(M, N)
    num_k_blocks = triton.cdiv(k_bytes, _BLOCK_K_BYTES)
    blocks_per_split = max(triton.cdiv(num_k_blocks, min(splits_that_fit, MAX_SPLIT_K)), 2)
    return tiling._replace(split_k=triton.cdiv(num_k_blocks, blocks_per_split))


def unsplit_tiling(M: int, N: int, wide_tiles: Sequence[int] = ()) -> Tiling:
    """Return the smallest tiles that run in one wave: a second would leave the memory half idle.

    `wide_tiles` are the sizes of BLOCK_N over 128 to choose from, if there must be several waves.
    """
    block_m = choose_block_m(M)
    candidates = [(64, 3 if block_m < 128 else 1), (128, 1), (192, bool(wide_tiles))]
    candidates.append((128, 3 if block_m == 64 else 2))
    for block_n, programs_per_sm in candidates:
        if Tiling(block_m, block_n).num_programs(M, N) <= programs_per_sm * NUM_SMS:
            return Tiling(block_m, block_n)

    def cost(tiling: Tiling) -> int:
        """An SM holds one wide tile, so the last wave takes as long as a full one."""
        return triton.cdiv(tiling.num_programs(M, N), NUM_SMS) * tiling.block_n

    narrow = Tiling(block_m, 64 if block_m < 64 else 128)
    return min((Tiling(block_m, block_n) for block_n in wide_tiles), key=cost, default=narrow)


def launch_options(weight: Matrix, tiling: Tiling, num_programs: int) -> dict[str, Any]:
    """Return a launch's block sizes, stages, warps and PDL options.

    The programs on one SM share its registers and its shared memory, which limits the stages.
    """
    values, group = raw_values(weight), group_size(weight)
    block_m, block_n, split_k = tiling
    pdl = pdl_options(values.device)
    acc_size = block_m * block_n * (2 if group else 1)
    is_small = acc_size <= 64 * (64 if group else 128)
    max_programs_per_sm = 3 if is_small else 2 if acc_size <= 128 * 128 else 1
    programs_per_sm = min(triton.cdiv(num_programs, NUM_SMS), max_programs_per_sm)
    shared_kb = 222 // programs_per_sm if pdl["USE_PDL"] else 64
    # The bytes along K that shared memory holds of both operands, over all stages.
    buffered_bytes = shared_kb * 1024 // (block_m + block_n)
    has_room = buffered_bytes >= (3 if block_m < 128 else 4) * _BLOCK_K_BYTES
    block_k_bytes = _BLOCK_K_BYTES if has_room else _BLOCK_K_BYTES // 2
    k_per_split = triton.cdiv(values.shape[-1], split_k)
    block_k = block_k_bytes // values.element_size()
    block_k = min(block_k, max(triton.next_power_of_2(k_per_split), 32))
    num_k_blocks = triton.cdiv(k_per_split, block_k)
    return pdl | {
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "BLOCK_K": block_k,
        "num_stages": max(min(buffered_bytes // block_k_bytes, 6 if group else 8, num_k_blocks), 3),
        "num_warps": 8 if block_m * block_n > 64 * 192 else 4,
    }
