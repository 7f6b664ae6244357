"""`apply_top_k_top_p` applies top-k, then top-p, then min-p, by setting logits to -inf in place.

    logits           [L, V] float32, not yet divided by the temperature
    future_indices   [at least L] each row's request; -1 for padding

Tokens that tie with the last one kept are kept too. Greedy rows are left alone. The kernel does not
sort: it bisects for the lowest logit to keep.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Requests


def _reference(logits: Tensor, requests: Requests, future_indices: Tensor) -> None:
    for row, future_index in zip(logits, future_indices.tolist(), strict=False):
        temperature = float(requests.temperature[future_index])
        if future_index < 0 or not temperature or not row.max().isfinite():
            continue
        top_k, top_p = int(requests.top_k[future_index]), float(requests.top_p[future_index])
        threshold = -math.inf
        if 0 < top_k < len(row):
            threshold = float(row.topk(top_k).values[-1])
        if top_p < 1:
            kept = row[row >= threshold].numpy()
            kept.sort()
            descending = torch.from_numpy(kept).flip(0)
            cumulative = torch.softmax(descending.double() / temperature, 0).cumsum(0)
            threshold = float(descending[(cumulative[:-1] < top_p).sum()])
        if min_p := float(requests.min_p[future_index]):
            threshold = max(threshold, float(row.max()) + temperature * math.log(min_p))
        row.masked_fill_(row < threshold, -math.inf)


@triton.jit
def _sum_above(
    row_ptr, pivot, max_logit, temperature,
    BY_PROBABILITY: tl.constexpr, V: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Count the logits above `pivot`, or sum their unnormalized probabilities.

    Returns (that total, the lowest logit above the pivot, the highest logit not above it).
    """
    total = tl.zeros([BLOCK_SIZE], tl.float32)
    min_above = tl.full([BLOCK_SIZE], float("inf"), tl.float32)
    max_below = tl.full([BLOCK_SIZE], -float("inf"), tl.float32)
    for start in range(0, V, BLOCK_SIZE):
        cols = start + tl.arange(0, BLOCK_SIZE)
        logits = tl.load(row_ptr + cols, cols < V, other=-float("inf"))
        is_above = logits > pivot
        if BY_PROBABILITY:
            total += tl.where(is_above, tl.exp((logits - max_logit) * (1 / temperature)), 0)
        else:
            total += is_above.to(tl.float32)
        min_above = tl.minimum(min_above, tl.where(is_above, logits, float("inf")))
        max_below = tl.maximum(max_below, tl.where(is_above, -float("inf"), logits))
    return tl.sum(total), tl.min(min_above), tl.max(max_below)


@triton.jit
def _find_threshold(
    row_ptr, low, max_logit, limit, temperature,
    BY_PROBABILITY: tl.constexpr, V: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Return the lowest logit, from `low` up, for which `_sum_above` is less than `limit`.

    Both ends of the bisection move onto logits of the row, so it ends in about a dozen passes.
    """
    high = max_logit
    while low < high:
        pivot = low / 2 + high / 2
        pivot = tl.where(pivot < high, pivot, low)
        total, min_above, max_below = _sum_above(
            row_ptr, pivot, max_logit, temperature, BY_PROBABILITY, V, BLOCK_SIZE
        )
        high = tl.where(total < limit, max_below, high)
        low = tl.where(total < limit, low, min_above)
    return low


@triton.jit
def _top_k_top_p_kernel(
    logits_ptr, requests, future_indices_ptr, V: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    future_index = tl.load(future_indices_ptr + tl.program_id(0))
    temperature = tl.load(requests.temperature + future_index, future_index >= 0, other=0)
    top_k = tl.load(requests.top_k + future_index, future_index >= 0, other=0)
    top_p = tl.load(requests.top_p + future_index, future_index >= 0, other=1)
    min_p = tl.load(requests.min_p + future_index, future_index >= 0, other=0)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        row_ptr = logits_ptr + tl.program_id(0).to(tl.int64) * V
        # Find the highest logit, with NaN as +inf, and the lowest finite one.
        maxima = tl.full([BLOCK_SIZE], -float("inf"), tl.float32)
        minima = tl.full([BLOCK_SIZE], float("inf"), tl.float32)
        for start in range(0, V, BLOCK_SIZE):
            cols = start + tl.arange(0, BLOCK_SIZE)
            logits = tl.load(row_ptr + cols, cols < V, other=-float("inf"))
            maxima = tl.maximum(maxima, tl.where(logits == logits, logits, float("inf")))
            minima = tl.minimum(minima, tl.where(logits > -float("inf"), logits, float("inf")))
        max_logit, threshold = tl.max(maxima), tl.min(minima)
        if tl.abs(max_logit) < float("inf"):
            if top_k > 0:
                threshold = _find_threshold(
                    row_ptr, threshold, max_logit, top_k, temperature, False, V, BLOCK_SIZE
                )
            if top_p < 1:
                # This step rounds to exactly one float below, whatever the mantissa.
                below = threshold - tl.maximum(tl.abs(threshold) * (0.625 * 2.0**-23), 1e-30)
                mass, _, _ = _sum_above(row_ptr, below, max_logit, temperature, True, V, BLOCK_SIZE)
                threshold = _find_threshold(
                    row_ptr, threshold, max_logit, top_p * mass, temperature, True, V, BLOCK_SIZE
                )
            if min_p > 0:
                threshold = tl.maximum(threshold, max_logit + temperature * tl.log(min_p))
            for start in range(0, V, BLOCK_SIZE):
                cols = start + tl.arange(0, BLOCK_SIZE)
                logits = tl.load(row_ptr + cols, cols < V)
                tl.store(
                    row_ptr + cols,
                    tl.where(logits < threshold, -float("inf"), logits),
                    cols < V,
                )


def _launch(logits: Tensor, requests: Requests, future_indices: Tensor) -> None:
    num_rows, vocab_size = logits.shape
    _top_k_top_p_kernel[(num_rows,)](
        logits, requests, future_indices, V=vocab_size, BLOCK_SIZE=8192, num_warps=16
    )


apply_top_k_top_p = Operation(_launch, _reference)
