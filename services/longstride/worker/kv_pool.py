"""A model's keys and values: pages, then one round's scratch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from longstride.models.config import ModelConfig
from longstride.models.layers import Attention
from longstride.v1.job_pb2 import Replica
from longstride.worker.device import ints
from longstride.worker.future_map import position_capacity
from longstride_kernels.attention.paged import paged_attention
from longstride_kernels.attention.rope import rope_and_store
from longstride_kernels.elementwise.combine import GemmOutput
from longstride_kernels.operation import Memo
from longstride_kernels.tables import Batch, Requests


class KVPool:
    def __init__(
        self, shape: ModelConfig, replica: Replica, scratch: int, requests: Requests
    ) -> None:
        """`scratch` slots follow the pages."""
        device = requests.seq_lens.device
        self.scratch_start = replica.pages * replica.page_size
        slots = self.scratch_start + scratch
        size = shape.layers, 2, slots, shape.kv_heads, shape.head_dim
        self.tensor = torch.empty(size, dtype=getattr(torch, replica.dtype), device=device)
        self.rope = shape.rope_table(position_capacity(replica), device)
        self.requests = requests

    def context(self, batch: Batch) -> "PagedContext":
        return PagedContext(self, batch)


@dataclass(frozen=True)
class PagedContext:
    """Serves one pass."""

    pool: KVPool
    batch: Batch
    viewpoints: Tensor | None = None  # where the rows' windows end, if not at their positions
    _memo: Memo = field(default_factory=dict)

    def attend(self, layer: Attention, qkv: GemmOutput) -> Tensor:
        planes, requests = self.pool.tensor[layer.index], self.pool.requests
        queries = rope_and_store(qkv, planes, self.batch, self.pool.rope, layer.norms, self._memo)
        batch = self.batch
        if self.viewpoints is not None:
            batch = batch._replace(positions=self.viewpoints)
        mixed = paged_attention(
            queries, planes, batch, requests, layer.window, layer.causal, self._memo
        )
        return mixed.flatten(1)

    def store(self, layer: Attention, kv: GemmOutput) -> None:
        planes = self.pool.tensor[layer.index]
        rope_and_store(kv, planes, self.batch, self.pool.rope, layer.norms, self._memo)


def empty_batch(slots: Tensor, rows: int, mask: Tensor | None = None) -> Batch:
    """Buffers for `lay_out` to fill."""
    device = slots.device
    if mask is None:
        mask = torch.zeros(1, 1, 1, dtype=torch.int8, device=device)
    query_starts, query_lens, paged, scratch_starts, scratch_lens = ints(device, 5, len(slots))
    tokens, positions, kv_slots = (ints(device, rows) for _ in range(3))
    return Batch(
        slots, query_starts, query_lens, paged, scratch_starts, scratch_lens, mask,
        tokens, positions, kv_slots,
    )  # fmt: skip
