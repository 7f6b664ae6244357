"""`combine` sums each token's parts: its experts' outputs, or the partial sums of a split-K GEMM.

    parts         [T, num_parts, hidden] contiguous
    weights       [T, num_parts] float32, or None for a plain sum
    renormalize   first scales each token's weights to sum to 1
    shared_gate   gives the weight of the last part, for which `weights` then has no column
    returns       [T, hidden] in `dtype`

Norms and RoPE need no such launch for a `SplitK`: they add its partial sums with `load_split_k`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options


class SplitK(NamedTuple):
    """The output of a split-K GEMM before its reduction, which is left to the next kernel.

    Partial sums in 16 bits lose about as much as rounding their total would.
    """

    values: Tensor  # [..., split_k, out_features]


GemmOutput = Tensor | SplitK


class SharedGate(NamedTuple):
    """A shared expert's output has the weight sigmoid(x @ weight.T), which is not renormalized."""

    x: Tensor  # [T, hidden] contiguous
    weight: Tensor  # [1, hidden]


def _reference(
    parts: Tensor, dtype: torch.dtype, weights: Tensor | None = None, renormalize: bool = False,
    shared_gate: SharedGate | None = None,
) -> Tensor:  # fmt: skip
    if weights is not None:
        if renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        if shared_gate is not None:
            logits = F.linear(shared_gate.x.float(), shared_gate.weight.float())
            weights = torch.cat([weights, logits.sigmoid()], 1)
        parts = parts * weights[:, :, None]
    return parts.sum(1).to(dtype)


@triton.jit
def _combine_kernel(
    parts_ptr, weights_ptr, shared_gate, out_ptr,
    NUM_PARTS: tl.constexpr, HIDDEN: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_HIDDEN: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    NUM_WEIGHTS: tl.constexpr = NUM_PARTS if shared_gate is None else NUM_PARTS - 1
    pdl_launch_and_wait(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    part_ptrs = parts_ptr + row * NUM_PARTS * HIDDEN + cols
    acc, weight_sum = tl.zeros([BLOCK_SIZE], tl.float32), 0.0
    for part in tl.static_range(NUM_WEIGHTS):
        x = tl.load(part_ptrs + part * HIDDEN, cols < HIDDEN)
        weight = 1.0 if weights_ptr is None else tl.load(weights_ptr + row * NUM_WEIGHTS + part)
        acc += x.to(tl.float32) * weight
        weight_sum += weight
    if RENORMALIZE:
        acc /= weight_sum
    if shared_gate is not None:
        shared = tl.load(part_ptrs + NUM_WEIGHTS * HIDDEN, cols < HIDDEN).to(tl.float32)
        offs_h = tl.arange(0, BLOCK_HIDDEN)
        gate_x = tl.load(shared_gate.x + row * HIDDEN + offs_h, offs_h < HIDDEN, other=0)
        gate_weight = tl.load(shared_gate.weight + offs_h, offs_h < HIDDEN, other=0)
        acc += shared * tl.sigmoid(tl.sum(gate_x.to(tl.float32) * gate_weight.to(tl.float32)))
    tl.store(out_ptr + row * HIDDEN + cols, acc, cols < HIDDEN)


def _launch(
    parts: Tensor, dtype: torch.dtype, weights: Tensor | None = None, renormalize: bool = False,
    shared_gate: SharedGate | None = None,
) -> Tensor:  # fmt: skip
    num_tokens, num_parts, hidden = parts.shape
    block_size = 1024
    out = parts.new_empty(num_tokens, hidden, dtype=dtype)
    _combine_kernel[(num_tokens, triton.cdiv(hidden, block_size))](
        parts, weights, shared_gate, out, NUM_PARTS=num_parts, HIDDEN=hidden,
        RENORMALIZE=renormalize, BLOCK_SIZE=block_size, BLOCK_HIDDEN=triton.next_power_of_2(hidden),
        **pdl_options(out.device),
    )  # fmt: skip
    return out


combine = Operation(_launch, _reference)


def reduce_split_k(x: GemmOutput) -> Tensor:
    """Return a GEMM's output as a plain tensor [..., out_features]."""
    if isinstance(x, Tensor):
        return x
    return combine(x.values.flatten(0, -3), x.values.dtype).view(*x.values.shape[:-2], -1)


def unpack_split_k(x: GemmOutput) -> tuple[Tensor, int]:
    """Return (contiguous values, split_k) for `load_split_k`. A plain tensor is a single split."""
    return (x.contiguous(), 1) if isinstance(x, Tensor) else (x.values, x.values.shape[-2])


@triton.jit
def load_split_k(x_ptr, row, cols, mask, SPLIT_K: tl.constexpr, NUM_COLS: tl.constexpr):
    """Load `cols` of one row of x [T, SPLIT_K, NUM_COLS], summed over the splits in float32."""
    ptrs = x_ptr + row * SPLIT_K * NUM_COLS + cols
    acc = tl.load(ptrs, mask=mask, other=0).to(tl.float32)
    for split in tl.static_range(1, SPLIT_K):
        acc += tl.load(ptrs + split * NUM_COLS, mask=mask, other=0).to(tl.float32)
    return acc
