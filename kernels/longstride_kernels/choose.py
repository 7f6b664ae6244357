"""The `k` best tokens of each row by `logit / T + noise`, and a score for each.

With k = 1 this is the target's choice, and the score is not computed. With more it is a drafter's
guess at that choice, scored by the log-softmax of `logit + T * noise`: a low temperature does not
make a drafter's logits any more right.

Column i of `logits` is token `vocabulary[i]`, or token i without one. Rows whose slot is -1, or
that hold NaN, +inf or nothing finite, yield token -1 and score -inf.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.noise import gumbel, gumbel_twin
from longstride_kernels.operation import Operation
from longstride_kernels.tables import Requests


def _twin(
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
            score = score / temperature + gumbel_twin(requests, slot, int(positions[row]), ids)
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


@triton.jit(do_not_specialize=["slots", "positions"])
def _best_of_blocks(
    logits, requests, slots, positions, vocabulary, tops, columns, sums,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1)
    slot = tl.load(slots + row)
    if slot >= 0:
        part = row * tl.num_programs(0) + tl.program_id(0)
        column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = column < WIDTH
        source = logits + row.to(tl.int64) * STRIDE + column
        score = tl.load(source, inside, other=-float("inf")).to(tl.float32)
        temperature = tl.load(requests.temperature + slot)
        if temperature > 0:
            token = column
            if vocabulary is not None:
                token = tl.load(vocabulary + column, inside, other=0)
            score = score / temperature + gumbel(requests, slot, tl.load(positions + row), token)
            if K > 1:
                score *= temperature
        score = tl.where(score == score, score, float("inf"))
        top = tl.max(score)
        if K > 1:
            tl.store(sums + part, tl.sum(tl.exp(score - tl.maximum(top, -1e30))))
        for rank in range(K):
            winner = tl.min(tl.where(score == top, column, WIDTH))
            tl.store(tops + part * K + rank, top)
            tl.store(columns + part * K + rank, winner)
            if K > 1:
                score = tl.where(column == winner, -float("inf"), score)
                top = tl.max(score)


@triton.jit(do_not_specialize=["slots"])
def _best_of_row(
    slots, vocabulary, tops, columns, sums, tokens, scores,
    PARTS: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    lane, rank = tl.arange(0, BLOCK), tl.arange(0, K)
    part = row * PARTS + lane
    inside = (lane < PARTS) & (tl.load(slots + row) >= 0)
    # Each block's list is sorted, so only the heads of the lists compete.
    used = tl.zeros([BLOCK], tl.int32)
    head = tl.load(tops + part * K, inside, other=-float("inf"))
    peak = tl.max(head)
    normaliser = peak
    if K > 1:
        normaliser += tl.log(tl.sum(tl.load(sums + part, inside, other=0) * tl.exp(head - peak)))
    best = tl.zeros([K], tl.float32)
    cell = tl.zeros([K], tl.int32)
    for step in range(K):
        top, winner = tl.max(head, 0, return_indices=True)
        best = tl.where(rank == step, top, best)
        cell = tl.where(rank == step, tl.sum(tl.where(lane == winner, part * K + used, 0)), cell)
        used += (lane == winner).to(tl.int32)
        head = tl.load(tops + part * K + used, inside & (used < K), other=-float("inf"))
    good = tl.where(peak < float("inf"), best, -float("inf")) > -float("inf")
    token = tl.load(columns + cell, good, other=-1)
    if vocabulary is not None:
        token = tl.load(vocabulary + token, good, other=-1)
    tl.store(tokens + row * K + rank, token)
    tl.store(scores + row * K + rank, tl.where(good, best - normaliser, -float("inf")))


def _launch(
    logits: Tensor, requests: Requests, slots: Tensor, positions: Tensor, k: int,
    vocabulary: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, width = logits.shape
    # One warp finds a block's k best without barriers.
    block, warps = (4096, 4) if k == 1 else (1024, 1)
    parts = triton.cdiv(width, block)
    tops = logits.new_empty(rows, parts, k, dtype=torch.float32)
    columns, sums = torch.empty_like(tops, dtype=torch.int32), tops.new_empty(rows, parts)
    tokens, scores = columns.new_empty(rows, k), tops.new_empty(rows, k)
    _best_of_blocks[(parts, rows)](
        logits, requests, slots, positions, vocabulary, tops, columns, sums,
        logits.stride(0), width, k, block, num_warps=warps,
    )  # fmt: skip
    _best_of_row[(rows,)](
        slots, vocabulary, tops, columns, sums, tokens, scores,
        parts, k, triton.next_power_of_2(parts), num_warps=1,
    )  # fmt: skip
    return tokens, scores


choose = Operation(_launch, _twin)
