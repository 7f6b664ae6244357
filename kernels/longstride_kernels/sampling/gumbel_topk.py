"""The `k` best tokens of each row by `logit / T + noise`, and a score for each.

With k = 1 this is the target's choice, and the score is not computed. With more it is a drafter's
guess at that choice, scored by the log-softmax of `logit + T * noise`: a low temperature does not
make a drafter's logits any more right.

Column i of `logits` is token `vocabulary[i]`, or token i without one. Rows whose slot is -1, or
that hold NaN, +inf or nothing finite, yield token -1 and score -inf.

The k best tokens lie in the k groups of columns with the highest peaks. So one kernel reads the
logits and keeps only each group's peak, and a second scores the k best groups again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import follow, pdl_options
from longstride_kernels.sampling.noise import gumbel, gumbel_reference
from longstride_kernels.tables import Requests

GROUP, GROUPS = 128, 32  # columns in a group, and groups in a part: one program's share of a row
WARPS, MOST = tl.constexpr(4), tl.constexpr(2**31 - 1)
WARP_LOAD = tl.constexpr(32 * 128)  # the bits that a warp loads at once


def _reference(
    logits: Tensor, requests: Requests, slots: Tensor, positions: Tensor, k: int,
    vocabulary: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, width = logits.shape
    ids = torch.arange(width, dtype=torch.int32) if vocabulary is None else vocabulary
    tokens = torch.full((rows, k), -1, dtype=torch.int32)
    scores = torch.full((rows, k), -torch.inf)
    for row, slot in enumerate(slots[:rows].tolist()):
        if slot < 0:
            continue
        score = logits[row].float()
        if temperature := float(requests.temperature[slot]):
            score = score / temperature + gumbel_reference(requests, slot, int(positions[row]), ids)
            if k > 1:
                score *= temperature
        if not score.max().isfinite():
            continue
        if k == 1:
            tokens[row], scores[row] = ids[int(score.numpy().argmax())], 0
        else:
            best, columns = score.topk(min(k, width))
            tokens[row, : len(best)] = ids[columns].where(best.isfinite(), -1)
            scores[row, : len(best)] = best - score.logsumexp(0)
    return tokens, scores


@triton.jit
def best_of(scores, indices, K: tl.constexpr):
    """Each row's K highest scores and their distinct indices. Ties go to the lowest index.

    NaN counts as +inf. Scores are compared as integers, which one instruction reduces over a warp.
    """
    bits = tl.where(scores == scores, scores, float("inf")).to(tl.int32, bitcast=True)
    keys, rank = tl.where(bits < 0, -(bits & MOST), bits), tl.arange(0, K)[None, :]
    tops = tl.zeros([scores.shape[0], K], tl.int32)
    winners = tl.zeros_like(tops)
    for step in range(K):
        top = tl.max(keys, 1, keep_dims=True)
        winner = tl.min(tl.where(keys == top, indices, MOST), 1, keep_dims=True)
        keys = tl.where(indices == winner, -MOST, keys)
        tops, winners = tl.where(rank == step, top, tops), tl.where(rank == step, winner, winners)
    size = tl.abs(tops).to(tl.float32, bitcast=True)
    return tl.where(tops < 0, -size, size), winners


@triton.jit
def _by_warp(x, RUN: tl.constexpr):
    """A row for each warp, given that a load deals runs of RUN elements to the warps in turn."""
    run: tl.constexpr = min(RUN, x.numel // WARPS)
    runs = x.reshape(x.numel // (WARPS * run), WARPS, run)
    return runs.permute(1, 0, 2).reshape(WARPS, x.numel // WARPS)


@triton.jit
def _best_of_all(scores, indices, K: tl.constexpr, RUN: tl.constexpr):
    """Each warp finds its own K best without barriers. Those are then ranked by counting."""
    if K == 1:
        top = tl.max(scores)
        return top[None], tl.min(tl.where(scores < top, MOST, indices))[None]
    else:
        scores, indices = best_of(_by_warp(scores, RUN), _by_warp(indices, RUN), K)
        scores, indices = scores.reshape(WARPS * K), indices.reshape(WARPS * K)
        ties = (scores[:, None] == scores[None, :]) & (indices[:, None] < indices[None, :])
        ranks = tl.sum(((scores[:, None] > scores[None, :]) | ties).to(tl.int32), 0)
        place = tl.arange(0, WARPS * K)[:, None]
        order = tl.sum(tl.where(ranks[:, None] == tl.arange(0, K)[None, :], place, 0), 0)
        return tl.gather(scores, order, 0), tl.gather(indices, order, 0)


@triton.jit
def _score(row, column, requests, slot, position, vocabulary, WIDTH: tl.constexpr, K: tl.constexpr):
    temperature = tl.load(requests.temperature + slot)
    inside = column < WIDTH
    score = tl.load(row + column, inside, other=-float("inf")).to(tl.float32)
    if temperature > 0:
        token = column
        if vocabulary is not None:
            token = tl.load(vocabulary + column, inside, other=0)
        score = score / temperature + gumbel(requests, slot, position, token)
        if K > 1:
            score *= temperature
    return tl.where(score == score, score, float("inf"))


@triton.jit(do_not_specialize=["slots", "positions"])
def _peaks_of_groups(
    logits, requests, slots, positions, vocabulary, peaks, masses,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    follow(USE_PDL)
    row = tl.program_id(1)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    if slot >= 0:
        part, group = row * tl.num_programs(0) + tl.program_id(0), tl.arange(0, GROUPS)
        column = (tl.program_id(0) * GROUPS + group)[:, None] * GROUP + tl.arange(0, GROUP)
        source = logits + row.to(tl.int64) * STRIDE
        score = _score(source, column, requests, slot, position, vocabulary, WIDTH, K)
        peak = tl.max(score, 1)
        tl.store(peaks + part * GROUPS + group, peak)
        if K > 1:
            top = tl.max(peak)
            tl.store(masses + part, top + tl.log(tl.sum(tl.exp(score - tl.maximum(top, -1e30)))))


@triton.jit(do_not_specialize=["slots", "positions"])
def _best_of_row(
    logits, requests, slots, positions, vocabulary, peaks, masses, tokens, scores,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    follow(USE_PDL)
    row = tl.program_id(0)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    part, group = tl.arange(0, BLOCK), tl.arange(0, BLOCK * GROUPS)
    # A padding row's peaks were not written. Whatever they hold, its loads stay in range.
    peak = tl.load(peaks + row * PARTS * GROUPS + group, group < PARTS * GROUPS, -float("inf"))
    if K > 1:
        mass = tl.load(masses + row * PARTS + part, part < PARTS, other=-float("inf"))
    column = _best_of_all(peak, group, K, WARP_LOAD // 32)[1][:, None] * GROUP + tl.arange(0, GROUP)
    source = logits + row.to(tl.int64) * STRIDE
    score = _score(source, column, requests, tl.maximum(slot, 0), position, vocabulary, WIDTH, K)
    run: tl.constexpr = WARP_LOAD // logits.dtype.element_ty.primitive_bitwidth
    best, token = _best_of_all(score, column, K, run)
    top = tl.max(best)
    good = (slot >= 0) & (top < float("inf")) & (best > -float("inf"))
    normaliser = top
    if K > 1:
        normaliser += tl.log(tl.sum(tl.exp(mass - top)))
    if vocabulary is not None:
        token = tl.load(vocabulary + token, good)
    cell = row * K + tl.arange(0, K)
    tl.store(tokens + cell, tl.where(good, token, -1))
    tl.store(scores + cell, tl.where(good, best - normaliser, -float("inf")))


def _launch(
    logits: Tensor, requests: Requests, slots: Tensor, positions: Tensor, k: int,
    vocabulary: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, width = logits.shape
    parts = triton.cdiv(width, GROUP * GROUPS)
    peaks = logits.new_empty(rows, parts, GROUPS, dtype=torch.float32)
    masses = peaks.new_empty(rows, parts)  # the log-sum-exp of each part
    tokens, scores = peaks.new_empty(rows, k, dtype=torch.int32), peaks.new_empty(rows, k)
    tensors = logits, requests, slots, positions, vocabulary, peaks, masses
    sizes, overlap = (logits.stride(0), width, k, GROUP, GROUPS), pdl_options(logits.device)
    _peaks_of_groups[(parts, rows)](*tensors, *sizes, **overlap)
    block = triton.next_power_of_2(max(parts, triton.cdiv(WARPS.value * k, GROUPS)))
    _best_of_row[(rows,)](
        *tensors, tokens, scores, *sizes, parts, block, num_warps=WARPS.value, **overlap
    )
    return tokens, scores


gumbel_topk = Operation(_launch, _reference)
