"""Sends each row to its `top` best experts, and lists the rows of each expert.

A *pair* is `row * top + rank`. Ties go to the lower expert, and NaN ranks last. A row whose entry
in `kv_slots` is negative is padding: it goes to no expert, and its shares are undefined.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import follow, pdl_options


class Routes(NamedTuple):
    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, rows] each expert's, ascending; undefined past its count
    shares: Tensor  # [rows, top] float32: the router's probabilities


def _reference(logits: Tensor, top: int, kv_slots: Tensor | None) -> Routes:
    rows, experts = logits.shape
    ranked = logits.where(~logits.isnan(), -torch.inf).argsort(dim=1, descending=True, stable=True)
    chosen = ranked[:, :top]
    shares = logits.float().softmax(1).gather(1, chosen)
    unused, numbers = rows * top, torch.arange(rows * top, dtype=torch.int32, device=logits.device)
    pairs = numbers.new_full([rows, experts], unused).scatter_(1, chosen, numbers.view(rows, top))
    if kv_slots is not None:
        pairs[kv_slots[:rows] < 0] = unused
    return Routes((pairs < unused).sum(0).int(), pairs.T.contiguous().sort().values, shares)


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits, kv_slots, counts, pairs, shares, rows, EXPERTS: tl.constexpr, TOP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each expert counts those that beat it in every row, so nothing is sorted or atomic."""
    follow(USE_PDL)
    expert, other = tl.program_id(0), tl.arange(0, BLOCK_E)[None, :]
    count = 0
    for start in range(0, rows, BLOCK_M):
        row = start + tl.arange(0, BLOCK_M)
        real = row < rows
        cells, inside = logits + row[:, None] * EXPERTS + other, real[:, None] & (other < EXPERTS)
        every = tl.load(cells, inside, other=-float("inf")).to(tl.float32)
        own = tl.load(logits + row * EXPERTS + expert, real, other=0).to(tl.float32)
        if kv_slots is not None:
            real &= tl.load(kv_slots + row, real, other=-1) >= 0
        share = 1 / tl.sum(tl.exp(every - own[:, None]), 1)
        every = tl.where(every == every, every, -float("inf"))
        mine = tl.where(own == own, own, -float("inf"))[:, None]
        rank = tl.sum(((every > mine) | ((every == mine) & (other < expert))).to(tl.int32), 1)
        chosen = real & (rank < TOP)
        place = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(pairs + expert * rows + place, row * TOP + rank, chosen)
        tl.store(shares + row * TOP + rank, share, chosen)
        count += tl.sum(chosen.to(tl.int32))
    tl.store(counts + expert, count)


def _launch(logits: Tensor, top: int, kv_slots: Tensor | None) -> Routes:
    rows, experts = logits.shape
    routes = Routes(
        logits.new_empty(experts, dtype=torch.int32),
        logits.new_empty(experts, rows, dtype=torch.int32),
        logits.new_empty(rows, top, dtype=torch.float32),
    )
    block_e = max(triton.next_power_of_2(experts), 16)
    block_m, warps = (16, 4) if rows <= 16 else (min(16384 // block_e, 128), 16)
    _route[(experts,)](
        logits, kv_slots, *routes, rows, experts, top, block_m, block_e,
        num_warps=warps, **pdl_options(logits.device),
    )  # fmt: skip
    return routes


route = Operation(_launch, _reference)
