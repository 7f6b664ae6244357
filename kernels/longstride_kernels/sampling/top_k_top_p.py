"""Top-k, then top-p, then min-p: sets the float32 logits of the tokens they drop to -inf.

Tokens that tie with the last one kept are kept too. Greedy rows are left alone.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Requests


def _reference(logits: Tensor, requests: Requests, slots: Tensor) -> None:
    for row, slot in zip(logits, slots.tolist(), strict=False):
        temperature = float(requests.temperature[slot])
        if slot < 0 or not temperature or not row.max().isfinite():
            continue
        top_k, top_p = int(requests.top_k[slot]), float(requests.top_p[slot])
        floor = -math.inf
        if 0 < top_k < len(row):
            floor = float(row.topk(top_k).values[-1])
        if top_p < 1:
            kept = row[row >= floor].numpy()
            kept.sort()
            best = torch.from_numpy(kept).flip(0)
            mass = torch.softmax(best.double() / temperature, 0).cumsum(0)
            floor = float(best[(mass[:-1] < top_p).sum()])
        if min_p := float(requests.min_p[slot]):
            floor = max(floor, float(row.max()) + temperature * math.log(min_p))
        row.masked_fill_(row < floor, -math.inf)


@triton.jit
def _survey(
    row, pivot, peak, temperature, BY_MASS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """The count or mass of the logits over `pivot`, the least of them, and the greatest other."""
    weight = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logit = tl.load(row + column, column < WIDTH, other=-float("inf"))
        over = logit > pivot
        if BY_MASS:
            weight += tl.where(over, tl.exp((logit - peak) * (1 / temperature)), 0)
        else:
            weight += over.to(tl.float32)
        above = tl.minimum(above, tl.where(over, logit, float("inf")))
        below = tl.maximum(below, tl.where(over, -float("inf"), logit))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _cut(
    row, low, peak, wanted, temperature,
    BY_MASS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The least logit from `low` up that has less than `wanted` over it.

    Bisection, with both ends moved onto real logits so that it ends in about a dozen passes.
    """
    high = peak
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle < high, middle, low)
        weight, above, below = _survey(row, middle, peak, temperature, BY_MASS, WIDTH, BLOCK)
        high = tl.where(weight < wanted, below, high)
        low = tl.where(weight < wanted, low, above)
    return low


@triton.jit
def _truncate(logits, requests, slots, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    slot = tl.load(slots + tl.program_id(0))
    temperature = tl.load(requests.temperature + slot, slot >= 0, other=0)
    top_k = tl.load(requests.top_k + slot, slot >= 0, other=0)
    top_p = tl.load(requests.top_p + slot, slot >= 0, other=1)
    min_p = tl.load(requests.min_p + slot, slot >= 0, other=0)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        row = logits + tl.program_id(0).to(tl.int64) * WIDTH
        peaks = tl.full([BLOCK], -float("inf"), tl.float32)
        lows = tl.full([BLOCK], float("inf"), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)
            logit = tl.load(row + column, column < WIDTH, other=-float("inf"))
            peaks = tl.maximum(peaks, tl.where(logit == logit, logit, float("inf")))
            lows = tl.minimum(lows, tl.where(logit > -float("inf"), logit, float("inf")))
        peak, floor = tl.max(peaks), tl.min(lows)
        if tl.abs(peak) < float("inf"):
            if top_k > 0:
                floor = _cut(row, floor, peak, top_k, temperature, False, WIDTH, BLOCK)
            if top_p < 1:
                # This step rounds to exactly one float below, whatever the mantissa.
                under = floor - tl.maximum(tl.abs(floor) * (0.625 * 2.0**-23), 1e-30)
                mass, _, _ = _survey(row, under, peak, temperature, True, WIDTH, BLOCK)
                floor = _cut(row, floor, peak, top_p * mass, temperature, True, WIDTH, BLOCK)
            if min_p > 0:
                floor = tl.maximum(floor, peak + temperature * tl.log(min_p))
            for start in range(0, WIDTH, BLOCK):
                column = start + tl.arange(0, BLOCK)
                logit = tl.load(row + column, column < WIDTH)
                tl.store(
                    row + column, tl.where(logit < floor, -float("inf"), logit), column < WIDTH
                )


def _launch(logits: Tensor, requests: Requests, slots: Tensor) -> None:
    rows, width = logits.shape
    _truncate[(rows,)](logits, requests, slots, width, 8192, num_warps=16)


apply_top_k_top_p = Operation(_launch, _reference)
