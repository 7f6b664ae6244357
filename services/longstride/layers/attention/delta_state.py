"""Gated DeltaNet's cache, and the choice of its kernels for a pass."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.layers.forward_batch import ForwardBatch, ForwardMode, PagedBatch
from longstride.layers.kv_pool import Cache, CacheSpec, PoolSize
from longstride_kernels.delta.commit import commit_state
from longstride_kernels.delta.conv import delta_conv, make_rows
from longstride_kernels.delta.gated_norm import gated_norm
from longstride_kernels.delta.prefill import delta_prefill, run_sequence
from longstride_kernels.delta.step import delta_step
from longstride_kernels.delta.tables import (
    DeltaInputs,
    DeltaRows,
    DeltaShape,
    DeltaState,
    DeltaWeights,
)
from longstride_kernels.delta.tree import delta_tree
from longstride_kernels.tables import Accepted, Batch, Requests


@dataclass(frozen=True)
class DeltaCache(Cache):
    state: DeltaState  # of all layers, stacked
    scratch_start: int

    def commit(
        self, requests: Requests, batch: Batch, accepted: Accepted, paths: Tensor, max_entries: int
    ) -> None:
        commit_state(self.state, batch, accepted, paths, self.scratch_start)

    def restore(self, future_index: int, source: int | None) -> None:
        for stack in self.state.recurrent, self.state.conv:
            if source is None:
                stack[:, future_index].zero_()
            else:
                stack[:, future_index].copy_(stack[:, source])


@dataclass(frozen=True)
class DeltaStateSpec(DeltaShape, CacheSpec):
    dtype: torch.dtype  # of the convolution's inputs. The recurrent state is always float32.

    window = bytes_per_token = 0

    @property
    def bytes_per_draft_token(self) -> int:
        return 2 * self.channels * self.dtype.itemsize + 2 * self.num_value_heads * 4

    @property
    def bytes_per_request(self) -> int:
        past_inputs = (self.conv_width - 1) * self.channels * self.dtype.itemsize
        return self.v_size * self.key_dim * 4 + 2 * past_inputs

    def allocate(self, num_layers: int, size: PoolSize, requests: Requests) -> DeltaCache:
        def stack(*shape: int, dtype: torch.dtype = self.dtype) -> Tensor:
            return requests.tokens.new_empty(num_layers, *shape, dtype=dtype)

        num_states, heads = size.num_requests + size.num_snapshots, self.num_value_heads
        past_inputs, nodes = (self.conv_width - 1, self.channels), size.scratch_slots
        g, beta = (stack(nodes, heads, dtype=torch.float32) for _ in range(2))
        state = DeltaState(
            recurrent=stack(num_states, heads, self.value_dim, self.key_dim, dtype=torch.float32),
            conv=stack(num_states, *past_inputs),
            root_conv=stack(size.num_requests, *past_inputs),
            node_inputs=stack(nodes, self.channels),
            nodes=DeltaRows(stack(nodes, self.channels), g, beta),
            has_stepped=requests.tokens.new_zeros(1),
        )
        return DeltaCache(state, size.paged_slots)


def gated_delta_rule(
    spec: DeltaStateSpec, layer_index: int, inputs: DeltaInputs, weights: DeltaWeights,
    batch: ForwardBatch,
) -> Tensor:  # fmt: skip
    """Run the convolution, the recurrence and the gated norm. The result is shaped like `z`."""
    if not isinstance(batch, PagedBatch):
        return _run_dense(spec, inputs, weights)
    cache, layer = batch.pool.layers[layer_index]
    assert isinstance(cache, DeltaCache)
    state, layout, scratch_start = cache.state.layer(layer), batch.layout, cache.scratch_start
    if batch.mode is ForwardMode.DECODE:
        return delta_step(inputs, weights, state, layout, scratch_start)
    operands = delta_conv(inputs, weights, state, layout, scratch_start)
    if batch.mode is ForwardMode.MIXED:
        out = delta_prefill(inputs.z, operands, weights, state, layout)
    else:
        out = inputs.z.new_empty(inputs.z.shape)
    delta_tree(out, inputs.z, weights, state, layout, scratch_start)
    return out


def _run_dense(shape: DeltaShape, inputs: DeltaInputs, weights: DeltaWeights) -> Tensor:
    """Run whole sequences, [sequences, length, ...], from a state of zeros."""
    windows = F.pad(inputs.qkv, (0, 0, shape.conv_width - 1, 0)).unfold(1, shape.conv_width, 1)
    rows = make_rows(windows, inputs.b, inputs.a, weights, shape)
    state = rows.g.new_zeros(len(windows), shape.num_value_heads, shape.value_dim, shape.key_dim)
    return gated_norm(run_sequence(state, rows, shape), inputs.z, weights)
