"""The layer's last step: an RMSNorm over each head of the output, times silu(z)."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.delta.tables import DeltaWeights, load_rows
from longstride_kernels.pdl import pdl_launch_and_wait


def gated_norm(out: Tensor, z: Tensor, weights: DeltaWeights) -> Tensor:
    """Take `out` [..., num_value_heads, value_dim] in float32, and return it shaped like `z`."""
    normed = torch.rms_norm(out, out.shape[-1:], weights.norm.float(), weights.eps)
    return (normed.flatten(-2) * F.silu(z.float())).to(z.dtype)


@triton.jit
def load_gate(z_ptr, z_stride, weights, rows, is_row, head, SHAPE: tl.constexpr):
    """Return one head's silu(z) times the norm's weight, [rows, block_v]."""
    offs_v = tl.arange(0, SHAPE.block_v)[None, :]
    weight = tl.load(weights.norm + offs_v, offs_v < SHAPE.value_dim, other=0)
    z_ptrs = z_ptr + rows * z_stride + head * SHAPE.value_dim
    z = load_rows(z_ptrs, is_row, SHAPE.value_dim, SHAPE.block_v).to(tl.float32)
    return z * tl.sigmoid(z) * weight


@triton.jit
def store_gated_norm(out_ptr, out, gate, eps, rows, is_row, head, SHAPE: tl.constexpr):
    """Normalize one head's `out` [rows, block_v], and store it times `load_gate`'s result."""
    offs_v = tl.arange(0, SHAPE.block_v)[None, :]
    out *= tl.rsqrt(tl.sum(out * out, 1) / SHAPE.value_dim + eps)[:, None] * gate
    offsets = rows[:, None] * SHAPE.v_size + head * SHAPE.value_dim + offs_v
    tl.store(out_ptr + offsets, out, is_row[:, None] & (offs_v < SHAPE.value_dim))


@triton.jit(do_not_specialize=["num_rows"])
def gated_norm_kernel(
    out_ptr, z_ptr, z_stride, weights, num_rows,
    SHAPE: tl.constexpr, BLOCK_M: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program finishes BLOCK_M rows of one head of `out` in place."""
    pdl_launch_and_wait(USE_PDL)
    head, rows = tl.program_id(0), tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_row, raw_ptrs = rows < num_rows, out_ptr + rows * SHAPE.v_size + head * SHAPE.value_dim
    raw = load_rows(raw_ptrs, is_row, SHAPE.value_dim, SHAPE.block_v).to(tl.float32)
    gate = load_gate(z_ptr, z_stride, weights, rows, is_row, head, SHAPE)
    store_gated_norm(out_ptr, raw, gate, weights.eps, rows, is_row, head, SHAPE)
