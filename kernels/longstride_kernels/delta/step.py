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

from longstride_kernels.delta.conv import (
    convolve,
    delta_conv,
    head_channels,
    load_gates,
    load_taps,
    store_past_inputs,
)
from longstride_kernels.delta.gated_norm import gated_norm, load_gate, store_gated_norm
from longstride_kernels.delta.tables import (
    DeltaInputs,
    DeltaRows,
    DeltaShape,
    DeltaState,
    DeltaWeights,
    list_entries,
    load_entry,
    read_strides,
    state_tile,
)
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import Batch


def run_token(state: Tensor, token: DeltaRows, shape: DeltaShape) -> None:
    """Take `state` [..., num_value_heads, value_dim, key_dim] through one token in place."""
    _, k, v = (x[..., None] for x in shape.split_heads(token.qkv.float()))
    k = k.repeat_interleave(shape.group, -3)
    state *= token.g.exp()[..., None, None]
    state.addcmul_(token.beta[..., None, None] * (v - state @ k), k.mT)


def _reference(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch, scratch_start: int
) -> Tensor:
    shape, out = state.shape, inputs.z.new_zeros(inputs.z.shape)
    delta_conv.reference(inputs, weights, state, batch, scratch_start)
    state.has_stepped.fill_(1)
    for _, entry in list_entries(batch, scratch_start):
        recurrent, row = state.recurrent[entry.future_index], entry.first_row
        root = DeltaRows(*(x[entry.first_node] for x in state.nodes))
        run_token(recurrent, root, shape)
        q = shape.split_heads(root.qkv.float())[0].repeat_interleave(shape.group, 0)
        out[row] = gated_norm((recurrent @ q[..., None])[..., 0], inputs.z[row], weights)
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
    # q, k and v are convolved as the rows of one tile, so that no two threads do the same work.
    parts = tl.arange(0, 4)[:, None]
    heads = tl.where(parts < 2, parts * SHAPE.num_key_heads + head // SHAPE.group, SHAPE.num_heads)
    heads = tl.where(parts == 2, 2 * SHAPE.num_key_heads + head, heads)
    channels, mask = head_channels(heads, SHAPE)
    row = entry.first_row.to(tl.int64)
    row_ptrs = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(tl.constexpr(SHAPE.conv_width - 1)):
        past_row = entry.future_index * (SHAPE.conv_width - 1) + tap
        row_ptrs += (state.conv + past_row * SHAPE.channels,)
    row_ptrs += (inputs.qkv + row * strides.qkv,)
    taps = load_taps(weights, strides, channels, mask, SHAPE)
    if USE_PDL:  # So far it has read only what was ready before the pass began.
        gdc_wait()

    rows = row + tl.arange(0, 1)
    gate = load_gate(inputs.z, strides.z, weights, rows, rows >= 0, head, SHAPE)
    g, beta = load_gates(inputs, strides, weights, row, head)
    qkv, window = convolve(row_ptrs, taps, heads, SHAPE)
    qkv = qkv.to(tl.float32).ravel()
    q, k = tl.gather(qkv, offs_k, 0), tl.gather(qkv, SHAPE.block_d + offs_k, 0)
    recurrent = update_state(recurrent, k, tl.gather(qkv, 2 * SHAPE.block_d + offs_v, 0), g, beta)
    tl.store(ptrs, recurrent, in_state)
    out = tl.sum(recurrent * q[None, :], 1)[None, :]
    store_gated_norm(out_ptr, out, gate, weights.eps, rows, rows >= 0, head, SHAPE)

    if entry.snapshot_offset == 1:
        snapshot_ptrs, _ = state_tile(state.recurrent, entry.snapshot, head, offs_v, SHAPE)
        tl.store(snapshot_ptrs, recurrent, in_state)
    own_input = window[SHAPE.conv_width - 1]
    tl.store(state.node_inputs + entry.first_node * SHAPE.channels + channels, own_input, mask)
    store_past_inputs(state.root_conv, entry.future_index, window, channels, mask, SHAPE)
    tl.store(state.has_stepped, 1)


def _launch(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch, scratch_start: int
) -> Tensor:
    shape, out = state.shape, inputs.z.new_empty(inputs.z.shape)
    _delta_step_kernel[(shape.num_value_heads, min(len(out), len(batch.query_lens)))](
        out, inputs, read_strides(inputs, weights), weights, state, batch, scratch_start,
        SHAPE=shape, num_warps=16 if len(out) <= 2 else 8, maxnreg=128, **pdl_options(out.device),
    )  # fmt: skip
    return out


delta_step = Operation(_launch, _reference)
