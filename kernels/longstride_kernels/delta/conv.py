"""`delta_conv` turns a layer's projections into the operands of the delta rule.

    scratch_start   the first slot of the KV pool's scratch, from which `Batch` counts nodes
    returns         `DeltaRows` [T, ...], defined only for the rows of prefixes

The nodes' operands go to `DeltaState.nodes`. A row is convolved with its nearest ancestors, and
past its entry's first row with the committed inputs. This also saves the inputs that `commit_state`
needs, and those of a snapshot that is due in a prefix.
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
        previous[num_past + prefix_len + 1 :] = num_past + batch.parents[index, 1:num_nodes]
        taps = [torch.arange(num_past, len(history))]
        for _ in range(num_past):
            taps.insert(0, previous[taps[0]])
        windows = history[torch.stack(taps, 1)].mT
        rows = make_rows(windows, inputs.b[own], inputs.a[own], weights, shape)

        nodes = slice(entry.first_node, entry.first_node + num_nodes)
        for computed, of_prefixes, of_nodes in zip(rows, out, state.nodes, strict=True):
            of_prefixes[own][:prefix_len], of_nodes[nodes] = computed.split([prefix_len, num_nodes])
        state.node_inputs[nodes] = history[-num_nodes:]
        state.root_conv[entry.future_index] = history[prefix_len:][:num_past]
        if 0 < entry.snapshot_offset <= prefix_len:
            state.conv[entry.snapshot] = history[entry.snapshot_offset :][:num_past]
    return out


def _empty_rows(inputs: DeltaInputs) -> DeltaRows:
    gates = (inputs.a.new_empty(inputs.a.shape, dtype=torch.float32) for _ in range(2))
    return DeltaRows(inputs.qkv.new_empty(inputs.qkv.shape), *gates)


@triton.jit
def head_channels(heads, SHAPE: tl.constexpr):
    """Return the channels of `heads` [n, 1], as [n, block_d], and their mask.

    These heads are numbered through q, then k, then v. Any past the last are masked.
    """
    offs_d, v_heads = tl.arange(0, SHAPE.block_d)[None, :], heads - 2 * SHAPE.num_key_heads
    starts = tl.where(v_heads < 0, heads * SHAPE.key_dim, SHAPE.v_start + v_heads * SHAPE.value_dim)
    dims = tl.where(v_heads < 0, SHAPE.key_dim, SHAPE.value_dim)
    return starts + offs_d, (offs_d < dims) & (v_heads < SHAPE.num_value_heads)


@triton.jit
def load_taps(weights, strides, channels, mask, SHAPE: tl.constexpr):
    """Return the convolution's weights for `channels`, as a tuple with one tensor for each tap."""
    taps = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(tl.constexpr(SHAPE.conv_width)):
        ptrs = weights.conv + channels * strides.conv_channel + tap * strides.conv_tap
        taps += (tl.load(ptrs, mask, other=0),)
    return taps


@triton.jit
def convolve(row_ptrs, taps, heads, SHAPE: tl.constexpr):
    """Return q, k or v for each of `heads`, from a tuple of rows, oldest first, and the inputs."""
    channels, mask = head_channels(heads, SHAPE)
    x = tl.zeros(channels.shape, tl.float32)
    window = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(len(taps)):
        window += (tl.load(row_ptrs[tap] + channels, mask, other=0),)
        x += window[tap].to(tl.float32) * taps[tap].to(tl.float32)
    x *= tl.sigmoid(x)
    scales = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _L2_EPS)
    scales *= tl.where(heads < SHAPE.num_key_heads, SHAPE.key_dim**-0.5, 1)
    return (x * tl.where(heads < 2 * SHAPE.num_key_heads, scales, 1)).to(window[0].dtype), window


@triton.jit
def store_past_inputs(conv_ptr, index, window, channels, mask, SHAPE: tl.constexpr):
    """Store the first conv_width - 1 rows of `window` as the convolution's state `index`."""
    for tap in tl.static_range(tl.constexpr(SHAPE.conv_width - 1)):
        row = index * (SHAPE.conv_width - 1) + tap
        tl.store(conv_ptr + row * SHAPE.channels + channels, window[tap], mask)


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


@triton.jit(do_not_specialize=["scratch_start", "parents_stride"])
def _delta_conv_kernel(
    inputs, strides, weights, state, batch, out, scratch_start, parents_stride,
    SHAPE: tl.constexpr, B: tl.constexpr, BLOCK_H: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program computes BLOCK_H heads of one row, as `head_channels` numbers them."""
    if USE_PDL:
        gdc_launch_dependents()
    row, heads = tl.program_id(1), tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    channels, mask = head_channels(heads, SHAPE)
    taps = load_taps(weights, strides, channels, mask, SHAPE)
    index, offset = find_segment(tl.load(batch.query_lens + tl.arange(0, B)), row)
    if index >= B:
        if USE_PDL:
            gdc_wait()
        return
    entry = load_entry(batch, index, scratch_start)
    node = offset - entry.prefix_len  # Negative in the prefix.

    # Follow the row's ancestors, as offsets in the entry. A negative one is a committed input.
    past_end = state.conv + (entry.future_index + 1) * ((SHAPE.conv_width - 1) * SHAPE.channels)
    source = offset
    row_ptrs = ()  # type: tuple[tl.tensor, ...]
    for _ in tl.static_range(tl.constexpr(SHAPE.conv_width)):
        in_pass = inputs.qkv + (entry.first_row + source).to(tl.int64) * strides.qkv
        row_ptr = tl.where(source < 0, past_end + source * SHAPE.channels, in_pass)
        row_ptrs = (row_ptr,) + row_ptrs  # noqa: RUF005  Triton cannot unpack into a tuple.
        parent_ptr = batch.parents + index * parents_stride + source
        source = tl.load(parent_ptr, source > entry.prefix_len, other=source - 1)
    if USE_PDL:  # So far it has read only what was ready before the pass began.
        gdc_wait()

    value_heads = heads - 2 * SHAPE.num_key_heads
    is_value = (value_heads >= 0) & (value_heads < SHAPE.num_value_heads)
    value_heads = tl.where(is_value, value_heads, 0)
    g, beta = load_gates(inputs, strides, weights, row.to(tl.int64), value_heads)
    qkv, window = convolve(row_ptrs, taps, heads, SHAPE)
    dst, dst_row = out, row.to(tl.int64)
    if node >= 0:
        dst, dst_row = state.nodes, (entry.first_node + node).to(tl.int64)
    tl.store(dst.qkv + dst_row * SHAPE.channels + channels, qkv, mask)
    tl.store(dst.g + dst_row * SHAPE.num_value_heads + value_heads, g, is_value)
    tl.store(dst.beta + dst_row * SHAPE.num_value_heads + value_heads, beta, is_value)
    if node >= 0:
        own_input = window[SHAPE.conv_width - 1]
        tl.store(state.node_inputs + dst_row * SHAPE.channels + channels, own_input, mask)
    if node == 0:
        store_past_inputs(state.root_conv, entry.future_index, window, channels, mask, SHAPE)
        tl.store(state.has_stepped, 0)
    if (offset == entry.snapshot_offset) & (offset > 0) & (node <= 0):
        store_past_inputs(state.conv, entry.snapshot, window, channels, mask, SHAPE)


def _launch(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: Batch, scratch_start: int
) -> DeltaRows:
    shape, out = state.shape, _empty_rows(inputs)
    num_tokens, num_heads, block_h = len(inputs.qkv), shape.num_heads, 8
    _delta_conv_kernel[(triton.cdiv(num_heads, block_h), num_tokens)](
        inputs, read_strides(inputs, weights), weights, state, batch, out, scratch_start,
        batch.parents.stride(0), SHAPE=shape, B=len(batch.query_lens), BLOCK_H=block_h,
        num_warps=4 if num_tokens <= 64 else 1, **pdl_options(out.qkv.device),
    )  # fmt: skip
    return out


delta_conv = Operation(_launch, _reference)
