"""The delta rule over a block of tokens from one read of the state. The block is a tree or a chain.

Let M [n, n] be true where j is i or one of its ancestors, G = M @ g, and D[i, j] = exp(G[i] - G[j])
where M holds and otherwise 0. For one head, with the tokens as rows:

    A = beta * D * (K @ K.T), without its diagonal
    U = inverse(I + A) @ (beta * (V - exp(G) * K @ S.T))
    O = exp(G) * Q @ S.T + (D * (Q @ K.T)) @ U

Row i of U is the recurrence's u for token i.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.delta.tables import DeltaRows, DeltaShape, DeltaWeights

MAX_BLOCK = 64  # tokens, and so the most nodes in a tree
# Float32 operands keep nearly all of their bits on the tensor cores. Others ignore this.
PRECISION = tl.constexpr("tf32x3")


def run_block(
    state: Tensor, rows: DeltaRows, mask: Tensor, shape: DeltaShape
) -> tuple[Tensor, Tensor, Tensor]:
    """Return O [..., n, num_value_heads, value_dim], and the terms of the state after the last row.

    `state` is [..., num_value_heads, value_dim, key_dim], `rows` [..., n, ...] and `mask` M. That
    later state is `state * decay + keys_by_updates`, for the other two results.
    """
    q, k, v = (x.transpose(-2, -3) for x in shape.split_heads(rows.qkv.float()))
    q, k = (x.repeat_interleave(shape.group, -3) for x in (q, k))
    beta, log_decay = rows.beta.mT[..., None], mask.float() @ rows.g.mT[..., None]
    decays = (log_decay - log_decay.mT).masked_fill(~mask, -torch.inf).exp()
    errors = beta * (v - log_decay.exp() * k @ state.mT)
    u = torch.linalg.solve_triangular(
        beta * decays * (k @ k.mT), errors, upper=False, unitriangular=True
    )
    out = log_decay.exp() * q @ state.mT + (decays * (q @ k.mT)) @ u
    return out.transpose(-2, -3), log_decay[..., -1:, :].exp(), (u.mT * decays[..., -1:, :]) @ k


def run_chain(state: Tensor, rows: DeltaRows, shape: DeltaShape) -> Tensor:
    """Take `state` through consecutive tokens in place, and return O. Shapes are `run_block`'s."""
    outputs = []
    for block in zip(*(x.split(MAX_BLOCK, -2) for x in rows), strict=True):
        size = block[0].shape[-2]
        mask = state.new_ones(size, size, dtype=torch.bool).tril()
        out, decay, update = run_block(state, DeltaRows(*block), mask, shape)
        state.mul_(decay).add_(update)
        outputs.append(out)
    return torch.cat(outputs, -3)


def gated_norm(out: Tensor, z: Tensor, weights: DeltaWeights) -> Tensor:
    """Normalize each head of O [..., num_value_heads, value_dim], and gate it. Shaped like `z`."""
    normed = torch.rms_norm(out, out.shape[-1:], weights.norm.float(), weights.eps)
    return (normed.flatten(-2) * F.silu(z.float())).to(z.dtype)


@triton.jit
def _load_head(row_ptrs, is_row, start, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(row_ptrs[:, None] + start + offs_d, is_row[:, None] & (offs_d < DIM), other=0)


@triton.jit
def load_qk(operands, rows, is_row, head, SHAPE: tl.constexpr):
    """Return the Q and K [n, block_k] of a value head, with zeros for padding."""
    row_ptrs, start = operands.qkv + rows * SHAPE.channels, head // SHAPE.group * SHAPE.key_dim
    q = _load_head(row_ptrs, is_row, start, SHAPE.key_dim, SHAPE.block_k)
    return q, _load_head(row_ptrs, is_row, SHAPE.k_start + start, SHAPE.key_dim, SHAPE.block_k)


@triton.jit
def load_v(operands, rows, is_row, head, SHAPE: tl.constexpr):
    """Return a head's V [n, block_v], with zeros for padding."""
    row_ptrs, start = operands.qkv + rows * SHAPE.channels, SHAPE.v_start + head * SHAPE.value_dim
    return _load_head(row_ptrs, is_row, start, SHAPE.value_dim, SHAPE.block_v)


@triton.jit
def load_z(z_ptr, z_stride, rows, is_row, head, SHAPE: tl.constexpr):
    """Return a head's output gate [n, block_v]."""
    start = head * SHAPE.value_dim
    return _load_head(z_ptr + rows * z_stride, is_row, start, SHAPE.value_dim, SHAPE.block_v)


@triton.jit
def _invert(a, depths, dtype: tl.constexpr):
    """Return inverse(I + a), where a[i, j] is 0 unless j is an ancestor of i.

    The inverses of bands of 1, 2, 4... depths are merged, so each step is itself an inverse, with
    small entries. A series in powers of `a` would blow up when tokens repeat.
    """
    offs = tl.arange(0, a.shape[0])
    differing_bits = depths[:, None] ^ depths[None, :]
    inverse = tl.where(offs[:, None] == offs[None, :], 1, tl.where(differing_bits == 1, -a, 0))
    band, max_depth = 2, tl.max(depths)
    while band <= max_depth:
        across = tl.where((differing_bits >= band) & (differing_bits < 2 * band), -a, 0)
        rounded = inverse.to(dtype)
        left = tl.dot(rounded, across.to(dtype), input_precision=PRECISION)
        inverse = tl.dot(left.to(dtype), rounded, inverse, input_precision=PRECISION)
        band *= 2
    return inverse


@triton.jit
def solve_block(operands, rows, is_row, head, q, k, mask, depths, SHAPE: tl.constexpr):
    """Return what does not depend on the state: G, inverse(I + A) * beta, and D * (Q @ K.T)."""
    gates = rows * SHAPE.num_value_heads + head
    g = tl.load(operands.g + gates, is_row, other=0)
    beta = tl.load(operands.beta + gates, is_row, other=0)
    log_decay = tl.sum(tl.where(mask, g[None, :], 0), 1)
    decays = tl.exp(tl.where(mask, log_decay[:, None] - log_decay[None, :], -float("inf")))
    a = beta[:, None] * decays * tl.dot(k, k.T, input_precision=PRECISION)
    scores = (decays * tl.dot(q, k.T, input_precision=PRECISION)).to(k.dtype)
    # The inverse's entries are small, so float16 suits it better than bfloat16 does.
    inverse = _invert(a, depths, tl.float32 if k.dtype == tl.float32 else tl.float16)
    return log_decay, (inverse * beta[None, :]).to(k.dtype), scores


@triton.jit
def store_gated_norm(out_ptr, out, z, weights, rows, is_row, head, SHAPE: tl.constexpr):
    """Apply `gated_norm` to a head's O [n, block_v], and store its rows."""
    offs_v = tl.arange(0, SHAPE.block_v)[None, :]
    mask_v, z = offs_v < SHAPE.value_dim, z.to(tl.float32)
    out *= tl.rsqrt(tl.sum(out * out, 1) / SHAPE.value_dim + weights.eps)[:, None]
    out *= tl.load(weights.norm + offs_v, mask_v).to(tl.float32) * z * tl.sigmoid(z)
    offsets = rows[:, None] * SHAPE.v_size + head * SHAPE.value_dim + offs_v
    tl.store(out_ptr + offsets, out, is_row[:, None] & mask_v)
