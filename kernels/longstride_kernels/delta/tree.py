"""`delta_tree` computes the output of every node of each tree, and changes no state.

    out             [T, num_value_heads * value_dim] receives the rows of the nodes
    z               [T, num_value_heads * value_dim] the output's gate
    after_prefill   whether `delta_prefill` has just written the states

It reads the operands that `delta_conv` left in `DeltaState.nodes`. No node has a state. If a token
takes the state from S to S', then for any vector q

    S' @ q = S @ (exp(g) * (q - w * k)) + w * v,   where w = beta * dot(k, q)

So each node carries its query up its own path to the root, and collects the terms w * v on the way.
One product with the committed state then finishes all nodes. The walk never lengthens a query, so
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
    list_entries,
    load_entry,
    load_rows,
    qkv_channels,
    state_tile,
)
from longstride_kernels.gemm.tile import prefetch_l2
from longstride_kernels.gemm.tiling import NUM_SMS
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import Batch, find_segment


def _reference(
    out: Tensor, z: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch,
    scratch_start: int, after_prefill: bool,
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
def _walk_to_root(operands, parents_ptr, entry, nodes, depths, head, SHAPE: tl.constexpr):
    """Return the nodes' queries of the committed state, and the rest of their outputs."""
    q_start, k_start, v_start = qkv_channels(head, SHAPE)
    q_ptrs = operands.qkv + (entry.first_node + nodes) * SHAPE.channels + q_start
    q = load_rows(q_ptrs, depths >= 0, SHAPE.key_dim, SHAPE.block_k).to(tl.float32)
    out = tl.zeros([nodes.shape[0], tl.constexpr(SHAPE.block_v)], tl.float32)
    for step in range(tl.max(depths) + 1):
        on_path, saved = step <= depths, entry.first_node + nodes
        qkv_ptrs = operands.qkv + saved * SHAPE.channels
        k = load_rows(qkv_ptrs + k_start, on_path, SHAPE.key_dim, SHAPE.block_k).to(tl.float32)
        v = load_rows(qkv_ptrs + v_start, on_path, SHAPE.value_dim, SHAPE.block_v).to(tl.float32)
        g = tl.load(operands.g + saved * SHAPE.num_value_heads + head, on_path, other=0)
        beta = tl.load(operands.beta + saved * SHAPE.num_value_heads + head, on_path, other=0)
        nodes = tl.load(parents_ptr + nodes, step < depths, other=0)
        w = (beta * tl.sum(k * q, 1))[:, None]
        q = tl.exp(g)[:, None] * (q - w * k)
        out += w * v
    return q, out


@triton.jit
def _prefetch_state(state, batch, block_counts, item, SHAPE: tl.constexpr):
    """Start bringing an item's state into L2, so that memory is busy during the walk."""
    index, _ = find_segment(block_counts, item // SHAPE.num_value_heads)
    future_index = tl.load(batch.future_indices + index)
    head = future_index * SHAPE.num_value_heads + item % SHAPE.num_value_heads
    SIZE: tl.constexpr = SHAPE.value_dim * SHAPE.key_dim
    lines = tl.minimum(32 * tl.arange(0, SHAPE.block_v * SHAPE.block_k // 32), SIZE - 1)
    prefetch_l2(state.recurrent + head.to(tl.int64) * SIZE + lines)


@triton.jit(do_not_specialize=["scratch_start", "parents_stride"])
def _delta_tree_kernel(
    out_ptr, z_ptr, z_stride, weights, state, batch, scratch_start, parents_stride,
    SHAPE: tl.constexpr, B: tl.constexpr, BLOCK_M: tl.constexpr, AFTER_PREFILL: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs loop over work items. An item is one value head of BLOCK_M nodes of a tree."""
    if USE_PDL:
        gdc_launch_dependents()
        if AFTER_PREFILL:
            gdc_wait()
    block_counts = tl.cdiv(load_entry(batch, tl.arange(0, B), scratch_start).num_nodes, BLOCK_M)
    num_items = tl.sum(block_counts) * SHAPE.num_value_heads
    for item in tl.range(tl.program_id(0), num_items, tl.num_programs(0), disable_licm=True):
        head, offs_v = item % SHAPE.num_value_heads, tl.arange(0, SHAPE.block_v)
        index, block = find_segment(block_counts, item // SHAPE.num_value_heads)
        entry = load_entry(batch, index, scratch_start)
        ptrs, in_state = state_tile(state.recurrent, entry.future_index, head, offs_v, SHAPE)
        recurrent = tl.load(ptrs, in_state, other=0).to(out_ptr.dtype.element_ty)
        nodes, root = block * BLOCK_M + tl.arange(0, BLOCK_M), entry.first_row + entry.prefix_len
        is_node, rows = nodes < entry.num_nodes, (root + nodes).to(tl.int64)
        depths = tl.load(batch.positions + rows, is_node, other=-1)  # Negative for padding.
        depths -= tl.load(batch.positions + root)
        if USE_PDL:  # So far it has read only what was ready before the pass began.
            gdc_wait()
            if item + tl.num_programs(0) < num_items:
                _prefetch_state(state, batch, block_counts, item + tl.num_programs(0), SHAPE)

        gate = load_gate(z_ptr, z_stride, weights, rows, is_node, head, SHAPE)
        parents_ptr = batch.parents + index * parents_stride
        q, out = _walk_to_root(state.nodes, parents_ptr, entry, nodes, depths, head, SHAPE)
        out += tl.dot(q.to(recurrent.dtype), recurrent.T, input_precision=PRECISION)
        store_gated_norm(out_ptr, out, gate, weights.eps, rows, is_node, head, SHAPE)
    if USE_PDL:
        gdc_wait()


def _launch(
    out: Tensor, z: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch,
    scratch_start: int, after_prefill: bool,
) -> None:  # fmt: skip
    shape = state.shape
    _delta_tree_kernel[(min(len(out) * shape.num_value_heads, 2 * NUM_SMS),)](
        out, z, z.stride(0), weights, state, batch, scratch_start, batch.parents.stride(0),
        SHAPE=shape, B=len(batch.query_lens), BLOCK_M=16, AFTER_PREFILL=after_prefill,
        num_warps=8, num_stages=1, maxnreg=128, **pdl_options(out.device),
    )  # fmt: skip


delta_tree = Operation(_launch, _reference)
