"""Gumbel noise as a pure function of a request's seed, a position and a token id.

The drafter and the target therefore draw the same noise, whatever the batch or the tree.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.tables import Requests


def _fmix32_numpy(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def gumbel_reference(
    requests: Requests, future_index: int, position: int, tokens: Tensor
) -> Tensor:
    """Return a request's float32 noise for `tokens` at `position`, in their shape, on a CPU."""
    seed_low = requests.seed_low[future_index : future_index + 1].numpy().astype(np.uint32)
    seed_high = requests.seed_high[future_index : future_index + 1].numpy().astype(np.uint32)
    key1 = _fmix32_numpy(_fmix32_numpy(seed_low + np.uint32(0x3C6EF372)) + np.uint32(position))
    key2 = _fmix32_numpy(_fmix32_numpy(seed_high ^ key1) + seed_low)
    bits = _fmix32_numpy(_fmix32_numpy(tokens.numpy().astype(np.uint32) ^ key1) + key2)
    uniform = ((torch.from_numpy(bits.astype(np.float32)) + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


@triton.jit
def _fmix32(x):
    """Hash 32 bits with MurmurHash3's finalizer, which is a bijection."""
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def gumbel_noise(requests, future_index, position, tokens):
    """Return a request's float32 noise for `tokens` at `position`, in their shape."""
    seed_low = tl.load(requests.seed_low + future_index).to(tl.uint32)
    seed_high = tl.load(requests.seed_high + future_index).to(tl.uint32)
    key1 = _fmix32(_fmix32(seed_low + 0x3C6EF372) + position.to(tl.uint32))
    key2 = _fmix32(_fmix32(seed_high ^ key1) + seed_low)
    bits = _fmix32(_fmix32(tokens.to(tl.uint32) ^ key1) + key2)
    # u is uniform, strictly between 0 and 1. The noise is largest near u = 0, where float32 is
    # finest. There -log(1 - u) comes from its Taylor series.
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))
