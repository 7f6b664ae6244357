"""Gumbel noise as a pure function of (seed, position, token id).

The drafter and the target draw the same noise, whatever the batch or the tree.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.tables import Requests


def _mix_array(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's 32-bit finaliser, a bijection."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def gumbel_reference(requests: Requests, slot: int, position: int, tokens: Tensor) -> Tensor:
    low = requests.seed_low[slot : slot + 1].numpy().astype(np.uint32)
    high = requests.seed_high[slot : slot + 1].numpy().astype(np.uint32)
    inner = _mix_array(_mix_array(low + np.uint32(0x3C6EF372)) + np.uint32(position))
    outer = _mix_array(_mix_array(high ^ inner) + low)
    bits = _mix_array(_mix_array(tokens.numpy().astype(np.uint32) ^ inner) + outer)
    uniform = ((torch.from_numpy(bits.astype(np.float32)) + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def gumbel(requests, slot, position, tokens):
    low = tl.load(requests.seed_low + slot).to(tl.uint32)
    high = tl.load(requests.seed_high + slot).to(tl.uint32)
    inner = _mix(_mix(low + 0x3C6EF372) + position.to(tl.uint32))
    outer = _mix(_mix(high ^ inner) + low)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ inner) + outer)
    # Strictly inside (0, 1). The noise is largest near 0, where float32 is finest; there
    # -log(1 - u) comes from its series.
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))
