"""`delta_conv` turns a layer's projections into the operands of the delta rule.

    scratch_start   the first slot of the KV pool's scratch, from which `Batch` counts nodes
    returns         `DeltaRows` [T, ...], defined only for the rows of prefixes

The nodes' operands go to `DeltaState.nodes`. A row is convolved with its nearest ancestors, and
past its entry's first row with the committed inputs. This also saves the inputs that `commit_state`
needs, and those of a snapshot that is due in a prefix.

A draft's k, v or gate that is not finite would reach the whole tree, since 0 * NaN is NaN. So such
a draft gets zeros for those and NaN in its q, which reaches only its own output.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.delta.tables import (
    DeltaInputs,
    DeltaRows,
    DeltaShape,
    DeltaState,
    DeltaWeights,
    list_entries,
    load_entry,
    read_strides,
)
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import Batch, find_segment

_L2_EPS = tl.constexpr(1e-6)


def make_rows(
    windows: Tensor, b: Tensor, a: Tensor, weights: DeltaWeights, shape: DeltaShape
) -> DeltaRows:
    """Compute the operands, given each token's inputs in `windows` [..., channels, conv_width]."""
    convolved = sum(windows[..., i] * weights.conv[:, i].float() for i in range(shape.conv_width))
    assert isinstance(convolved, Tensor)
    q, k, v = shape.split_heads(F.silu(convolved))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _L2_EPS.value) for x in (q, k))
    qkv = torch.cat([x.flatten(-2) for x in (q * shape.key_dim**-0.5, k, v)], -1)
    g = -weights.A_log.float().exp() * F.softplus(a.float() + weights.dt_bias)
    return DeltaRows(qkv.to(windows.dtype), g, b.float().sigmoid())


def _reference(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch, scratch_start: int
) -> DeltaRows:
    shape, out = state.shape, _empty_rows(inputs)
    num_past = shape.conv_width - 1
    state.has_stepped.zero_()
    for index, entry in list_entries(batch, scratch_start):
        prefix_len, num_nodes = entry.prefix_len, entry.num_nodes
        own = slice(entry.first_row, entry.first_row + prefix_len + num_nodes)
        history = torch.cat([state.conv[entry.future_index], inputs.qkv[own]])
        previous = torch.arange(len(history)) - 1
        if num_nodes > 1:  # A draft follows its parent.
            is_parent = batch.mask[index, 1:num_nodes, : num_nodes - 1] == 2
            previous[num_past + 1 :] = num_past + (is_parent * torch.arange(1, num_nodes)).sum(1)
        taps = [torch.arange(num_past, len(history))]
        for _ in range(num_past):
            taps.insert(0, previous[taps[0]])
        rows = make_rows(
            history[torch.stack(taps, 1)].mT, inputs.b[own], inputs.a[own], weights, shape
        )
        _isolate_non_finite(DeltaRows(*(x[prefix_len + 1 :] for x in rows)), shape)

        nodes = slice(entry.first_node, entry.first_node + num_nodes)
        for computed, of_prefixes, of_nodes in zip(rows, out, state.nodes, strict=True):
            of_prefixes[own][:prefix_len], of_nodes[nodes] = computed.split([prefix_len, num_nodes])
        state.node_inputs[nodes] = history[-num_nodes:]
        state.root_conv[entry.future_index] = history[prefix_len:][:num_past]
        if 0 < entry.snapshot_offset <= prefix_len:
            state.conv[entry.snapshot] = history[entry.snapshot_offset :][:num_past]
    return out


def _isolate_non_finite(drafts: DeltaRows, shape: DeltaShape) -> None:
    q, k, v = shape.split_heads(drafts.qkv)
    parts = [x.unflatten(1, (shape.num_key_heads, -1)) for x in (k, v, drafts.g, drafts.beta)]
    is_bad = ~torch.cat([x.flatten(2) for x in parts], 2).isfinite().all(2)  # [drafts, key heads]
    q[is_bad] = torch.nan
    for x in parts:
        x[is_bad] = 0


def _empty_rows(inputs: DeltaInputs) -> DeltaRows:
    gates = (inputs.a.new_empty(inputs.a.shape, dtype=torch.float32) for _ in range(2))
    return DeltaRows(inputs.qkv.new_empty(inputs.qkv.shape), *gates)


@triton.jit
def load_taps(weights, strides, channels, mask, SHAPE: tl.constexpr):
    """Return the convolution's weights for `channels`, as a tuple with one tensor for each tap."""
    WIDTH: tl.constexpr = SHAPE.conv_width
    taps = ()
    for tap in tl.static_range(WIDTH):
        ptrs = weights.conv + channels * strides.conv_channel + tap * strides.conv_tap
        taps += (tl.load(ptrs, mask, other=0).to(tl.float32),)
    return taps


@triton.jit
def convolve(row_ptrs, taps, channels, mask):
    """Return SiLU of the convolution over a tuple of rows, oldest first, and the inputs read."""
    acc, window = tl.zeros(channels.shape, tl.float32), ()
    for tap in tl.static_range(len(taps)):
        window += (tl.load(row_ptrs[tap] + channels, mask, other=0),)
        acc += window[tap].to(tl.float32) * taps[tap]
    return acc * tl.sigmoid(acc), window


@triton.jit
def store_past_inputs(conv_ptr, index, window, channels, mask, SHAPE: tl.constexpr):
    """Store the first conv_width - 1 rows of `window` as the convolution's state `index`."""
    for tap in tl.static_range(tl.constexpr(SHAPE.conv_width - 1)):
        row = index * (SHAPE.conv_width - 1) + tap
        tl.store(conv_ptr + row * SHAPE.channels + channels, window[tap], mask)


@triton.jit
def l2_normalize(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_EPS)


@triton.jit
def load_gates(inputs, strides, weights, row, heads):
    """Return g and beta for the value `heads` of one row."""
    a = tl.load(inputs.a + row * strides.a + heads).to(tl.float32)
    b = tl.load(inputs.b + row * strides.b + heads).to(tl.float32)
    x = a + tl.load(weights.dt_bias + heads).to(tl.float32)
    # log(1 + e) would lose a slow head's decay to rounding, so a small e takes the series.
    e = tl.exp(x)
    softplus = tl.where(x < -4, e * (1 - e * (0.5 - e / 3)), tl.where(x > 20, x, tl.log(1 + e)))
    return -tl.exp(tl.load(weights.A_log + heads).to(tl.float32)) * softplus, tl.sigmoid(b)


@triton.jit(do_not_specialize=["scratch_start", "mask_stride_b", "mask_stride_m"])
def _delta_conv_kernel(
    inputs, strides, weights, state, batch, out, scratch_start, mask_stride_b, mask_stride_m,
    SHAPE: tl.constexpr, B: tl.constexpr, N: tl.constexpr, BLOCK_H: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program computes one row's q and k for one key head, and its group of value heads."""
    if USE_PDL:
        gdc_launch_dependents()
    key_head, row = tl.program_id(0), tl.program_id(1)
    index, offset = find_segment(tl.load(batch.query_lens + tl.arange(0, B)), row)
    if index >= B:
        if USE_PDL:
            gdc_wait()
        return
    entry = load_entry(batch, index, scratch_start)
    node = offset - entry.prefix_len  # Negative in the prefix.

    # Find the row for each tap, as an offset in the entry. A negative one is a committed input.
    drafts = 1 + tl.arange(0, N)
    mask_row = batch.mask + index * mask_stride_b + node * mask_stride_m
    distances = tl.load(mask_row + drafts - 1, drafts <= node, other=0)
    depth = tl.where(node > 0, tl.sum((distances > 0).to(tl.int32)), offset)
    past_end = state.conv + (entry.future_index + 1) * ((SHAPE.conv_width - 1) * SHAPE.channels)
    row_ptrs = ()
    for back in tl.static_range(tl.constexpr(SHAPE.conv_width - 1), -1, -1):
        ancestor = tl.sum(tl.where(distances == back + 1, drafts, 0))
        source = tl.where(ancestor > 0, ancestor, depth - back)
        in_pass = inputs.qkv + (entry.first_row + source).to(tl.int64) * strides.qkv
        row_ptrs += (tl.where(source < 0, past_end + source * SHAPE.channels, in_pass),)

    offs_k, offs_v = tl.arange(0, SHAPE.block_k), tl.arange(0, BLOCK_H * SHAPE.block_v)
    q_channels = key_head * SHAPE.key_dim + offs_k
    v_channels = SHAPE.v_start + key_head * (SHAPE.group * SHAPE.value_dim) + offs_v
    channels = q_channels, SHAPE.k_start + q_channels, v_channels
    masks = offs_k < SHAPE.key_dim, offs_k < SHAPE.key_dim, offs_v < SHAPE.group * SHAPE.value_dim
    heads = key_head * SHAPE.group + tl.minimum(tl.arange(0, BLOCK_H), SHAPE.group - 1)
    taps = ()
    for part in tl.static_range(3):
        taps += (load_taps(weights, strides, channels[part], masks[part], SHAPE),)
    if USE_PDL:  # The batch was ready before the pass began.
        gdc_wait()

    q, q_window = convolve(row_ptrs, taps[0], channels[0], masks[0])
    k, k_window = convolve(row_ptrs, taps[1], channels[1], masks[1])
    v, v_window = convolve(row_ptrs, taps[2], channels[2], masks[2])
    g, beta = load_gates(inputs, strides, weights, row.to(tl.int64), heads)
    q, k = l2_normalize(q) * SHAPE.key_dim**-0.5, l2_normalize(k)
    v = v.to(out.qkv.dtype.element_ty)
    nan_or_zero = tl.sum(k * 0) + tl.sum(v.to(tl.float32) * 0) + tl.sum(g * 0 + beta * 0)
    keep = (node <= 0) | (nan_or_zero == 0)
    qkv = q + nan_or_zero, tl.where(keep, k, 0), tl.where(keep, v, 0)

    windows, dst, dst_row = (q_window, k_window, v_window), out, row.to(tl.int64)
    if node >= 0:
        dst, dst_row = state.nodes, (entry.first_node + node).to(tl.int64)
    tl.store(dst.g + dst_row * SHAPE.num_value_heads + heads, tl.where(keep, g, 0))
    tl.store(dst.beta + dst_row * SHAPE.num_value_heads + heads, tl.where(keep, beta, 0))
    is_snapshot = (offset == entry.snapshot_offset) & (offset > 0) & (node <= 0)
    for part in tl.static_range(3):
        cols, mask, window = channels[part], masks[part], windows[part]
        tl.store(dst.qkv + dst_row * SHAPE.channels + cols, qkv[part], mask)
        own_input = window[SHAPE.conv_width - 1]
        tl.store(state.node_inputs + dst_row * SHAPE.channels + cols, own_input, mask & (node >= 0))
        if node == 0:
            store_past_inputs(state.root_conv, entry.future_index, window, cols, mask, SHAPE)
        if is_snapshot:
            store_past_inputs(state.conv, entry.snapshot, window, cols, mask, SHAPE)
    tl.store(state.has_stepped, 0, node == 0)


def _launch(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch, scratch_start: int
) -> DeltaRows:
    shape, out = state.shape, _empty_rows(inputs)
    _delta_conv_kernel[(shape.num_key_heads, len(inputs.qkv))](
        inputs, read_strides(inputs, weights), weights, state, batch, out, scratch_start,
        batch.mask.stride(0), batch.mask.stride(1),
        SHAPE=shape, B=len(batch.query_lens), N=triton.next_power_of_2(batch.mask.shape[1]),
        BLOCK_H=triton.next_power_of_2(shape.group), num_warps=1, **pdl_options(out.qkv.device),
    )  # fmt: skip
    return out


delta_conv = Operation(_launch, _reference)
