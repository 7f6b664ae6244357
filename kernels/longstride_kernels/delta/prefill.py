"""`delta_prefill` takes each entry's state through its prefix, and computes those rows' outputs.

    z          [T, num_value_heads * value_dim] the output's gate
    operands   from `delta_conv`
    returns    shaped like `z`, and defined only for the rows of prefixes

A prefix is cut into blocks, and also where a snapshot is due. For one head and one block, with the
tokens as rows, let G = cumsum(g), and D[i, j] = exp(G[i] - G[j]) for j <= i and otherwise 0:

    A = beta * D * (K @ K.T), without its diagonal
    U = inverse(I + A) @ (beta * (V - exp(G) * K @ S.T))
    O = exp(G) * Q @ S.T + (D * (Q @ K.T)) @ U
    S = exp(G[-1]) * S + (D[-1] * U.T) @ K

One kernel computes the square matrices of all blocks at once, since they need no state. A second
passes the state from block to block, and a third applies the gated norm.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.delta.gated_norm import gated_norm, gated_norm_kernel
from longstride_kernels.delta.tables import (
    PRECISION,
    DeltaRows,
    DeltaShape,
    DeltaState,
    DeltaWeights,
    list_entries,
    load_entry,
    load_rows,
    qkv_channels,
    state_tile,
)
from longstride_kernels.gemm.tiling import NUM_SMS
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options
from longstride_kernels.tables import Batch, find_segment

_BLOCK = 64  # tokens


class _Solved(NamedTuple):
    """The factors of each block that do not depend on the state."""

    decay: Tensor  # [blocks, num_value_heads, block] exp(G); padding repeats the last row's
    decay_to_end: Tensor  # [blocks, num_value_heads, block] D[-1]
    solver: Tensor  # [T, num_value_heads, block] inverse(I + A), with its columns times beta
    scores: Tensor  # [T, num_value_heads, block] D * (Q @ K.T)


def run_sequence(state: Tensor, rows: DeltaRows, shape: DeltaShape) -> Tensor:
    """Take `state` [..., num_value_heads, value_dim, key_dim] through `rows` [..., n, ...].

    It changes in place. Return O [..., n, num_value_heads, value_dim].
    """
    outputs = []
    for qkv, g, beta in zip(*(x.split(_BLOCK, -2) for x in rows), strict=True):
        q, k, v = (x.transpose(-2, -3) for x in shape.split_heads(qkv.float()))
        q, k = (x.repeat_interleave(shape.group, -3) for x in (q, k))
        beta, log_decay = beta.mT[..., None], g.mT.cumsum(-1)[..., None]
        decay, decays = log_decay.exp(), (log_decay - log_decay.mT).exp().tril()
        errors = beta * (v - decay * k @ state.mT)
        a = beta * decays * (k @ k.mT)
        u = torch.linalg.solve_triangular(a, errors, upper=False, unitriangular=True)
        outputs.append(decay * q @ state.mT + (decays * (q @ k.mT)) @ u)
        state.mul_(decay[..., -1:, :]).add_((decays[..., -1:, :] * u.mT) @ k)
    return torch.cat(outputs, -2).transpose(-2, -3)


def _reference(
    z: Tensor, operands: DeltaRows, weights: DeltaWeights, state: DeltaState, batch: Batch
) -> Tensor:
    out = z.new_zeros(z.shape)
    for _, entry in list_entries(batch, 0):
        recurrent, start = state.recurrent[entry.future_index], entry.first_row
        for end in sorted({entry.snapshot_offset, entry.prefix_len}):
            if 0 < end <= entry.prefix_len:
                rows, start = slice(start, entry.first_row + end), entry.first_row + end
                own = DeltaRows(*(x[rows] for x in operands))
                out[rows] = gated_norm(run_sequence(recurrent, own, state.shape), z[rows], weights)
                if end == entry.snapshot_offset:
                    state.recurrent[entry.snapshot] = recurrent
    return out


@triton.jit
def _rows_before_snapshot(entry):
    """Return the length of the prefix up to its snapshot, or 0 if none is due there."""
    is_due = (entry.snapshot_offset > 0) & (entry.snapshot_offset <= entry.prefix_len)
    return tl.where(is_due, entry.snapshot_offset, 0)


@triton.jit
def _count_blocks(batch, B: tl.constexpr, BLOCK: tl.constexpr):
    """Return the blocks of each entry's prefix, [B]."""
    entries = load_entry(batch, tl.arange(0, B), 0)
    cuts = _rows_before_snapshot(entries)
    return tl.cdiv(cuts, BLOCK) + tl.cdiv(entries.prefix_len - cuts, BLOCK)


@triton.jit
def _row_ptrs(ptr, first_row, ROW_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    return ptr + tl.cast(first_row, tl.int64) * ROW_SIZE + tl.arange(0, BLOCK) * ROW_SIZE


@triton.jit
def _square_ptrs(ptr, first_row, head, BLOCK: tl.constexpr, SHAPE: tl.constexpr):
    """Return pointers to one block's square matrix, in a tensor [T, num_value_heads, BLOCK]."""
    row_ptrs = _row_ptrs(ptr + head * BLOCK, first_row, SHAPE.num_value_heads * BLOCK, BLOCK)
    return row_ptrs[:, None] + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _invert(minus_a):
    """Return inverse(I + A), given -A. Only its part below the diagonal is read.

    The inverses of the diagonal blocks of 2, 4, 8... rows are merged, so each step is itself an
    inverse, with small entries. A series in powers of A would blow up when tokens repeat.
    """
    rows, cols = tl.arange(0, minus_a.shape[0])[:, None], tl.arange(0, minus_a.shape[0])[None, :]
    inverse = tl.where((rows % 2 == 1) & (cols == rows - 1), minus_a, rows == cols).to(tl.float32)
    for level in tl.static_range(1, 6):
        if 2**level < minus_a.shape[0]:
            is_across = ((rows >> level) % 2 == 1) & (cols >> level == (rows >> level) - 1)
            rounded = inverse.to(minus_a.dtype)
            left = tl.dot(rounded, tl.where(is_across, minus_a, 0), input_precision=PRECISION)
            inverse = tl.dot(left.to(minus_a.dtype), rounded, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _solve_blocks_kernel(
    operands, solved, batch,
    SHAPE: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs of one value head loop over the blocks, and fill `solved`."""
    pdl_launch_and_wait(USE_PDL)
    head, offs = tl.program_id(0), tl.arange(0, BLOCK)
    q_start, k_start, _ = qkv_channels(head, SHAPE)
    block_counts = _count_blocks(batch, B, BLOCK)
    num_items = tl.sum(block_counts)
    for item in tl.range(tl.program_id(1), num_items, tl.num_programs(1), disable_licm=True):
        index, block = find_segment(block_counts, item)
        entry = load_entry(batch, index, 0)
        start, end = block * BLOCK, _rows_before_snapshot(entry)
        if start >= end:
            start, end = end + start - tl.cdiv(end, BLOCK) * BLOCK, entry.prefix_len
        first_row, is_row = entry.first_row + start, offs < end - start
        qkv_ptrs = _row_ptrs(operands.qkv, first_row, SHAPE.channels, BLOCK)
        q = load_rows(qkv_ptrs + q_start, is_row, SHAPE.key_dim, SHAPE.block_k)
        k = load_rows(qkv_ptrs + k_start, is_row, SHAPE.key_dim, SHAPE.block_k)
        gates = (first_row + offs) * SHAPE.num_value_heads + head
        beta = tl.load(operands.beta + gates, is_row, other=0)
        g = tl.load(operands.g + gates, is_row, other=0)
        log_decay = tl.cumsum(g)
        vector = (item * SHAPE.num_value_heads + head) * BLOCK
        tl.store(solved.decay + vector + offs, tl.exp(log_decay))
        tl.store(solved.decay_to_end + vector + offs, tl.exp(tl.min(log_decay) - log_decay))

        is_causal = offs[:, None] >= offs[None, :]
        decays = tl.where(is_causal, tl.exp(log_decay[:, None] - log_decay[None, :]), 0)
        scores = decays * tl.dot(q, k.T, input_precision=PRECISION)
        scores_ptrs = _square_ptrs(solved.scores, first_row, head, BLOCK, SHAPE)
        tl.store(scores_ptrs, scores, is_row[:, None])
        minus_a = -beta[:, None] * decays * tl.dot(k, k.T, input_precision=PRECISION)
        # The inverse's entries are small, so float16 suits it better than bfloat16 does.
        inverse = _invert(minus_a if k.dtype == tl.float32 else minus_a.to(tl.float16))
        solver_ptrs = _square_ptrs(solved.solver, first_row, head, BLOCK, SHAPE)
        tl.store(solver_ptrs, inverse * beta[None, :], is_row[:, None])


@triton.jit
def _pass_state_kernel(
    out_ptr, qkv_ptr, solved, recurrent_ptr, batch,
    SHAPE: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr, BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs of BLOCK_V rows of the states loop over the value heads of all prefixes.

    U and O are transposed, so that the state stays in registers as each product's left operand.
    """
    pdl_launch_and_wait(USE_PDL)
    block_counts = _count_blocks(batch, B, BLOCK)
    item_counts = tl.where(block_counts > 0, SHAPE.num_value_heads, 0)
    num_items, offs = tl.sum(item_counts), tl.arange(0, BLOCK)
    start_v, offs_v = tl.program_id(0) * BLOCK_V, tl.arange(0, BLOCK_V)
    cols = start_v + offs_v[None, :]
    in_v = cols < SHAPE.value_dim
    for item in tl.range(tl.program_id(1), num_items, tl.num_programs(1), disable_licm=True):
        index, head = find_segment(item_counts, item)
        entry = load_entry(batch, index, 0)
        q_start, k_start, v_start = qkv_channels(head, SHAPE)
        ptrs, in_state = state_tile(recurrent_ptr, entry.future_index, head, offs_v, SHAPE, start_v)
        state, cut = tl.load(ptrs, in_state, other=0), _rows_before_snapshot(entry)
        block = tl.sum(tl.where(tl.arange(0, B) < index, block_counts, 0))
        # Part 0 ends at the snapshot, if there is one, and part 1 at the root.
        for part in tl.range((cut == 0).to(tl.int32), 2, disable_licm=True):
            start = entry.first_row + part * cut
            end = entry.first_row + tl.where(part == 0, cut, entry.prefix_len)
            for step in tl.range(tl.cdiv(end - start, BLOCK), num_stages=NUM_STAGES):
                row = start + step * BLOCK
                is_row, qkv_ptrs = offs < end - row, _row_ptrs(qkv_ptr, row, SHAPE.channels, BLOCK)
                q = load_rows(qkv_ptrs + q_start, is_row, SHAPE.key_dim, SHAPE.block_k)
                k = load_rows(qkv_ptrs + k_start, is_row, SHAPE.key_dim, SHAPE.block_k)
                v = tl.load(qkv_ptrs[:, None] + v_start + cols, is_row[:, None] & in_v, other=0)
                solver_ptrs = _square_ptrs(solved.solver, row, head, BLOCK, SHAPE)
                solver = tl.load(solver_ptrs, is_row[:, None], other=0)
                scores_ptrs = _square_ptrs(solved.scores, row, head, BLOCK, SHAPE)
                scores = tl.load(scores_ptrs, is_row[:, None], other=0)
                vector = ((block + step) * SHAPE.num_value_heads + head) * BLOCK
                decay = tl.load(solved.decay + vector + offs)[None, :]
                decay_to_end = tl.load(solved.decay_to_end + vector + offs)[None, :]
                last_decay = tl.load(solved.decay + vector + BLOCK - 1)

                rounded = state.to(k.dtype)
                recalled = tl.dot(rounded, k.T, input_precision=PRECISION)
                out = tl.dot(rounded, q.T, input_precision=PRECISION)
                u = tl.dot(v.T, solver.T, input_precision=PRECISION)
                u = tl.dot((recalled * -decay).to(k.dtype), solver.T, u, input_precision=PRECISION)
                out = tl.dot(u.to(k.dtype), scores.T, out * decay, input_precision=PRECISION)
                u *= decay_to_end
                state = tl.dot(u.to(k.dtype), k, state * last_decay, input_precision=PRECISION)
                out_ptrs = _row_ptrs(out_ptr + head * SHAPE.value_dim, row, SHAPE.v_size, BLOCK)
                tl.store(out_ptrs[:, None] + cols, out.T, is_row[:, None] & in_v)
            block += tl.cdiv(end - start, BLOCK)
            destination = tl.where(part == 0, entry.snapshot, entry.future_index)
            ptrs, _ = state_tile(recurrent_ptr, destination, head, offs_v, SHAPE, start_v)
            tl.store(ptrs, state, in_state)


def _launch(
    z: Tensor, operands: DeltaRows, weights: DeltaWeights, state: DeltaState, batch: Batch
) -> Tensor:
    shape, pdl, out = state.shape, pdl_options(z.device), z.new_empty(z.shape)
    num_tokens, num_heads = operands.g.shape
    block = _BLOCK if z.element_size() == 2 else 16  # So that float32 fits in shared memory.
    block_v = min(shape.block_v, 64)
    options = {"SHAPE": shape, "B": len(batch.query_lens), "BLOCK": block, **pdl}
    max_blocks = num_tokens // block + 2 * len(batch.query_lens)  # Two of an entry may be partial.
    solved = _Solved(
        *(operands.g.new_empty(max_blocks, num_heads, block) for _ in range(2)),
        *(z.new_empty(num_tokens, num_heads, block) for _ in range(2)),
    )
    _solve_blocks_kernel[(num_heads, triton.cdiv(num_tokens, block) + 1)](
        operands, solved, batch, num_stages=1, maxnreg=168, **options
    )
    num_slices = triton.cdiv(shape.value_dim, block_v)
    _pass_state_kernel[(num_slices, NUM_SMS // num_slices)](
        out, operands.qkv, solved, state.recurrent, batch,
        BLOCK_V=block_v, NUM_STAGES=3 if pdl["USE_PDL"] else 1, **options,
    )  # fmt: skip
    gated_norm_kernel[(num_heads, triton.cdiv(num_tokens, 16))](
        out, z, z.stride(0), weights, num_tokens, SHAPE=shape, BLOCK_M=16, **pdl
    )
    return out


delta_prefill = Operation(_launch, _reference)
