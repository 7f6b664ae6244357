"""`delta_step` runs a whole layer for lone roots, and updates their recurrent states in place.

    returns   [T, num_value_heads * value_dim], undefined for padding rows

Each entry must be one token that the round is sure to commit, unless the request fails. The state
then crosses memory twice, where `delta_tree` and a replay would take it across three times. Value
heads share their inputs, so the convolution's state is still left to `commit_state`.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.delta.block import gated_norm, run_chain, store_gated_norm
from longstride_kernels.delta.conv import (
    convolve,
    delta_conv,
    l2_normalize,
    load_gates,
    load_taps,
    store_past_inputs,
)
from longstride_kernels.delta.tables import (
    DeltaInputs,
    DeltaRows,
    DeltaState,
    DeltaWeights,
    list_entries,
    load_entry,
    state_tile,
)
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import Batch


def _reference(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch, scratch_start: int
) -> Tensor:
    out = inputs.z.new_zeros(inputs.z.shape)
    delta_conv.reference(inputs, weights, state, batch, scratch_start)
    state.has_stepped.fill_(1)
    for _, entry in list_entries(batch, scratch_start):
        recurrent, row = state.recurrent[entry.future_index], entry.first_row
        root = DeltaRows(*(x[entry.first_node, None] for x in state.nodes))
        out[row] = gated_norm(run_chain(recurrent, root, state.shape)[0], inputs.z[row], weights)
        if entry.snapshot_offset == 1:
            state.recurrent[entry.snapshot] = recurrent
    return out


@triton.jit
def update_state(state, k, v, g, beta):
    """Take rows of a head's state [rows, block_k] through one token, in float32. `v` is [rows]."""
    state *= tl.exp(g)
    u = beta * (v - tl.sum(state * k[None, :], 1))
    return state + u[:, None] * k[None, :]


@triton.jit(do_not_specialize=["scratch_start"])
def _delta_step_kernel(
    out_ptr, inputs, strides, weights, state, batch, scratch_start,
    SHAPE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program runs one value head of one entry."""
    if USE_PDL:
        gdc_launch_dependents()
    head, entry = tl.program_id(0), load_entry(batch, tl.program_id(1), scratch_start)
    if entry.num_nodes == 0:
        if USE_PDL:
            gdc_wait()
        return
    offs_k, offs_v = tl.arange(0, SHAPE.block_k), tl.arange(0, SHAPE.block_v)
    ptrs, in_state = state_tile(state.recurrent, entry.future_index, head, offs_v, SHAPE)
    recurrent = tl.load(ptrs, in_state, other=0)
    q_channels = head // SHAPE.group * SHAPE.key_dim + offs_k
    v_channels = SHAPE.v_start + head * SHAPE.value_dim + offs_v
    channels = q_channels, SHAPE.k_start + q_channels, v_channels
    masks = offs_k < SHAPE.key_dim, offs_k < SHAPE.key_dim, offs_v < SHAPE.value_dim
    row, row_ptrs, taps = entry.first_row.to(tl.int64), (), ()
    for tap in tl.static_range(SHAPE.conv_width - 1):
        past_row = entry.future_index * (SHAPE.conv_width - 1) + tap
        row_ptrs += (state.conv + past_row * SHAPE.channels,)
    row_ptrs += (inputs.qkv + row * strides.qkv,)
    for part in tl.static_range(3):
        taps += (load_taps(weights, channels[part], masks[part], SHAPE),)
    if USE_PDL:  # So far it has read only what was ready before the pass began.
        gdc_wait()

    z = tl.load(inputs.z + row * strides.z + head * SHAPE.value_dim + offs_v, masks[2], other=0)
    q, q_window = convolve(row_ptrs, taps[0], channels[0], masks[0])
    k, k_window = convolve(row_ptrs, taps[1], channels[1], masks[1])
    v, v_window = convolve(row_ptrs, taps[2], channels[2], masks[2])
    g, beta = load_gates(inputs, strides, weights, row, head)
    # They are rounded as in `delta_conv`, so that the state is the same as after a replay.
    q = (l2_normalize(q) * SHAPE.key_dim**-0.5).to(z.dtype).to(tl.float32)
    k, v = l2_normalize(k).to(z.dtype).to(tl.float32), v.to(z.dtype).to(tl.float32)
    recurrent = update_state(recurrent, k, v, g, beta)
    tl.store(ptrs, recurrent, in_state)
    out, rows = tl.sum(recurrent * q[None, :], 1), row + tl.arange(0, 1)
    store_gated_norm(out_ptr, out[None, :], z[None, :], weights, rows, rows >= 0, head, SHAPE)

    if entry.snapshot_offset == 1:
        snapshot_ptrs, _ = state_tile(state.recurrent, entry.snapshot, head, offs_v, SHAPE)
        tl.store(snapshot_ptrs, recurrent, in_state)
    windows = q_window, k_window, v_window
    for part in tl.static_range(3):
        cols, mask, window = channels[part], masks[part], windows[part]
        own_input = window[SHAPE.conv_width - 1]
        tl.store(state.node_inputs + entry.first_node * SHAPE.channels + cols, own_input, mask)
        store_past_inputs(state.root_conv, entry.future_index, window, cols, mask, SHAPE)
    tl.store(state.has_stepped, 1)


def _launch(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch, scratch_start: int
) -> Tensor:
    shape, out = state.shape, inputs.z.new_empty(inputs.z.shape)
    _delta_step_kernel[(shape.num_value_heads, min(len(out), len(batch.query_lens)))](
        out, inputs, inputs.row_strides, weights, state, batch, scratch_start,
        SHAPE=shape, num_warps=8, **pdl_options(out.device),
    )  # fmt: skip
    return out


delta_step = Operation(_launch, _reference)
