"""The tensors that the DeltaNet operations share, and where an entry lies in them.

`channels` are the convolution's: all heads of q, then of k, then of v.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.tables import Batch, positive_counts

# Float32 operands then keep nearly all of their bits on the tensor cores. Others ignore this.
PRECISION = tl.constexpr("tf32x3")


class DeltaInputs(NamedTuple):
    """A layer's input projections. Only their last dimension must be contiguous."""

    qkv: Tensor  # [T, channels] before the convolution
    z: Tensor  # [T, num_value_heads * value_dim] the output's gate
    b: Tensor  # [T, num_value_heads] gives beta
    a: Tensor  # [T, num_value_heads] gives g


class DeltaWeights(NamedTuple):
    conv: Tensor  # [channels, conv_width], best stored transposed; the last tap is the token's
    A_log: Tensor  # [num_value_heads]
    dt_bias: Tensor  # [num_value_heads]
    norm: Tensor  # [value_dim]
    eps: float


class Strides(NamedTuple):
    """The row strides of `DeltaInputs`, and both strides of the convolution's weight."""

    qkv: int
    z: int
    b: int
    a: int
    conv_channel: int
    conv_tap: int


def read_strides(inputs: DeltaInputs, weights: DeltaWeights) -> Strides:
    return Strides._make([*(tensor.stride(0) for tensor in inputs), *weights.conv.stride()])


class DeltaRows(NamedTuple):
    """The operands of the delta rule, for some tokens."""

    qkv: Tensor  # [..., channels] convolved, with q and k normalized
    g: Tensor  # [..., num_value_heads] float32; the logarithm of the decay
    beta: Tensor  # [..., num_value_heads] float32


class DeltaState(NamedTuple):
    """What one layer keeps. `commit_state` takes all layers', stacked in a first dimension.

    The states are one for each future index, and then the snapshots.
    """

    recurrent: Tensor  # [num_states, num_value_heads, value_dim, key_dim] float32
    conv: Tensor  # [num_states, conv_width - 1, channels] the last committed inputs, oldest first
    # The rest is scratch, which lasts from the forward pass to the commit.
    root_conv: Tensor  # [future indices, conv_width - 1, channels] the inputs before the root
    node_inputs: Tensor  # [L, channels] before the convolution
    nodes: DeltaRows  # [L, ...]
    has_stepped: Tensor  # [1] int32, for all layers; nonzero if `recurrent` includes the roots

    def layer(self, index: int) -> "DeltaState":
        return DeltaState(
            self.recurrent[index], self.conv[index], self.root_conv[index], self.node_inputs[index],
            DeltaRows(*(stack[index] for stack in self.nodes)), self.has_stepped,
        )  # fmt: skip

    @property
    def shape(self) -> "DeltaShape":
        num_value_heads, value_dim, key_dim = self.recurrent.shape[-3:]
        num_past_inputs, channels = self.conv.shape[-2:]
        num_key_heads = (channels - num_value_heads * value_dim) // (2 * key_dim)
        return DeltaShape(num_key_heads, num_value_heads, key_dim, value_dim, num_past_inputs + 1)


@dataclass(frozen=True)
class DeltaShape:
    """A layer's sizes. Kernels take it as one constexpr."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def num_heads(self) -> int:
        """The heads of q, k and v together."""
        return 2 * self.num_key_heads + self.num_value_heads

    @property
    def group(self) -> int:
        """The adjacent value heads that share a key head."""
        return self.num_value_heads // self.num_key_heads

    @property
    def k_start(self) -> int:
        """The first channel of k."""
        return self.num_key_heads * self.key_dim

    @property
    def v_start(self) -> int:
        return 2 * self.k_start

    @property
    def v_size(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return self.v_start + self.v_size

    @property
    def block_k(self) -> int:
        return max(triton.next_power_of_2(self.key_dim), 16)

    @property
    def block_v(self) -> int:
        return max(triton.next_power_of_2(self.value_dim), 16)

    @property
    def block_d(self) -> int:
        return max(self.block_k, self.block_v)

    def split_heads(self, qkv: Tensor) -> list[Tensor]:
        """Turn [..., channels] into q, k and v, each [..., its heads, its dimension]."""
        parts = qkv.split([self.k_start, self.k_start, self.v_size], -1)
        dims = self.key_dim, self.key_dim, self.value_dim
        return [part.unflatten(-1, (-1, dim)) for part, dim in zip(parts, dims, strict=True)]


class Entry(NamedTuple):
    """Where one entry of a `Batch` lies. The references hold integers here, and kernels scalars."""

    future_index: Any
    first_row: Any
    prefix_len: Any
    num_nodes: Any  # 0 if the entry takes no part
    first_node: Any  # the root's row in the scratch
    snapshot_offset: Any  # tokens from the chunk's start to the snapshot; none is due if not > 0
    snapshot: Any  # the state that receives it


def list_entries(batch: Batch, scratch_start: int) -> Iterator[tuple[int, Entry]]:
    """Yield each entry that has rows, with its index. `scratch_start` is the KV pool's."""
    for index, query_len in positive_counts(batch.query_lens):
        num_drafts = int(batch.scratch_lens[index])
        chunk_len = query_len - num_drafts
        yield index, Entry(
            int(batch.future_indices[index]), int(batch.query_starts[index]), chunk_len - 1,
            num_drafts + 1, int(batch.scratch_starts[index]) - 1 - scratch_start,
            int(batch.snapshot_positions[index] - batch.paged_lens[index]) + chunk_len,
            int(batch.snapshots[index]),
        )  # fmt: skip


@triton.jit
def load_entry(batch, index, scratch_start):
    """Return an entry as `list_entries` does, or with a vector of indices a vector of entries."""
    query_len, num_drafts = tl.load(batch.query_lens + index), tl.load(batch.scratch_lens + index)
    chunk_len = query_len - num_drafts
    chunk_start = tl.load(batch.paged_lens + index) - chunk_len
    return Entry(
        tl.load(batch.future_indices + index).to(tl.int64),
        tl.load(batch.query_starts + index),
        tl.maximum(chunk_len - 1, 0),
        tl.minimum(num_drafts + 1, query_len),
        tl.load(batch.scratch_starts + index) - 1 - scratch_start,
        tl.load(batch.snapshot_positions + index) - chunk_start,
        tl.load(batch.snapshots + index).to(tl.int64),
    )


@triton.jit
def count_entries(batch, B: tl.constexpr):
    """Return the number of entries up to the last that has rows."""
    indices = tl.arange(0, B)
    return tl.max(tl.where(tl.load(batch.query_lens + indices) > 0, indices + 1, 0))


@triton.jit
def qkv_channels(head, SHAPE: tl.constexpr):
    """Return the first channels of the q, k and v that a value head reads."""
    q_start = head // SHAPE.group * SHAPE.key_dim
    return q_start, SHAPE.k_start + q_start, SHAPE.v_start + head * SHAPE.value_dim


@triton.jit
def load_rows(row_ptrs, is_row, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Return the DIM values at each of `row_ptrs`, as [rows, BLOCK_D] with zeros for padding."""
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(row_ptrs[:, None] + offs_d, is_row[:, None] & (offs_d < DIM), other=0)


@triton.jit
def head_state(recurrent_ptr, index, head, SHAPE: tl.constexpr):
    """Return a pointer to one head's part of the state `index`, which is [value_dim, key_dim]."""
    HEAD_SIZE: tl.constexpr = SHAPE.value_dim * SHAPE.key_dim
    return recurrent_ptr + (index * SHAPE.num_value_heads + head) * HEAD_SIZE


@triton.jit
def state_tile(recurrent_ptr, index, head, offs_v, SHAPE: tl.constexpr, start_v=0):
    """Return pointers to a head's rows `start_v + offs_v`, [rows, block_k], and their mask."""
    offs_k = tl.arange(0, SHAPE.block_k)[None, :]
    first_row_ptr = head_state(recurrent_ptr, index, head, SHAPE) + start_v * SHAPE.key_dim
    mask = (start_v + offs_v < SHAPE.value_dim)[:, None] & (offs_k < SHAPE.key_dim)
    return first_row_ptr + (offs_v[:, None] * SHAPE.key_dim + offs_k), mask
