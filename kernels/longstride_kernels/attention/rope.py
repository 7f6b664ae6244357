"""Per-head norm and rotation of Q and K, with K and V written to the pool. Returns Q.

`qkv` is [T, (heads + 2 * kv_heads) * d], where `heads` may be 0. `pool` is one layer's
[2, slots, kv_heads, d]. A row of `table` holds a position's d/2 cosines, then its sines.

In attention, a value that is not finite would spoil every row through 0 * NaN. So the kernel stores
zero and a key of NaN, which spoils only the rows that see it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.elementwise.combine import GemmOutput, load_sum, reduce_split_k, terms
from longstride_kernels.elementwise.norm import normalise
from longstride_kernels.operation import Memo, Operation
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import Batch


class QKNorm(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float


class Rotation(NamedTuple):
    """[..., 1, d]: the weights of a number, and of its partner in the head's other half."""

    own: Tensor
    partner: Tensor


def rotation_from(angles: Tensor) -> Rotation:
    """From each row's line of the table."""
    cos, sin = angles.unsqueeze(-2).chunk(2, dim=-1)
    return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def rotate_heads(
    qkv: Tensor, turns: Rotation, kv_heads: int, norms: QKNorm | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V as [..., heads, d]."""
    dim = turns.own.shape[-1]
    queries = qkv.shape[-1] // dim - 2 * kv_heads
    qk, v = torch.unflatten(qkv, -1, (-1, dim)).split_with_sizes((queries + kv_heads, kv_heads), -2)
    if norms is not None:
        gains = torch.cat([norms.query.expand(queries, -1), norms.key.expand(kv_heads, -1)])
        qk = normalise(qk, gains, norms.eps)
    qk = torch.addcmul(qk * turns.own, qk.roll(dim // 2, -1), turns.partner).type_as(qkv)
    q, k = qk.split_with_sizes((queries, kv_heads), -2)
    return q, k, v


def _reference(
    qkv: GemmOutput, pool: Tensor, batch: Batch, table: Tensor, norms: QKNorm | None,
    memo: Memo | None = None,
) -> Tensor:  # fmt: skip
    qkv, memo = reduce_split_k(qkv), {} if memo is None else memo
    if "rope" not in memo:
        slots = batch.slot_mapping[: int(batch.query_lens.sum())].long()
        memo["rope"] = rotation_from(table[batch.positions[: len(qkv)]]), slots
    turns, slots = memo["rope"]
    q, k, v = rotate_heads(qkv, turns, pool.shape[2], norms)
    pool.index_copy_(1, slots, torch.stack((k, v)).narrow(1, 0, len(slots)))
    return q


@triton.jit
def _gains(norms, is_query, column, inside):
    query, key = tl.load(norms.query + column, inside), tl.load(norms.key + column, inside)
    return tl.where(is_query, query.to(tl.float32), key.to(tl.float32))


@triton.jit
def _store(target, low, high, mask, HALF: tl.constexpr):
    tl.store(target, low, mask)
    tl.store(target + HALF, high, mask)


@triton.jit
def _rope(
    qkv, out, keys, values, positions, kv_slots, table, norms,
    PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * 2 * HALF
    if USE_PDL:
        gdc_launch_dependents()
    row = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    in_head, is_query = column < HALF, head < HEADS
    inside = in_head & (head < HEADS + KV_HEADS)
    # The batch was laid out before the pass began.
    angles = table + tl.load(positions + row) * 2 * HALF + column
    cos, sin = tl.load(angles, in_head), tl.load(angles + HALF, in_head)
    slot = tl.load(kv_slots + row).to(tl.int64)
    cached = inside & ~is_query & (slot >= 0)
    if norms is not None:
        low_gain = _gains(norms, is_query, column, in_head)
        high_gain = _gains(norms, is_query, column + HALF, in_head)
    if USE_PDL:
        gdc_wait()

    source = head * 2 * HALF + column
    low = load_sum(qkv, row, source, inside, PARTS, WIDTH)
    high = load_sum(qkv, row, source + HALF, inside, PARTS, WIDTH)
    source += KV_HEADS * 2 * HALF  # A key's lane also takes its value.
    value_low = load_sum(qkv, row, source, cached, PARTS, WIDTH).to(values.dtype.element_ty)
    value_high = load_sum(qkv, row, source + HALF, cached, PARTS, WIDTH).to(values.dtype.element_ty)
    spoilt = tl.sum(value_low.to(tl.float32) * 0 + value_high.to(tl.float32) * 0, 1)[:, None]
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + norms.eps)
        low *= scale * low_gain
        high *= scale * high_gain
    low, high = low * cos - high * sin, high * cos + low * sin

    cell = (slot * KV_HEADS + head - HEADS) * 2 * HALF + column
    _store(out + (row * HEADS + head) * 2 * HALF + column, low, high, inside & is_query, HALF)
    _store(keys + cell, low + spoilt, high, cached, HALF)
    sound = spoilt == 0
    _store(
        values + cell, tl.where(sound, value_low, 0), tl.where(sound, value_high, 0), cached, HALF
    )


def _launch(
    qkv: GemmOutput, pool: Tensor, batch: Batch, table: Tensor, norms: QKNorm | None,
    memo: Memo | None = None,
) -> Tensor:  # fmt: skip
    (values, parts), (kv_heads, dim) = terms(qkv), pool.shape[2:]
    rows, heads, block_heads = len(values), values.shape[-1] // dim - 2 * kv_heads, 8
    out = values.new_empty(rows, heads, dim)
    _rope[(rows, triton.cdiv(heads + kv_heads, block_heads))](
        values, out, pool[0], pool[1], batch.positions, batch.slot_mapping, table, norms,
        parts, heads, kv_heads, dim // 2, block_heads, triton.next_power_of_2(dim // 2),
        num_warps=2, **pdl_options(out.device),
    )  # fmt: skip
    return out


rope_and_store = Operation(_launch, _reference)
