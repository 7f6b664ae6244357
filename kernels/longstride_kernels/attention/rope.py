"""`rope_and_store` applies QK-norm and RoPE, writes K and V to `Batch.slot_mapping`, and returns Q.

    qkv             [T, (num_heads + 2 * num_kv_heads) * head_dim], or a `SplitK` of that
    kv_cache        [2, num_slots, num_kv_heads, head_dim] one layer of the KV pool
    cos_sin_cache   [max_positions, head_dim] each position's cosines, then its sines
    qk_norm         None for a model without per-head norms
    returns         [T, num_heads, head_dim], undefined for padding rows

`num_heads` may be 0, to store K and V alone. RoPE pairs the two halves of a head, as GPT-NeoX does.

In attention, a V that is not finite would reach even the rows that mask it, since 0 * NaN is NaN.
So the kernel stores such a V as zero and puts NaN in its K, which reaches only rows that see it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.elementwise.combine import (
    GemmOutput,
    load_split_k,
    reduce_split_k,
    unpack_split_k,
)
from longstride_kernels.elementwise.norm import rms_norm
from longstride_kernels.operation import Operation, PassCache
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import Batch


class QKNorm(NamedTuple):
    """The RMSNorm that each head of Q and K gets before RoPE."""

    q_weight: Tensor  # [head_dim]
    k_weight: Tensor  # [head_dim]
    eps: float


class Rotation(NamedTuple):
    """RoPE's factors, with which a head x becomes x * cos + (x with its halves swapped) * sin."""

    cos: Tensor  # [..., 1, head_dim]
    sin: Tensor  # [..., 1, head_dim] negated in the first half


def make_rotation(cos_sin: Tensor) -> Rotation:
    """Build RoPE's factors from `cos_sin` [..., head_dim], rows of the cos and sin cache."""
    cos, sin = cos_sin.unsqueeze(-2).chunk(2, dim=-1)
    return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def split_and_rotate(
    qkv: Tensor, rotation: Rotation, num_kv_heads: int, qk_norm: QKNorm | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Split `qkv` [..., (num_heads + 2 * num_kv_heads) * head_dim], and apply QK-norm and RoPE.

    Returns Q [..., num_heads, head_dim], and K and V [..., num_kv_heads, head_dim].
    """
    head_dim = rotation.cos.shape[-1]
    num_heads = qkv.shape[-1] // head_dim - 2 * num_kv_heads
    heads = torch.unflatten(qkv, -1, (-1, head_dim))
    qk, v = heads.split_with_sizes((num_heads + num_kv_heads, num_kv_heads), -2)
    if qk_norm is not None:
        weights = qk_norm.q_weight.expand(num_heads, -1), qk_norm.k_weight.expand(num_kv_heads, -1)
        qk = rms_norm(qk, torch.cat(weights), qk_norm.eps)
    qk = torch.addcmul(qk * rotation.cos, qk.roll(head_dim // 2, -1), rotation.sin).type_as(qkv)
    q, k = qk.split_with_sizes((num_heads, num_kv_heads), -2)
    return q, k, v


def _reference(
    qkv: GemmOutput, kv_cache: Tensor, batch: Batch, cos_sin_cache: Tensor, qk_norm: QKNorm | None,
    memo: PassCache | None = None,
) -> Tensor:  # fmt: skip
    qkv = reduce_split_k(qkv)
    memo = {} if memo is None else memo
    if "rope" not in memo:
        slots = batch.slot_mapping[: int(batch.query_lens.sum())].long()
        memo["rope"] = make_rotation(cos_sin_cache[batch.positions[: len(qkv)]]), slots
    rotation, slots = memo["rope"]
    q, k, v = split_and_rotate(qkv, rotation, kv_cache.shape[2], qk_norm)
    kv_cache.index_copy_(1, slots, torch.stack((k, v)).narrow(1, 0, len(slots)))
    return q


@triton.jit
def _load_norm_weights(qk_norm, is_q, offs_d, mask):
    q_weight = tl.load(qk_norm.q_weight + offs_d, mask=mask)
    k_weight = tl.load(qk_norm.k_weight + offs_d, mask=mask)
    return tl.where(is_q, q_weight.to(tl.float32), k_weight.to(tl.float32))


@triton.jit
def _store_halves(ptrs, x1, x2, mask, HALF_DIM: tl.constexpr):
    tl.store(ptrs, x1, mask=mask)
    tl.store(ptrs + HALF_DIM, x2, mask=mask)


@triton.jit
def _rope_and_store_kernel(
    qkv_ptr, q_ptr, k_ptr, v_ptr, positions_ptr, slot_mapping_ptr, cos_sin_ptr, qk_norm,
    SPLIT_K: tl.constexpr, NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program rotates BLOCK_H of one row's Q and K heads. x1 and x2 are their two halves."""
    QKV_SIZE: tl.constexpr = (NUM_HEADS + 2 * NUM_KV_HEADS) * 2 * HALF_DIM
    if USE_PDL:
        gdc_launch_dependents()
    row = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d, is_q = offs_d < HALF_DIM, heads < NUM_HEADS
    qk_mask = mask_d & (heads < NUM_HEADS + NUM_KV_HEADS)
    # The batch was ready before the pass began, so it can be read before the wait.
    cos_ptrs = cos_sin_ptr + tl.load(positions_ptr + row) * 2 * HALF_DIM + offs_d
    cos, sin = tl.load(cos_ptrs, mask=mask_d), tl.load(cos_ptrs + HALF_DIM, mask=mask_d)
    slot = tl.load(slot_mapping_ptr + row).to(tl.int64)
    kv_mask = qk_mask & ~is_q & (slot >= 0)
    if qk_norm is not None:
        weight1 = _load_norm_weights(qk_norm, is_q, offs_d, mask_d)
        weight2 = _load_norm_weights(qk_norm, is_q, offs_d + HALF_DIM, mask_d)
    if USE_PDL:
        gdc_wait()

    cols = heads * 2 * HALF_DIM + offs_d
    x1 = load_split_k(qkv_ptr, row, cols, qk_mask, SPLIT_K, QKV_SIZE)
    x2 = load_split_k(qkv_ptr, row, cols + HALF_DIM, qk_mask, SPLIT_K, QKV_SIZE)
    v_cols = cols + NUM_KV_HEADS * 2 * HALF_DIM  # Each K head brings its V head along.
    dtype = v_ptr.dtype.element_ty
    v1 = load_split_k(qkv_ptr, row, v_cols, kv_mask, SPLIT_K, QKV_SIZE).to(dtype)
    v2 = load_split_k(qkv_ptr, row, v_cols + HALF_DIM, kv_mask, SPLIT_K, QKV_SIZE).to(dtype)
    # For each head: NaN if any of its V is not finite, and otherwise 0.
    nan_or_zero = tl.sum(v1.to(tl.float32) * 0 + v2.to(tl.float32) * 0, 1)[:, None]
    if qk_norm is not None:
        rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1)[:, None] / (2 * HALF_DIM) + qk_norm.eps)
        x1 *= rstd * weight1
        x2 *= rstd * weight2
    x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin

    kv_offsets = (slot * NUM_KV_HEADS + heads - NUM_HEADS) * 2 * HALF_DIM + offs_d
    q_ptrs = q_ptr + (row * NUM_HEADS + heads) * 2 * HALF_DIM + offs_d
    _store_halves(q_ptrs, x1, x2, qk_mask & is_q, HALF_DIM)
    _store_halves(k_ptr + kv_offsets, x1 + nan_or_zero, x2, kv_mask, HALF_DIM)
    is_finite = nan_or_zero == 0
    v_ptrs = v_ptr + kv_offsets
    _store_halves(v_ptrs, tl.where(is_finite, v1, 0), tl.where(is_finite, v2, 0), kv_mask, HALF_DIM)


def _launch(
    qkv: GemmOutput, kv_cache: Tensor, batch: Batch, cos_sin_cache: Tensor, qk_norm: QKNorm | None,
    memo: PassCache | None = None,
) -> Tensor:  # fmt: skip
    values, split_k = unpack_split_k(qkv)
    num_kv_heads, head_dim = kv_cache.shape[2:]
    num_tokens, num_heads = len(values), values.shape[-1] // head_dim - 2 * num_kv_heads
    q = values.new_empty(num_tokens, num_heads, head_dim)
    block_h = 8
    _rope_and_store_kernel[(num_tokens, triton.cdiv(num_heads + num_kv_heads, block_h))](
        values, q, kv_cache[0], kv_cache[1], batch.positions, batch.slot_mapping, cos_sin_cache,
        qk_norm, SPLIT_K=split_k, NUM_HEADS=num_heads, NUM_KV_HEADS=num_kv_heads,
        HALF_DIM=head_dim // 2, BLOCK_H=block_h, BLOCK_D=triton.next_power_of_2(head_dim // 2),
        num_warps=2, **pdl_options(q.device),
    )  # fmt: skip
    return q


rope_and_store = Operation(_launch, _reference)
