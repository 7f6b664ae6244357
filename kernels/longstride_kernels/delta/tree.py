"""`delta_tree` computes the output of every node of each tree, and changes no state.

    out   [T, num_value_heads * value_dim] receives the rows of the nodes
    z     [T, num_value_heads * value_dim] the output's gate

It reads the operands that `delta_conv` left in `DeltaState.nodes`. No node has a state. If a token
takes the state from S to S', then for any vector q

    S' @ q = S @ (exp(g) * (q - w * k)) + w * v,   where w = beta * dot(k, q)

So one kernel carries each node's query up its path to the root, and collects the terms w * v. A
second multiplies the committed state by all those queries. The walk never lengthens a query, so
repeated tokens do no harm, and a draft that is not finite reaches only its own descendants.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.delta.gated_norm import gated_norm, load_gate, store_gated_norm
from longstride_kernels.delta.tables import (
    PRECISION,
    DeltaState,
    DeltaWeights,
    head_state,
    list_entries,
    load_entry,
    load_rows,
    qkv_channels,
)
from longstride_kernels.gemm.tiling import NUM_SMS
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import Batch, find_segment

# The nodes that are walked at once. A pass of prompts has few, and idle programs take time too.
_MAX_WALKS = 128


def _reference(
    out: Tensor, z: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch,
    scratch_start: int,
) -> None:  # fmt: skip
    shape = state.shape
    for index, entry in list_entries(batch, scratch_start):
        qkv, g, beta = (x.narrow(0, entry.first_node, entry.num_nodes) for x in state.nodes)
        q, k, v = shape.split_heads(qkv.float())
        q, k = (x.repeat_interleave(shape.group, 1) for x in (q, k))
        result = torch.zeros_like(v)
        nodes = ancestors = torch.arange(entry.num_nodes)
        while len(nodes):
            w = beta[ancestors, :, None] * (k[ancestors] * q[nodes]).sum(2, keepdim=True)
            q[nodes] = g[ancestors, :, None].exp() * (q[nodes] - w * k[ancestors])
            result[nodes] += w * v[ancestors]
            nodes, ancestors = nodes[ancestors > 0], batch.parents[index, ancestors[ancestors > 0]]
        result += (q.transpose(0, 1) @ state.recurrent[entry.future_index].mT).transpose(0, 1)
        rows = entry.first_row + entry.prefix_len + torch.arange(entry.num_nodes)
        out[rows] = gated_norm(result, z[rows], weights)


@triton.jit
def _load_token(operands, row, heads, is_head, SHAPE: tl.constexpr):
    """Return a token's k and v [heads, dim], and its g and beta. Masked heads change nothing."""
    _, k_start, v_start = qkv_channels(heads, SHAPE)
    qkv_ptr, gates = operands.qkv + row * SHAPE.channels, row * SHAPE.num_value_heads + heads
    return (
        load_rows(qkv_ptr + k_start, is_head, SHAPE.key_dim, SHAPE.block_k),
        load_rows(qkv_ptr + v_start, is_head, SHAPE.value_dim, SHAPE.block_v),
        tl.load(operands.g + gates, is_head, other=0),
        tl.load(operands.beta + gates, is_head, other=0),
    )


@triton.jit(do_not_specialize=["parents_stride"])
def _walk_paths_kernel(
    queries_ptr, partial_out_ptr, operands, batch, parents_stride,
    SHAPE: tl.constexpr, B: tl.constexpr, BLOCK_H: tl.constexpr, STEPS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs of BLOCK_H heads loop over the nodes, and carry each query to the root.

    queries       [L, num_value_heads, block_k] receives what to ask of the committed state
    partial_out   [L, num_value_heads, block_v] receives the rest of the output
    """
    if USE_PDL:
        gdc_launch_dependents()
    heads = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)
    offs_k, offs_v = tl.arange(0, SHAPE.block_k)[None, :], tl.arange(0, SHAPE.block_v)[None, :]
    node_counts = load_entry(batch, tl.arange(0, B), 0).num_nodes
    num_rows, is_head = tl.sum(node_counts), heads < SHAPE.num_value_heads
    if USE_PDL:  # The batch was ready before the pass began.
        gdc_wait()
    for row in tl.range(tl.program_id(1), num_rows, tl.num_programs(1), disable_licm=True):
        index, node = find_segment(node_counts, row)
        root_row = row - node
        q_ptrs = operands.qkv + row * SHAPE.channels + qkv_channels(heads, SHAPE)[0]
        q = load_rows(q_ptrs, is_head, SHAPE.key_dim, SHAPE.block_k).to(tl.float32)
        out = tl.zeros([BLOCK_H, tl.constexpr(SHAPE.block_v)], tl.float32)
        while node >= 0:
            tokens = ()  # type: tuple[tl.tensor, ...]
            for _ in tl.static_range(STEPS):  # Their loads are then in flight together.
                is_live = is_head & (node >= 0)
                tokens += (_load_token(operands, root_row + node, heads, is_live, SHAPE),)
                node = tl.load(batch.parents + index * parents_stride + node, node > 0, other=-1)
            for step in tl.static_range(STEPS):
                k, v, g, beta = tokens[step]
                w = (beta * tl.sum(k * q, 1))[:, None]
                q = tl.exp(g)[:, None] * (q - w * k)
                out += w * v
        dst = (row * SHAPE.num_value_heads + heads)[:, None]
        tl.store(queries_ptr + dst * SHAPE.block_k + offs_k, q, is_head[:, None])
        tl.store(partial_out_ptr + dst * SHAPE.block_v + offs_v, out, is_head[:, None])


@triton.jit(do_not_specialize=["scratch_start"])
def _query_state_kernel(
    out_ptr, queries_ptr, partial_out_ptr, z_ptr, z_stride, weights, recurrent_ptr, batch,
    scratch_start, SHAPE: tl.constexpr, B: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr, DOT_PRECISION: tl.constexpr, NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs loop over work items. An item is one value head of BLOCK_M nodes of a tree."""
    if USE_PDL:
        gdc_launch_dependents()
    block_counts = tl.cdiv(load_entry(batch, tl.arange(0, B), 0).num_nodes, BLOCK_M)
    num_items = tl.sum(block_counts) * SHAPE.num_value_heads
    offs_k, offs_v = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, SHAPE.block_v)[:, None]
    # One stage keeps the loads after the wait, which pipelining would not.
    first, step = tl.program_id(0), tl.num_programs(0)
    for item in tl.range(first, num_items, step, num_stages=1, disable_licm=True):
        head = item % SHAPE.num_value_heads
        index, block = find_segment(block_counts, item // SHAPE.num_value_heads)
        entry = load_entry(batch, index, scratch_start)
        state_ptr = head_state(recurrent_ptr, entry.future_index, head, SHAPE)
        if USE_PDL and item == first:  # The batch was ready before the pass began.
            gdc_wait()

        nodes = block * BLOCK_M + tl.arange(0, BLOCK_M)
        is_node = nodes < entry.num_nodes
        rows = (entry.first_row + entry.prefix_len + nodes).to(tl.int64)
        walked = (entry.first_node + nodes) * SHAPE.num_value_heads + head
        acc = tl.zeros([tl.constexpr(SHAPE.block_v), BLOCK_M], tl.float32)
        for k in tl.range(0, SHAPE.block_k, BLOCK_K, num_stages=NUM_STAGES):
            in_state = (offs_v < SHAPE.value_dim) & (k + offs_k < SHAPE.key_dim)
            state = tl.load(state_ptr + k + offs_v * SHAPE.key_dim + offs_k, in_state, other=0)
            q = load_rows(queries_ptr + k + walked * SHAPE.block_k, is_node, BLOCK_K, BLOCK_K)
            acc = tl.dot(state, q.T, acc, input_precision=DOT_PRECISION)
        partial_ptrs = partial_out_ptr + walked * SHAPE.block_v
        partial_out = load_rows(partial_ptrs, is_node, SHAPE.value_dim, SHAPE.block_v)
        gate = load_gate(z_ptr, z_stride, weights, rows, is_node, head, SHAPE)
        out = partial_out + acc.T
        store_gated_norm(out_ptr, out, gate, weights.eps, rows, is_node, head, SHAPE)
    if USE_PDL:  # A program without items must wait too.
        gdc_wait()


def _launch(
    out: Tensor, z: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch,
    scratch_start: int,
) -> None:  # fmt: skip
    shape, block_h = state.shape, 2
    max_nodes, num_heads = min(len(out), len(state.node_inputs)), shape.num_value_heads
    queries = state.recurrent.new_empty(max_nodes, num_heads, shape.block_k)
    partial_out = state.recurrent.new_empty(max_nodes, num_heads, shape.block_v)
    options = {"SHAPE": shape, "B": len(batch.query_lens), **pdl_options(out.device)}
    _walk_paths_kernel[(triton.cdiv(num_heads, block_h), min(max_nodes, _MAX_WALKS))](
        queries, partial_out, state.nodes, batch, batch.parents.stride(0),
        BLOCK_H=block_h, STEPS=4, num_warps=1, **options,
    )  # fmt: skip
    _query_state_kernel[(min(max_nodes * num_heads, 4 * NUM_SMS),)](
        out, queries, partial_out, z, z.stride(0), weights, state.recurrent, batch, scratch_start,
        BLOCK_M=16, BLOCK_K=min(shape.block_k, 32), NUM_STAGES=3, maxnreg=128,
        DOT_PRECISION=PRECISION.value if out.dtype == torch.float32 else "tf32", **options,
    )  # fmt: skip


delta_tree = Operation(_launch, _reference)
