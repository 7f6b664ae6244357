"""What every draft model's drafter uses: its KV, scratch batches and the lattice."""

import abc
from collections.abc import Callable

import torch
from torch import Tensor

from longstride.drafters.limits import DraftLimits
from longstride.models.config import ModelConfig
from longstride.v1.job_pb2 import Replica
from longstride.worker.device import ints
from longstride.worker.future_map import FutureMap
from longstride.worker.kv_pool import KVPool, PagedContext
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.speculation.expand_frontier import Frontier, expand_frontier
from longstride_kernels.tables import BRANCHES, Batch, Lattice

# (depth, its nodes) -> their logits [entries, nodes, V], and any features for their children
Step = Callable[[int, Frontier], tuple[Tensor, Tensor | None]]


class ModelDrafter(abc.ABC):
    shift = 0  # 1 if a row takes the token after its position
    ahead = 0  # 1 if `extend` also runs the new root
    vocabulary: Tensor | None = None

    def __init__(
        self, shape: ModelConfig, limits: DraftLimits, replica: Replica, future_map: FutureMap
    ) -> None:
        self.limits, self.device = limits, future_map.requests.seq_lens.device
        self.requests, self.entries, self.spare = (
            future_map.requests,
            future_map.entries,
            future_map.spare,
        )
        scratch = replica.max_trees * limits.scratch
        self.pool = KVPool(shape, replica, scratch, self.requests)
        self._layouts: dict[tuple[int, int, int], tuple[Tensor, ...]] = {}
        self.depths = torch.arange(limits.depth + 1, dtype=torch.int32, device=self.device)
        # [depth, node] while exploring. Whole rows keep each depth aligned, as kernels prefer.
        self.node_positions = ints(self.device, limits.depth + 1, replica.max_trees * BRANCHES)
        zeros = ints(self.device, replica.max_trees, 1)
        # The first frontier's tokens, which nothing reads, scores and ancestry.
        self._roots = zeros, zeros.float(), torch.ones_like(zeros, dtype=torch.int8)[:, :, None]

    @abc.abstractmethod
    def extend(self, batch: Batch, features: Tensor) -> None:
        """Extend the KV over the batch's rows, given the target's states for them."""

    @abc.abstractmethod
    def propose(self, lattice: Lattice, deepest: int) -> None:
        """Fill the lattice from state 0, the root, for as many entries as it has."""

    def roots(self, count: int) -> tuple[Tensor, Tensor]:
        """The slots of the first entries, and the positions of their roots."""
        slots = self.entries.future_indices[:count]
        return slots, self.requests.seq_lens.index_select(0, slots)

    def scratch_context(self, positions: Tensor, paged: Tensor, mask: Tensor) -> PagedContext:
        """For rows at `positions`, entry by entry, which are the last of the keys in `mask`."""
        count, rows, keys = mask.shape
        if (count, rows, keys) not in self._layouts:
            entry = torch.arange(
                len(self.entries.future_indices), dtype=torch.int32, device=self.device
            )
            used = (entry < count).int()
            starts = self.pool.scratch_start + entry * self.limits.scratch
            own = torch.arange(keys - rows, keys, dtype=torch.int32, device=self.device)
            kv_slots = (starts[:count, None] + own).flatten()
            self._layouts[count, rows, keys] = (
                entry * rows,
                used * rows,
                starts,
                used * keys,
                kv_slots,
            )
        query_starts, query_lens, starts, counts, kv_slots = self._layouts[count, rows, keys]
        batch = Batch(
            self.entries.future_indices, query_starts, query_lens, paged, starts, counts, mask,
            kv_slots, positions.reshape(-1).contiguous(), kv_slots,
        )  # fmt: skip
        return self.pool.context(batch)

    def slots_of_nodes(self, count: int, nodes: int) -> Tensor:
        return self.entries.future_indices[:count, None].expand(count, nodes).contiguous().view(-1)

    def branches(self, logits: Tensor, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The likeliest tokens at `positions` and their scores, from logits [entries, nodes, V]."""
        logits, positions = logits.flatten(0, 1), positions.flatten()
        return gumbel_topk(logits, self.requests, slots, positions, BRANCHES, self.vocabulary)

    def fill(
        self, lattice: Lattice, states: slice, best: tuple[Tensor, Tensor], successors: Tensor | int
    ) -> None:
        """Write `states`, given their `branches`."""
        for table, values in zip(lattice, best, strict=False):
            table[:, states] = values.view(len(table), -1, BRANCHES)
        lattice.successors[:, states] = successors

    def explore(
        self, lattice: Lattice, positions: Tensor, logits: Tensor, features: Tensor | None,
        step: Step, deepest: int,
    ) -> None:  # fmt: skip
        """From the roots' logits and features, expand the likeliest nodes of each depth in turn."""
        count, width = len(positions), self.limits.frontier
        slots, ladder = self.slots_of_nodes(count, width), self.node_positions[:, : count * width]
        ladder.view(-1, count, width).copy_(self.depths[:, None, None] + positions[:, None])
        best = self.branches(logits, self.entries.future_indices, positions + 1)
        tokens, scores, ancestry = (table[:count] for table in self._roots)
        nodes = Frontier(tokens, scores, ancestry, features)
        for depth in range(1, deepest):
            children = expand_frontier(lattice, nodes, *best, width)
            if logits.is_cpu and children.scores.max() <= self.entries.min_score:
                break  # No deeper node would be kept, and a CPU can see that for free.
            logits, features = step(depth, children)
            nodes = children._replace(features=features)
            best = self.branches(logits, slots, ladder[depth + 1])
        self.fill(lattice, nodes.states, best, -1)
