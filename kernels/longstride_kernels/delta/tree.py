"""`delta_tree` computes the output of every node of each tree, and changes no state.

    out             [T, num_value_heads * value_dim] receives the rows of the nodes
    z               [T, num_value_heads * value_dim] the output's gate
    max_nodes       bounds every tree: 16, 32 or 64
    after_prefill   whether `delta_prefill` has just written the states

It reads the operands that `delta_conv` left in `DeltaState.nodes`. block.py has the maths.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.delta.block import (
    PRECISION,
    gated_norm,
    load_qk,
    load_v,
    load_z,
    run_block,
    solve_block,
    store_gated_norm,
)
from longstride_kernels.delta.tables import (
    DeltaRows,
    DeltaState,
    DeltaWeights,
    count_entries,
    list_entries,
    load_entry,
    state_tile,
)
from longstride_kernels.gemm.tiling import NUM_SMS
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import Batch


def _reference(
    out: Tensor, z: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch,
    scratch_start: int, max_nodes: int, after_prefill: bool,
) -> None:  # fmt: skip
    for index, entry in list_entries(batch, scratch_start):
        num_nodes, root = entry.num_nodes, entry.first_row + entry.prefix_len
        assert num_nodes <= max_nodes
        mask = torch.ones(num_nodes, num_nodes, dtype=torch.bool)
        mask[:, 1:] = batch.mask[index, :num_nodes, : num_nodes - 1] > 0
        nodes = DeltaRows(*(x.narrow(0, entry.first_node, num_nodes) for x in state.nodes))
        result, _, _ = run_block(state.recurrent[entry.future_index], nodes, mask, state.shape)
        out[root : root + num_nodes] = gated_norm(result, z[root : root + num_nodes], weights)


@triton.jit(do_not_specialize=["scratch_start", "mask_stride_b", "mask_stride_m"])
def _delta_tree_kernel(
    out_ptr, z_ptr, z_stride, weights, state, batch, scratch_start, mask_stride_b, mask_stride_m,
    SHAPE: tl.constexpr, B: tl.constexpr, N: tl.constexpr, AFTER_PREFILL: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs loop over work items. An item is one value head of one tree."""
    if USE_PDL:
        gdc_launch_dependents()
        if AFTER_PREFILL:
            gdc_wait()
    num_items, nodes = count_entries(batch, B) * SHAPE.num_value_heads, tl.arange(0, N)
    for item in tl.range(tl.program_id(0), num_items, tl.num_programs(0), disable_licm=True):
        index, head = item // SHAPE.num_value_heads, item % SHAPE.num_value_heads
        entry = load_entry(batch, index, scratch_start)
        if entry.num_nodes > 0:
            offs_v = tl.arange(0, SHAPE.block_v)
            ptrs, in_state = state_tile(state.recurrent, entry.future_index, head, offs_v, SHAPE)
            recurrent = tl.load(ptrs, in_state, other=0).to(out_ptr.dtype.element_ty)
            is_node, is_root = nodes < entry.num_nodes, (nodes == 0)[None, :]
            mask_ptrs = batch.mask + index * mask_stride_b + nodes[:, None] * mask_stride_m
            is_pair = is_node[:, None] & is_node[None, :]
            distances = tl.load(mask_ptrs + nodes[None, :] - 1, is_pair & ~is_root, other=0)
            mask = is_root | (distances > 0)
            depths = tl.sum((distances > 0).to(tl.int32), 1)
            if USE_PDL:  # So far it has read only what was ready before the pass began.
                gdc_wait()

            saved = entry.first_node + nodes
            rows = (entry.first_row + entry.prefix_len + nodes).to(tl.int64)
            q, k = load_qk(state.nodes, saved, is_node, head, SHAPE)
            v = load_v(state.nodes, saved, is_node, head, SHAPE)
            log_decay, solver, scores = solve_block(
                state.nodes, saved, is_node, head, q, k, mask, depths, SHAPE
            )
            z = load_z(z_ptr, z_stride, rows, is_node, head, SHAPE)
            decay = tl.exp(log_decay)[:, None]
            errors = v - decay * tl.dot(k, recurrent.T, input_precision=PRECISION)
            u = tl.dot(solver, errors.to(k.dtype), input_precision=PRECISION).to(k.dtype)
            out = decay * tl.dot(q, recurrent.T, input_precision=PRECISION)
            out = tl.dot(scores, u, out, input_precision=PRECISION)
            store_gated_norm(out_ptr, out, z, weights, rows, is_node, head, SHAPE)
    if USE_PDL:
        gdc_wait()


def _launch_config(max_nodes: int) -> tuple[int, int, int]:
    """Return a program's warps, the registers of each thread, and the programs that an SM holds."""
    return (4, 168, 3) if max_nodes <= 16 else (4, 255, 2)


def _launch(
    out: Tensor, z: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch,
    scratch_start: int, max_nodes: int, after_prefill: bool,
) -> None:  # fmt: skip
    shape, (num_warps, max_registers, programs_per_sm) = state.shape, _launch_config(max_nodes)
    num_programs = min(len(out) * shape.num_value_heads, programs_per_sm * NUM_SMS)
    _delta_tree_kernel[(num_programs,)](
        out, z, z.stride(0), weights, state, batch, scratch_start,
        batch.mask.stride(0), batch.mask.stride(1),
        SHAPE=shape, B=len(batch.query_lens), N=max_nodes, AFTER_PREFILL=after_prefill,
        num_warps=num_warps, maxnreg=max_registers, **pdl_options(out.device),
    )  # fmt: skip


delta_tree = Operation(_launch, _reference)
