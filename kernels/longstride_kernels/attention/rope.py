"""`rope_and_store` applies QK-norm and RoPE, writes K and V to `Batch.slot_mapping`, and returns Q.

    qkv             [T, (num_heads + 2 * num_kv_heads) * head_dim], or a `SplitK` of that
    kv_cache        [2, num_slots, num_kv_heads, head_dim] one layer of the KV pool
    cos_sin_cache   [max_positions, rotary_dim] each position's cosines, then its sines
    qk_norm         None for a model without per-head norms
    gated           `qkv` is wider: each head of Q is followed by as many logits of its gate
    returns         (Q, the gate or None), [T, num_heads, head_dim] and undefined for padding rows

`num_heads` may be 0, to store K and V alone. RoPE rotates the first `rotary_dim` dimensions of a
head. It pairs their two halves, as GPT-NeoX does. The gate is the sigmoid of its logits, by which
`paged_attention` multiplies its output.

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
    zero_centered: bool = False


class Rotation(NamedTuple):
    """RoPE's factors, with which x becomes x * cos + (x with its halves swapped) * sin."""

    cos: Tensor  # [..., 1, rotary_dim]
    sin: Tensor  # [..., 1, rotary_dim] negated in the first half

    def apply(self, heads: Tensor) -> Tensor:
        """Rotate the first `rotary_dim` dimensions of `heads` [..., num_heads, head_dim]."""
        rotary_dim = self.cos.shape[-1]
        if rotary_dim < heads.shape[-1]:
            return torch.cat([self.apply(heads[..., :rotary_dim]), heads[..., rotary_dim:]], -1)
        swapped = heads.roll(rotary_dim // 2, -1)
        return torch.addcmul(heads * self.cos, swapped, self.sin).type_as(heads)


def make_rotation(cos_sin: Tensor) -> Rotation:
    """Build RoPE's factors from `cos_sin` [..., rotary_dim], rows of the cos and sin cache."""
    cos, sin = cos_sin.unsqueeze(-2).chunk(2, dim=-1)
    return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def split_and_rotate(
    qkv: Tensor, rotation: Rotation, num_kv_heads: int, head_dim: int, qk_norm: QKNorm | None,
    gated: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    """Split `qkv` into its heads, apply QK-norm and RoPE, and return (Q, K, V, the gate or None).

    Q and the gate are [..., num_heads, head_dim], and K and V [..., num_kv_heads, head_dim].
    """
    heads = torch.unflatten(qkv, -1, (-1, head_dim))
    qk, v = heads.split_with_sizes((heads.shape[-2] - num_kv_heads, num_kv_heads), -2)
    gate = None
    if gated:
        gate = qk[..., 1:-num_kv_heads:2, :].sigmoid()
        qk = torch.cat([qk[..., :-num_kv_heads:2, :], qk[..., -num_kv_heads:, :]], -2)
    num_heads = qk.shape[-2] - num_kv_heads
    if qk_norm is not None:
        weights = qk_norm.q_weight.expand(num_heads, -1), qk_norm.k_weight.expand(num_kv_heads, -1)
        qk = rms_norm(qk, torch.cat(weights), qk_norm.eps, qk_norm.zero_centered)
    q, k = rotation.apply(qk).type_as(qkv).split_with_sizes((num_heads, num_kv_heads), -2)
    return q, k, v, gate


def _reference(
    qkv: GemmOutput, kv_cache: Tensor, batch: Batch, cos_sin_cache: Tensor, qk_norm: QKNorm | None,
    gated: bool = False, memo: PassCache | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    qkv = reduce_split_k(qkv)
    memo = {} if memo is None else memo
    if "rope" not in memo:
        slots = batch.slot_mapping[: int(batch.query_lens.sum())].long()
        memo["rope"] = make_rotation(cos_sin_cache[batch.positions[: len(qkv)]]), slots
    rotation, slots = memo["rope"]
    num_kv_heads, head_dim = kv_cache.shape[2:]
    q, k, v, gate = split_and_rotate(qkv, rotation, num_kv_heads, head_dim, qk_norm, gated)
    kv_cache.index_copy_(1, slots, torch.stack((k, v)).narrow(1, 0, len(slots)))
    return q, gate


@triton.jit
def _load_norm_weights(q_weight_ptr, k_weight_ptr, is_q, dims, mask, ZERO_CENTERED: tl.constexpr):
    q_weight = tl.load(q_weight_ptr + dims, mask=mask)
    k_weight = tl.load(k_weight_ptr + dims, mask=mask)
    weight = tl.where(is_q, q_weight.to(tl.float32), k_weight.to(tl.float32))
    return 1 + weight if ZERO_CENTERED else weight


@triton.jit
def _store_halves(head_ptrs, dims1, dims2, x1, x2, mask):
    tl.store(head_ptrs + dims1, x1, mask=mask)
    tl.store(head_ptrs + dims2, x2, mask=mask)


@triton.jit
def _rope_and_store_kernel(
    qkv_ptr, q_ptr, gate_ptr, k_ptr, v_ptr, positions_ptr, slot_mapping_ptr, cos_sin_ptr,
    q_weight_ptr, k_weight_ptr, eps, ZERO_CENTERED: tl.constexpr,
    SPLIT_K: tl.constexpr, QKV_SIZE: tl.constexpr, NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, NUM_FREQS: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program rotates BLOCK_H of one row's Q and K heads.

    x1 and x2 each hold half of a head: its dimensions `dims1` and `dims2`, which RoPE pairs.
    """
    HALF_DIM: tl.constexpr = HEAD_DIM // 2
    if USE_PDL:
        gdc_launch_dependents()
    row = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d, is_q = offs_d < HALF_DIM, heads < NUM_HEADS
    qk_mask = mask_d & (heads < NUM_HEADS + NUM_KV_HEADS)
    dims1, dims2, rotates = offs_d, offs_d + NUM_FREQS, offs_d < NUM_FREQS
    if NUM_FREQS < HALF_DIM:  # The other dimensions are paired too, and get the angle 0.
        dims1 = offs_d + tl.where(rotates, 0, NUM_FREQS)
        dims2 = offs_d + tl.where(rotates, NUM_FREQS, HALF_DIM)
    # The batch was ready before the pass began, so it can be read before the wait.
    cos_ptrs = cos_sin_ptr + tl.load(positions_ptr + row) * 2 * NUM_FREQS + offs_d
    cos, sin = tl.load(cos_ptrs, rotates, other=1), tl.load(cos_ptrs + NUM_FREQS, rotates, other=0)
    slot = tl.load(slot_mapping_ptr + row).to(tl.int64)
    kv_mask = qk_mask & ~is_q & (slot >= 0)
    if q_weight_ptr is not None:
        weight1 = _load_norm_weights(q_weight_ptr, k_weight_ptr, is_q, dims1, mask_d, ZERO_CENTERED)
        weight2 = _load_norm_weights(q_weight_ptr, k_weight_ptr, is_q, dims2, mask_d, ZERO_CENTERED)
    if USE_PDL:
        gdc_wait()

    # Each K head brings its V head along, and each Q head its gate. v1 and v2 hold either.
    cols, v_cols, v_mask = heads * HEAD_DIM, (heads + NUM_KV_HEADS) * HEAD_DIM, kv_mask
    if gate_ptr is not None:
        cols += tl.minimum(heads, NUM_HEADS) * HEAD_DIM
        v_cols = cols + tl.where(is_q, 1, NUM_KV_HEADS) * HEAD_DIM
        v_mask |= qk_mask & is_q
    x1 = load_split_k(qkv_ptr, row, cols + dims1, qk_mask, SPLIT_K, QKV_SIZE)
    x2 = load_split_k(qkv_ptr, row, cols + dims2, qk_mask, SPLIT_K, QKV_SIZE)
    dtype = v_ptr.dtype.element_ty
    v1 = load_split_k(qkv_ptr, row, v_cols + dims1, v_mask, SPLIT_K, QKV_SIZE).to(dtype)
    v2 = load_split_k(qkv_ptr, row, v_cols + dims2, v_mask, SPLIT_K, QKV_SIZE).to(dtype)
    # For each head: NaN if any of its V is not finite, and otherwise 0.
    nan_or_zero = tl.sum(v1.to(tl.float32) * 0 + v2.to(tl.float32) * 0, 1)[:, None]
    if q_weight_ptr is not None:
        rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1)[:, None] / HEAD_DIM + eps)
        x1 *= rstd * weight1
        x2 *= rstd * weight2
    x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin

    q_offsets = (row * NUM_HEADS + heads) * HEAD_DIM
    _store_halves(q_ptr + q_offsets, dims1, dims2, x1, x2, qk_mask & is_q)
    if gate_ptr is not None:
        gate1, gate2 = tl.sigmoid(v1.to(tl.float32)), tl.sigmoid(v2.to(tl.float32))
        _store_halves(gate_ptr + q_offsets, dims1, dims2, gate1, gate2, qk_mask & is_q)
    kv_offsets = (slot * NUM_KV_HEADS + heads - NUM_HEADS) * HEAD_DIM
    _store_halves(k_ptr + kv_offsets, dims1, dims2, x1 + nan_or_zero, x2, kv_mask)
    v1, v2 = tl.where(nan_or_zero == 0, v1, 0), tl.where(nan_or_zero == 0, v2, 0)
    _store_halves(v_ptr + kv_offsets, dims1, dims2, v1, v2, kv_mask)


def _launch(
    qkv: GemmOutput, kv_cache: Tensor, batch: Batch, cos_sin_cache: Tensor, qk_norm: QKNorm | None,
    gated: bool = False, memo: PassCache | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    values, split_k = unpack_split_k(qkv)
    num_kv_heads, head_dim = kv_cache.shape[2:]
    num_tokens, qkv_size = len(values), values.shape[-1]
    num_heads = (qkv_size // head_dim - 2 * num_kv_heads) // (2 if gated else 1)
    q = values.new_empty(num_tokens, num_heads, head_dim)
    gate = torch.empty_like(q) if gated else None
    block_h = 8 if head_dim <= 128 else 4
    _rope_and_store_kernel[(num_tokens, triton.cdiv(num_heads + num_kv_heads, block_h))](
        values, q, gate, kv_cache[0], kv_cache[1], batch.positions, batch.slot_mapping,
        cos_sin_cache, *(qk_norm or (None, None, 0.0, False)),
        SPLIT_K=split_k, QKV_SIZE=qkv_size, NUM_HEADS=num_heads, NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim, NUM_FREQS=cos_sin_cache.shape[1] // 2,
        BLOCK_H=block_h, BLOCK_D=triton.next_power_of_2(head_dim // 2),
        num_warps=2, **pdl_options(q.device),
    )  # fmt: skip
    return q, gate


rope_and_store = Operation(_launch, _reference)
