"""`commit_state` takes every layer's states through the nodes that a round accepted.

    state   of all layers, stacked
    paths   [B, MAX_RUN] each entry's accepted nodes, as `accept` wrote them

It replays the plain recurrence in float32 from the saved k, v, g and beta, so that the rounding in
`delta_tree` never reaches a state. It also stores a snapshot that is due after one of those nodes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.delta.conv import store_past_inputs
from longstride_kernels.delta.step import run_token, update_state
from longstride_kernels.delta.tables import (
    DeltaRows,
    DeltaState,
    count_entries,
    list_entries,
    load_entry,
    qkv_channels,
    state_tile,
)
from longstride_kernels.operation import Operation
from longstride_kernels.tables import Accepted, Batch


def _reference(
    state: DeltaState, batch: Batch, accepted: Accepted, paths: Tensor, scratch_start: int
) -> None:
    shape, has_stepped = state.shape, bool(state.has_stepped)
    for index, entry in list_entries(batch, scratch_start):
        if (path_len := int(accepted.num_committed[index]) - entry.prefix_len) < 0:
            continue
        recurrent, conv = (x[:, entry.future_index] for x in (state.recurrent, state.conv))
        conv.copy_(state.root_conv[:, entry.future_index])
        for step in range(path_len):
            node = entry.first_node + (int(paths[index, step]) if step else 0)
            conv.copy_(torch.cat([conv[:, 1:], state.node_inputs[:, node, None]], 1))
            if not has_stepped:
                run_token(recurrent, DeltaRows(*(x[:, node] for x in state.nodes)), shape)
            if entry.snapshot_offset == entry.prefix_len + step + 1:
                state.recurrent[:, entry.snapshot], state.conv[:, entry.snapshot] = recurrent, conv


@triton.jit
def _load_node(entry, path_ptr, step):
    """Return the scratch row of a step of the path. A chunk that emits nothing has only a root."""
    return entry.first_node + tl.load(path_ptr + step, step > 0, other=0)


@triton.jit(do_not_specialize=["scratch_start", "num_states", "max_nodes"])
def _replay_kernel(
    state, batch, accepted, paths_ptr, scratch_start, num_states, max_nodes,
    SHAPE: tl.constexpr, B: tl.constexpr, MAX_RUN: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Each program replays every entry's path on BLOCK_V rows of one head of one layer."""
    if tl.load(state.has_stepped):
        return
    head, layer = tl.program_id(1), tl.program_id(2).to(tl.int64)
    offs_k, offs_v = tl.arange(0, SHAPE.block_k), tl.arange(0, BLOCK_V)
    start_v = tl.program_id(0) * BLOCK_V
    mask_k, mask_v = offs_k < SHAPE.key_dim, start_v + offs_v < SHAPE.value_dim
    first_state = layer * num_states
    k_start, v_start = qkv_channels(head, SHAPE)[1:]
    for index in tl.range(count_entries(batch, B), disable_licm=True):
        entry = load_entry(batch, index, scratch_start)
        path_len = tl.load(accepted.num_committed + index) - entry.prefix_len
        if (entry.num_nodes > 0) & (path_len > 0):
            own, snapshot = first_state + entry.future_index, first_state + entry.snapshot
            ptrs, mask = state_tile(state.recurrent, own, head, offs_v, SHAPE, start_v)
            copy_ptrs, _ = state_tile(state.recurrent, snapshot, head, offs_v, SHAPE, start_v)
            recurrent = tl.load(ptrs, mask, other=0)
            for step in range(path_len):
                node = layer * max_nodes + _load_node(entry, paths_ptr + index * MAX_RUN, step)
                qkv_ptr = state.nodes.qkv + node * SHAPE.channels
                k = tl.load(qkv_ptr + k_start + offs_k, mask_k, other=0).to(tl.float32)
                v = tl.load(qkv_ptr + v_start + start_v + offs_v, mask_v, other=0).to(tl.float32)
                g = tl.load(state.nodes.g + node * SHAPE.num_value_heads + head)
                beta = tl.load(state.nodes.beta + node * SHAPE.num_value_heads + head)
                recurrent = update_state(recurrent, k, v, g, beta)
                if entry.snapshot_offset == entry.prefix_len + step + 1:
                    tl.store(copy_ptrs, recurrent, mask)
            tl.store(ptrs, recurrent, mask)


@triton.jit
def _store_inputs_after(
    conv_ptr, destination, path_len, root_conv_ptr, node_inputs_ptr, entry, path_ptr, channels,
    SHAPE: tl.constexpr,
):  # fmt: skip
    """Store the convolution's state after the first `path_len` nodes of the path."""
    mask = channels < SHAPE.channels
    window = ()  # type: tuple[tl.tensor, ...]
    for back in tl.static_range(tl.constexpr(SHAPE.conv_width - 1), 0, -1):
        step = path_len - back
        before_root = (entry.future_index + 1) * (SHAPE.conv_width - 1) + step
        node_ptr = node_inputs_ptr + _load_node(entry, path_ptr, step) * SHAPE.channels
        row_ptr = tl.where(step < 0, root_conv_ptr + before_root * SHAPE.channels, node_ptr)
        window += (tl.load(row_ptr + channels, mask),)
    store_past_inputs(conv_ptr, destination, window, channels, mask, SHAPE)


@triton.jit(do_not_specialize=["scratch_start", "num_states", "num_requests", "max_nodes"])
def _commit_conv_kernel(
    state, batch, accepted, paths_ptr, scratch_start, num_states, num_requests, max_nodes,
    SHAPE: tl.constexpr, B: tl.constexpr, MAX_RUN: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """The programs of BLOCK_C channels of one layer loop over the entries."""
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    layer = tl.program_id(1).to(tl.int64)
    STATE_SIZE: tl.constexpr = (SHAPE.conv_width - 1) * SHAPE.channels
    conv_ptr = state.conv + layer * num_states * STATE_SIZE
    root_conv_ptr = state.root_conv + layer * num_requests * STATE_SIZE
    node_inputs_ptr = state.node_inputs + layer * max_nodes * SHAPE.channels
    for index in range(tl.program_id(2), count_entries(batch, B), tl.num_programs(2)):
        entry = load_entry(batch, index, scratch_start)
        path_len = tl.load(accepted.num_committed + index) - entry.prefix_len
        if (entry.num_nodes > 0) & (path_len >= 0):
            sources = root_conv_ptr, node_inputs_ptr, entry, paths_ptr + index * MAX_RUN, channels
            _store_inputs_after(conv_ptr, entry.future_index, path_len, *sources, SHAPE)
            snapshot_len = entry.snapshot_offset - entry.prefix_len
            if (snapshot_len > 0) & (snapshot_len <= path_len):
                _store_inputs_after(conv_ptr, entry.snapshot, snapshot_len, *sources, SHAPE)


def _launch(
    state: DeltaState, batch: Batch, accepted: Accepted, paths: Tensor, scratch_start: int
) -> None:
    shape, (num_layers, num_states) = state.shape, state.recurrent.shape[:2]
    num_requests, max_nodes = state.root_conv.shape[1], state.node_inputs.shape[1]
    args = state, batch, accepted, paths, scratch_start, num_states
    options = {"SHAPE": shape, "B": len(paths), "MAX_RUN": paths.shape[1]}
    block_v, block_c = 8, 2048
    _replay_kernel[(triton.cdiv(shape.value_dim, block_v), shape.num_value_heads, num_layers)](
        *args, max_nodes, BLOCK_V=block_v, num_warps=1, maxnreg=80, **options
    )
    _commit_conv_kernel[(triton.cdiv(shape.channels, block_c), num_layers, 4)](
        *args, num_requests, max_nodes, BLOCK_C=block_c, **options
    )


commit_state = Operation(_launch, _reference)
