"""Merges the partial results of the tiles that `paged_attention` split over their keys.

partial_out  [num_partials, head_dim] each split's normalized output
partial_lse  [num_partials] each split's log-sum-exp, in base 2
split_info   [T, num_heads] the query's first partial result, packed with its number of splits.
             Its other results follow at a stride of `block_m`. The integer before this array
             counts the rows that are not padding.
gate, out    [T, num_heads, head_dim]; a query with one split is left as it is
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options

# An index and a number of splits share one integer: index * PACK + num_splits.
PACK = tl.constexpr(128)


@triton.jit
def _merge_attention_splits_kernel(
    gate_ptr, out_ptr, partial_out_ptr, partial_lse_ptr, split_info_ptr,
    HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program merges the splits of one head of one row, BLOCK_S splits at a time."""
    pdl_launch_and_wait(USE_PDL)
    row = tl.program_id(1)
    query = row * tl.num_programs(0) + tl.program_id(0)
    packed, num_rows = tl.load(split_info_ptr + query), tl.load(split_info_ptr - 1)
    first, num_splits = packed // PACK, packed % PACK
    if (num_splits > 1) & (row < num_rows):
        offs_d = tl.arange(0, BLOCK_D)
        if gate_ptr is not None:
            gate = tl.load(gate_ptr + query * HEAD_DIM + offs_d, offs_d < HEAD_DIM, other=0)
        m_i, l_i, acc = -1e30, 0.0, tl.zeros([BLOCK_D], tl.float32)
        for start in range(0, num_splits, BLOCK_S):
            # Scalar pointers plus constant offsets need no arithmetic for each split.
            partial = (first + start * BLOCK_M).to(tl.int64)
            offs_s = tl.arange(0, BLOCK_S)[:, None]
            mask_s = offs_s < num_splits - start
            lse = tl.load(partial_lse_ptr + partial + offs_s * BLOCK_M, mask_s, other=-float("inf"))
            split_ptrs = partial_out_ptr + partial * HEAD_DIM
            split_ptrs += offs_s * (BLOCK_M * HEAD_DIM) + offs_d
            partial_out = tl.load(split_ptrs, mask_s & (offs_d < HEAD_DIM), other=0)
            m_ij = tl.maximum(m_i, tl.max(lse))
            p, alpha = tl.exp2(lse - m_ij), tl.exp2(m_i - m_ij)
            acc = acc * alpha + tl.sum(partial_out.to(tl.float32) * p, 0)
            m_i, l_i = m_ij, l_i * alpha + tl.sum(p)
        if gate_ptr is not None:
            acc *= gate.to(tl.float32)
        tl.store(out_ptr + query * HEAD_DIM + offs_d, acc / l_i, offs_d < HEAD_DIM)


def merge_splits(
    gate: Tensor | None, out: Tensor, partial_out: Tensor, partial_lse: Tensor, split_info: Tensor,
    block_m: int, block_d: int, usual_splits: int,
) -> None:  # fmt: skip
    """Write `out`. A query with more than `usual_splits` splits only takes longer."""
    num_tokens, num_heads, head_dim = out.shape
    block_s = min(triton.next_power_of_2(usual_splits), 16)
    _merge_attention_splits_kernel[(num_heads, num_tokens)](
        gate, out, partial_out, partial_lse, split_info,
        HEAD_DIM=head_dim, BLOCK_M=block_m, BLOCK_D=block_d, BLOCK_S=block_s,
        num_warps=1, **pdl_options(out.device),
    )  # fmt: skip
