"""What every drafter uses while it serves: its KV pool, scratch batches and the lattice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.layers.forward_batch import PagedBatch, empty_batch
from longstride.models.base import Model
from longstride.v1.job_pb2 import Replica
from longstride.worker.caches import allocate_pool
from longstride.worker.device import zeros_int32
from longstride.worker.future_map import FutureMap
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.speculation.expand_frontier import Frontier, expand_frontier
from longstride_kernels.tables import BRANCHES, Batch, Lattice

# Given a depth and its frontier, returns the nodes' logits [num_trees, nodes, vocab_size], and any
# hidden states [num_trees, nodes, hidden] that their children need.
Step = Callable[[int, Frontier], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class DraftLimits:
    """How deep and wide a drafter explores. The target worker plans memory with it."""

    depth: int
    frontier: int  # nodes expanded at each depth
    scratch: int  # KV slots for each request
    logit_rows: int  # rows of logits alive at once, for each request

    @property
    def num_states(self) -> int:
        """The lattice's states for each request."""
        return 1 + (self.depth - 1) * self.frontier


class TopTokens(NamedTuple):
    tokens: Tensor  # [num_trees * nodes, BRANCHES] each node's likeliest children
    scores: Tensor  # their log-probabilities, the same shape


class DraftRunner:
    """`num_trees` counts the entries that may have drafts, which come first in a round."""

    def __init__(
        self,
        model: Model,
        limits: DraftLimits,
        token_map: Tensor | None,
        replica: Replica,
        future_map: FutureMap,
    ) -> None:
        self.limits, self.token_map = limits, token_map
        self.requests, self.entries = future_map.requests, future_map.entries
        self.padding_index, self.device = (
            future_map.padding_index,
            self.requests.num_computed_tokens.device,
        )
        self.pool = allocate_pool(model, replica, replica.max_trees * limits.scratch, self.requests)
        # 0, 1, ... up to the greatest depth.
        self.depths = torch.arange(limits.depth + 1, dtype=torch.int32, device=self.device)
        # [depth + 1, max_trees * BRANCHES]: in `explore`, row d has the position of each frontier
        # node of depth d. Whole rows keep each depth aligned, as kernels prefer.
        self.node_positions = zeros_int32(
            self.device, limits.depth + 1, replica.max_trees * BRANCHES
        )
        self._layouts: dict[torch.Size, Batch] = {}
        zeros = zeros_int32(self.device, replica.max_trees, 1)
        # The root frontier's tokens, which nothing reads, its scores and its ancestry.
        self._root_frontier = (
            zeros,
            zeros.float(),
            torch.ones_like(zeros, dtype=torch.int8)[:, :, None],
        )

    def roots(self, num_trees: int) -> tuple[Tensor, Tensor]:
        """Return the entries' future indices and their roots' positions, both [num_trees]."""
        future_indices = self.entries.future_indices[:num_trees]
        return future_indices, self.requests.num_computed_tokens.index_select(0, future_indices)

    def scratch_batch(self, positions: Tensor, paged_lens: Tensor, mask: Tensor) -> PagedBatch:
        """Lay out a pass over draft tokens, whose K and V go to the scratch.

        `mask` [num_trees, queries, keys] is as in `Batch`. The queries are the last of its keys.
        `positions` holds theirs, entry after entry. `paged_lens` is [num_trees].
        """
        if mask.shape not in self._layouts:
            self._layouts[mask.shape] = self._scratch_layout(*mask.shape)
        layout = self._layouts[mask.shape]._replace(
            paged_lens=paged_lens, mask=mask, positions=positions.reshape(-1).contiguous()
        )
        return PagedBatch(self.pool, layout)

    def _scratch_layout(self, num_trees: int, queries: int, keys: int) -> Batch:
        """Return a `Batch` with the fields that depend only on its shape.

        Its tokens, parents and snapshots stay empty: a drafter's layers read none of them.
        """
        capacity = len(self.entries.future_indices)
        entry = torch.arange(capacity, dtype=torch.int32, device=self.device)
        used = (entry < num_trees).int()
        starts = self.pool.scratch_start + entry * self.limits.scratch
        offsets = torch.arange(keys - queries, keys, dtype=torch.int32, device=self.device)
        return empty_batch(self.entries.future_indices, max_tokens=0)._replace(
            query_starts=entry * queries,
            query_lens=used * queries,
            scratch_starts=starts,
            scratch_lens=used * keys,
            slot_mapping=(starts[:num_trees, None] + offsets).flatten(),
        )

    def node_future_indices(self, num_trees: int, nodes: int) -> Tensor:
        """Return [num_trees * nodes]: each entry's future index, once for each of its nodes."""
        future_indices = self.entries.future_indices[:num_trees, None]
        return future_indices.expand(num_trees, nodes).contiguous().view(-1)

    def top_tokens(self, logits: Tensor, future_indices: Tensor, positions: Tensor) -> TopTokens:
        """Rank `logits` [num_trees, nodes, vocab_size] under the target's own sampling noise.

        The other arguments have a value for each node. `positions` are those of its children.
        """
        logits, positions = logits.flatten(0, 1), positions.flatten()
        return TopTokens(
            *gumbel_topk(logits, self.requests, future_indices, positions, BRANCHES, self.token_map)
        )

    def write_states(
        self, lattice: Lattice, states: slice, top: TopTokens, successors: Tensor | int
    ) -> None:
        """Write `states` of each tree. `successors` broadcasts to [num_trees, states, BRANCHES]."""
        for table, values in zip((lattice.tokens, lattice.scores), top, strict=True):
            table[:, states] = values.view(len(table), -1, BRANCHES)
        lattice.successors[:, states] = successors

    def explore(
        self, lattice: Lattice, positions: Tensor, logits: Tensor, hidden: Tensor | None,
        step: Step, depth: int,
    ) -> None:  # fmt: skip
        """Fill the lattice as EAGLE-2 does: `step` expands the likeliest nodes of each depth.

        It starts from the roots' `positions`, `logits` [num_trees, 1, vocab_size] and `hidden`.
        """
        num_trees, width = len(positions), self.limits.frontier
        future_indices = self.node_future_indices(num_trees, width)
        by_depth = self.node_positions[:, : num_trees * width]
        by_depth.view(-1, num_trees, width).copy_(self.depths[:, None, None] + positions[:, None])
        top = self.top_tokens(logits, self.entries.future_indices, positions + 1)
        tokens, scores, ancestry = (table[:num_trees] for table in self._root_frontier)
        frontier = Frontier(tokens, scores, ancestry, hidden)
        for level in range(1, depth):
            children = expand_frontier(lattice, frontier, *top, width)
            if logits.is_cpu and children.path_scores.max() <= self.entries.min_score:
                break  # No deeper node would be kept, and a CPU can see that without a wait.
            logits, hidden = step(level, children)
            frontier = children._replace(hidden_states=hidden)
            top = self.top_tokens(logits, future_indices, by_depth[level + 1])
        self.write_states(lattice, frontier.lattice_states, top, -1)
