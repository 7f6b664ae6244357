"""A residual addition and an RMSNorm, folded into the GEMMs on either side of them.

RMSNorm(h) @ W.T equals ((h * weight) @ W.T) * rsqrt(mean(h ** 2) + eps). So the GEMM before the
norm can add the residual, multiply by the weight and sum the squares of each tile, and the GEMM
after it can scale its result. With few rows, that saves the time in which memory would stand idle.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.pdl import pdl_options

BLOCK_N = 64  # of the GEMM before the norm
_TILE = tl.constexpr(BLOCK_N)
_MAX_ROWS = 64
_MIN_TILES = 80  # That GEMM cannot be split along K, so its tiles alone must keep memory busy.


class Unnormalized(NamedTuple):
    """A norm's output, but for the factor of each row."""

    values: Tensor  # [M, hidden] the norm's input times its weight
    squares: Tensor  # [hidden / BLOCK_N, M] float32; each tile's sum of the input's squares
    eps: float

    def normalize(self) -> Tensor:
        mean_squares = self.squares.sum(0)[:, None] / self.values.shape[1]
        return (self.values * torch.rsqrt(mean_squares + self.eps)).to(self.values.dtype)


class AddNorm(NamedTuple):
    """What the GEMM before the norm reads, and writes besides `Unnormalized.values`."""

    residual: Tensor  # [M, hidden]
    weight: Tensor  # [hidden]
    offset: float  # added to the weight: 1 for a zero-centered norm, and otherwise 0
    new_residual: Tensor  # [M, hidden]
    squares: Tensor


def can_fold_norm(x: Tensor, weight: Tensor) -> bool:
    """Whether folding pays after `x` [M, K] @ `weight.T`. Float16 lacks the range for it."""
    (M, K), N = x.shape[-2:], len(weight)
    fits = x.dim() == 2 and M <= _MAX_ROWS and K % 8 == N % BLOCK_N == 0
    fits &= N >= _MIN_TILES * BLOCK_N
    return fits and x.dtype == torch.bfloat16 and pdl_options(x.device)["USE_PDL"]


@triton.jit
def load_inverse_rms(squares_ptr, eps, offs_m, M, K: tl.constexpr):
    """Return the factor [1, BLOCK_M] that an `Unnormalized` input lacks, or 1 for any other."""
    if squares_ptr is None:
        return 1.0
    else:
        NUM_TILES: tl.constexpr = K // _TILE
        tiles, rows = tl.arange(0, 16)[:, None], offs_m.to(tl.int32)[None, :]
        total = tl.zeros([16, offs_m.shape[0]], tl.float32)
        for start in tl.static_range(0, NUM_TILES, 16):
            mask = (start + tiles < NUM_TILES) & (rows < M)
            total += tl.load(squares_ptr + (start + tiles) * M + rows, mask, other=0)
        return tl.rsqrt(tl.sum(total, 0) / K + eps)[None, :]


@triton.jit
def load_residual(add_norm, offs_m, start_n, M, N: tl.constexpr):
    """Return a tile's residual [BLOCK_M, BLOCK_N] and norm weights [1, BLOCK_N]."""
    cols = start_n + tl.arange(0, _TILE)[None, :]
    residual = tl.load(add_norm.residual + offs_m[:, None] * N + cols, offs_m[:, None] < M, other=0)
    return residual, tl.load(add_norm.weight + cols)


@triton.jit
def store_unnormalized(
    out_ptr, add_norm, acc, residual, weight, offs_m, start_n, M, N: tl.constexpr
):
    """Add `load_residual`'s residual to `acc` [BLOCK_N, BLOCK_M], and store the tile's results."""
    offsets, mask_m = offs_m[:, None] * N + start_n + tl.arange(0, _TILE)[None, :], offs_m < M
    new_residual = (acc.T + residual.to(tl.float32)).to(residual.dtype)
    tl.store(add_norm.new_residual + offsets, new_residual, mask_m[:, None])
    x = new_residual.to(tl.float32)
    tl.store(out_ptr + offsets, x * (weight.to(tl.float32) + add_norm.offset), mask_m[:, None])
    tl.store(add_norm.squares + start_n // _TILE * M + offs_m, tl.sum(x * x, 1), mask_m)
