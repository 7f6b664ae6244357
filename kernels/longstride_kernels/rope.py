"""Per-head norm and rotation of Q and K, with K and V written to the pool. Returns Q.

`qkv` is [T, (heads + 2 * kv_heads) * d], where `heads` may be 0. `pool` is one layer's
[2, slots, kv_heads, d]. A row of `table` holds a position's d/2 cosines, then its sines.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.norm import normalise
from longstride_kernels.operation import Operation
from longstride_kernels.overlap import follow, overlapping
from longstride_kernels.tables import Batch


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float


def rotate_heads(
    qkv: Tensor, angles: Tensor, kv_heads: int, norms: HeadNorms | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V as [..., heads, d], given each row's line of the table."""
    heads = qkv.unflatten(-1, (-1, angles.shape[-1]))
    qk, v = heads[..., :-kv_heads, :], heads[..., -kv_heads:, :]
    queries = qk.shape[-2] - kv_heads
    if norms is not None:
        gains = torch.cat([norms.query.expand(queries, -1), norms.key.expand(kv_heads, -1)])
        qk = normalise(qk, gains, norms.eps)
    cos, sin = angles.unsqueeze(-2).chunk(2, dim=-1)
    low, high = qk.chunk(2, dim=-1)
    qk = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
    return qk[..., :queries, :], qk[..., queries:, :], v


def _twin(
    qkv: Tensor, pool: Tensor, batch: Batch, table: Tensor, norms: HeadNorms | None
) -> Tensor:
    rows = len(qkv)
    q, k, v = rotate_heads(qkv, table[batch.positions[:rows]], pool.shape[2], norms)
    live = int(batch.row_counts.sum())
    pool[:, batch.kv_slots[:live]] = torch.stack([k[:live], v[:live]])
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
    qkv,
    out,
    keys,
    values,
    positions,
    kv_slots,
    table,
    norms,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    row = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    in_head = column < HALF
    inside = in_head & (head < HEADS + 2 * KV_HEADS)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + column
    raw_low = tl.load(source, inside, other=0).to(tl.float32)
    raw_high = tl.load(source + HALF, inside, other=0).to(tl.float32)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    low, high = raw_low, raw_high
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + norms.eps)
        low *= scale * _gains(norms, is_query, column, in_head)
        high *= scale * _gains(norms, is_query, column + HALF, in_head)
    angles = table + tl.load(positions + row) * 2 * HALF + column
    cos, sin = tl.load(angles, in_head), tl.load(angles + HALF, in_head)
    low, high = low * cos - high * sin, high * cos + low * sin

    slot = tl.load(kv_slots + row).to(tl.int64)
    cell = (slot * KV_HEADS + head - HEADS) * 2 * HALF + column
    cached = inside & (slot >= 0)
    _store(out + (row * HEADS + head) * 2 * HALF + column, low, high, inside & is_query, HALF)
    _store(keys + cell, low, high, cached & ~is_query & ~is_value, HALF)
    _store(values + cell - KV_HEADS * 2 * HALF, raw_low, raw_high, cached & is_value, HALF)


def _launch(
    qkv: Tensor, pool: Tensor, batch: Batch, table: Tensor, norms: HeadNorms | None
) -> Tensor:
    rows, (kv_heads, dim) = len(qkv), pool.shape[2:]
    heads, block_heads = qkv.shape[1] // dim - 2 * kv_heads, 8
    out = qkv.new_empty(rows, heads, dim)
    _rope[(rows, triton.cdiv(heads + 2 * kv_heads, block_heads))](
        qkv, out, pool[0], pool[1], batch.positions, batch.kv_slots, table, norms,
        heads, kv_heads, dim // 2, block_heads, triton.next_power_of_2(dim // 2), num_warps=2,
        **overlapping(qkv.device),
    )  # fmt: skip
    return out


rope_and_store = Operation(_launch, _twin)
