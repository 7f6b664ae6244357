"""Tells the layers where the tokens of a forward pass lie, and what each attends to."""

import enum
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from longstride.layers.kv_pool import KVPool
from longstride.layers.rotary import RopeTables
from longstride_kernels.operation import PassCache
from longstride_kernels.tables import Batch

NARROW_NODES = 16


class ForwardMode(enum.Enum):
    """What the host knows about all entries of a pass. A hybrid's layers pick their kernels by it.

    Each mode is also right for the passes of those before it. The two VERIFY modes differ only in
    the tiles of attention.
    """

    DECODE = enum.auto()  # lone roots, none of which a grammar can hold back
    VERIFY_NARROW = enum.auto()  # trees of up to NARROW_NODES nodes
    VERIFY = enum.auto()  # any trees
    MIXED = enum.auto()  # trees and prefill chunks


@dataclass(frozen=True)
class PagedBatch:
    """One pass in serving. Tokens are packed as [T, ...], and attend to the KV pool."""

    pool: KVPool
    layout: Batch
    mode: ForwardMode = ForwardMode.MIXED
    window_ends: Tensor | None = None  # [T] where each sliding window ends, if not at its token
    # On a CPU, what layers with equal configs compute only once in a pass.
    pass_caches: defaultdict[Hashable, PassCache] = field(default_factory=lambda: defaultdict(dict))


@dataclass(frozen=True)
class DenseBatch:
    """One pass in training, with gradients. Tokens are padded as [sequences, length, ...]."""

    rope_tables: RopeTables
    positions: Tensor  # [length] or [sequences, length]
    # By layer: the keys and values of earlier passes, to which this one appends. None keeps none.
    past: dict[int, tuple[Tensor, Tensor]] | None = None
    mask: Tensor | None = None  # [sequences, length, keys] bool, true if visible; None is causal


ForwardBatch = PagedBatch | DenseBatch


def empty_batch(future_indices: Tensor, max_tokens: int, mask: Tensor | None = None) -> Batch:
    """Allocate the layout that `prepare_inputs` fills, around `future_indices` [B]."""
    zeros = future_indices.new_zeros
    if mask is None:
        mask = zeros(1, 1, 1, dtype=torch.int8)
    by_entry, by_token = zeros(5, len(future_indices)), (zeros(max_tokens) for _ in range(3))
    query_starts, query_lens, paged_lens, scratch_starts, scratch_lens = by_entry
    tokens, positions, slot_mapping = by_token
    return Batch(
        future_indices, query_starts, query_lens, paged_lens, scratch_starts, scratch_lens, mask,
        tokens, positions, slot_mapping, parents=zeros(0, 0),
        snapshot_positions=zeros(0), snapshots=zeros(0),
    )  # fmt: skip
