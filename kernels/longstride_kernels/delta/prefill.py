"""`delta_prefill` takes each entry's state through its prefix, and computes those rows' outputs.

    out        [T, num_value_heads * value_dim] receives the rows of the prefixes
    z          [T, num_value_heads * value_dim] the output's gate
    operands   from `delta_conv`

A prefix is cut into blocks, and also where a snapshot is due. One kernel solves all blocks at once,
since that needs no state. A second then passes each head's state from block to block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.delta.block import (
    MAX_BLOCK,
    PRECISION,
    gated_norm,
    load_qk,
    load_v,
    load_z,
    run_chain,
    solve_block,
    store_gated_norm,
)
from longstride_kernels.delta.tables import (
    DeltaRows,
    DeltaState,
    DeltaWeights,
    list_entries,
    load_entry,
    state_tile,
)
from longstride_kernels.gemm.tiling import NUM_SMS
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options
from longstride_kernels.tables import Batch, find_segment


def _reference(
    out: Tensor, z: Tensor, operands: DeltaRows, weights: DeltaWeights, state: DeltaState,
    batch: Batch,
) -> None:  # fmt: skip
    for _, entry in list_entries(batch, 0):
        recurrent, start = state.recurrent[entry.future_index], entry.first_row
        for end in sorted({entry.snapshot_offset, entry.prefix_len}):
            if 0 < end <= entry.prefix_len:
                rows, start = slice(start, entry.first_row + end), entry.first_row + end
                result = run_chain(recurrent, DeltaRows(*(x[rows] for x in operands)), state.shape)
                out[rows] = gated_norm(result, z[rows], weights)
                if end == entry.snapshot_offset:
                    state.recurrent[entry.snapshot] = recurrent


@triton.jit
def _rows_before_snapshot(entry):
    """Return the length of the prefix up to its snapshot, or 0 if none is due there."""
    is_due = (entry.snapshot_offset > 0) & (entry.snapshot_offset <= entry.prefix_len)
    return tl.where(is_due, entry.snapshot_offset, 0)


@triton.jit
def _solve_blocks_kernel(
    operands, log_decay_ptr, solvers_ptr, scores_ptr, batch,
    SHAPE: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs of one value head loop over the blocks, and store `solve_block`'s results."""
    pdl_launch_and_wait(USE_PDL)
    head, offs = tl.program_id(0), tl.arange(0, BLOCK)
    entries = load_entry(batch, tl.arange(0, B), 0)
    cuts = _rows_before_snapshot(entries)
    block_counts = tl.cdiv(cuts, BLOCK) + tl.cdiv(entries.prefix_len - cuts, BLOCK)
    for item in tl.range(
        tl.program_id(1), tl.sum(block_counts), tl.num_programs(1), disable_licm=True
    ):
        index, block = find_segment(block_counts, item)
        entry = load_entry(batch, index, 0)
        start, end = block * BLOCK, _rows_before_snapshot(entry)
        if start >= end:
            start, end = end + start - tl.cdiv(end, BLOCK) * BLOCK, entry.prefix_len
        rows, is_row = (entry.first_row + start + offs).to(tl.int64), start + offs < end
        q, k = load_qk(operands, rows, is_row, head, SHAPE)
        mask, depths = offs[:, None] >= offs[None, :], offs
        log_decay, solver, scores = solve_block(
            operands, rows, is_row, head, q, k, mask, depths, SHAPE
        )
        heads = rows * SHAPE.num_value_heads + head
        tl.store(log_decay_ptr + heads, log_decay, is_row)
        tl.store(solvers_ptr + heads[:, None] * BLOCK + offs[None, :], solver, is_row[:, None])
        tl.store(scores_ptr + heads[:, None] * BLOCK + offs[None, :], scores, is_row[:, None])


@triton.jit
def _delta_prefill_kernel(
    out_ptr, z_ptr, z_stride, operands, log_decay_ptr, solvers_ptr, scores_ptr, weights,
    recurrent_ptr, batch,
    SHAPE: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr, NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs loop over work items. An item is one value head of one prefix."""
    pdl_launch_and_wait(USE_PDL)
    has_prefix = load_entry(batch, tl.arange(0, B), 0).prefix_len > 0
    item_counts = tl.where(has_prefix, SHAPE.num_value_heads, 0)
    offs, offs_v = tl.arange(0, BLOCK), tl.arange(0, SHAPE.block_v)
    for item in tl.range(
        tl.program_id(0), tl.sum(item_counts), tl.num_programs(0), disable_licm=True
    ):
        index, head = find_segment(item_counts, item)
        entry = load_entry(batch, index, 0)
        ptrs, in_state = state_tile(recurrent_ptr, entry.future_index, head, offs_v, SHAPE)
        state, cut = tl.load(ptrs, in_state, other=0), _rows_before_snapshot(entry)
        # Part 0 ends at the snapshot, if there is one, and part 1 at the root.
        for part in tl.range((cut == 0).to(tl.int32), 2, num_stages=1):
            end = entry.first_row + tl.where(part == 0, cut, entry.prefix_len)
            for start in tl.range(entry.first_row + part * cut, end, BLOCK, num_stages=NUM_STAGES):
                rows, is_row = (start + offs).to(tl.int64), start + offs < end
                q, k = load_qk(operands, rows, is_row, head, SHAPE)
                v = load_v(operands, rows, is_row, head, SHAPE)
                z = load_z(z_ptr, z_stride, rows, is_row, head, SHAPE)
                # Padding repeats the last row's decay.
                heads = tl.minimum(rows, end - 1) * SHAPE.num_value_heads + head
                log_decay = tl.load(log_decay_ptr + heads)
                last_row = tl.minimum(start + BLOCK, end) - 1
                last_log_decay = tl.load(log_decay_ptr + last_row * SHAPE.num_value_heads + head)
                pairs = heads[:, None] * BLOCK + offs[None, :]
                solver = tl.load(solvers_ptr + pairs, is_row[:, None], other=0)
                scores = tl.load(scores_ptr + pairs, is_row[:, None], other=0)
                # U and O are transposed, so that the state stays in registers as the left operand.
                decay, rounded = tl.exp(log_decay)[None, :], state.to(k.dtype)
                errors = v.T - decay * tl.dot(rounded, k.T, input_precision=PRECISION)
                out = decay * tl.dot(rounded, q.T, input_precision=PRECISION)
                u = tl.dot(errors.to(k.dtype), solver.T, input_precision=PRECISION)
                out = tl.dot(u.to(k.dtype), scores.T, out, input_precision=PRECISION)
                u *= tl.exp(last_log_decay - log_decay)[None, :]
                state *= tl.exp(last_log_decay)
                state = tl.dot(u.to(k.dtype), k, state, input_precision=PRECISION)
                store_gated_norm(out_ptr, out.T, z, weights, rows, is_row, head, SHAPE)
            destination = tl.where(part == 0, entry.snapshot, entry.future_index)
            tl.store(
                state_tile(recurrent_ptr, destination, head, offs_v, SHAPE)[0], state, in_state
            )


def _launch(
    out: Tensor, z: Tensor, operands: DeltaRows, weights: DeltaWeights, state: DeltaState,
    batch: Batch,
) -> None:  # fmt: skip
    shape, pdl = state.shape, pdl_options(out.device)
    block = MAX_BLOCK if out.element_size() == 2 else MAX_BLOCK // 4  # To fit in shared memory.
    options = {"SHAPE": shape, "B": len(batch.query_lens), "BLOCK": block, **pdl}
    solved = torch.empty_like(operands.g), *(out.new_empty(*operands.g.shape, block) for _ in "12")
    _solve_blocks_kernel[(shape.num_value_heads, triton.cdiv(len(out), block) + 1)](
        operands, *solved, batch, **options
    )
    _delta_prefill_kernel[(min(len(out) * shape.num_value_heads, NUM_SMS),)](
        out, z, z.stride(0), operands, *solved, weights, state.recurrent, batch,
        NUM_STAGES=2 if pdl["USE_PDL"] else 1, num_warps=8, **options,
    )  # fmt: skip


delta_prefill = Operation(_launch, _reference)
