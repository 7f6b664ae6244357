"""What every draft model's drafter uses: its KV, scratch batches and the lattice."""

import abc
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.models.shape import Shape
from longstride.v1.job_pb2 import Replica
from longstride.worker.draft_limits import DraftLimits
from longstride.worker.future_map import FutureMap
from longstride.worker.kv_pool import KVPool, PagedContext
from longstride_kernels.choose import choose
from longstride_kernels.tables import BRANCHES, Batch, Lattice

# (depth, tokens [entries, frontier], each one's parent in the frontier before) -> their logits
Step = Callable[[int, Tensor, Tensor], Tensor]


class ModelDrafter(abc.ABC):
    shift = 0  # 1 if a row takes the token after its position
    ahead = 0  # 1 if `absorb` also runs the new root
    vocabulary: Tensor | None = None

    def __init__(
        self, shape: Shape, limits: DraftLimits, replica: Replica, futures: FutureMap, like: Tensor
    ) -> None:
        self.limits, self.device = limits, like.device
        self.requests, self.entries, self.spare = futures.requests, futures.entries, futures.spare
        scratch = replica.max_trees * limits.scratch
        self.pool = KVPool(shape, replica, scratch, like, self.requests)
        self._layouts: dict[tuple[int, int, int], tuple[Tensor, ...]] = {}

    @abc.abstractmethod
    def absorb(self, batch: Batch, features: Tensor) -> None:
        """Extend the KV over the batch's rows, given the target's states for them."""

    @abc.abstractmethod
    def propose(self, lattice: Lattice, deepest: int) -> None:
        """Fill the lattice from state 0, the root, for as many entries as it has."""

    def roots(self, count: int) -> tuple[Tensor, Tensor]:
        """The slots of the first entries, and the positions of their roots."""
        slots = self.entries.slots[:count]
        return slots, self.requests.length.index_select(0, slots)

    def scratch_context(self, positions: Tensor, paged: Tensor, mask: Tensor) -> PagedContext:
        """For rows at `positions` [entries, rows], which are the last of the keys in `mask`."""
        count, rows, keys = mask.shape
        if (count, rows, keys) not in self._layouts:
            entry = torch.arange(len(self.entries.slots), dtype=torch.int32, device=self.device)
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
        row_starts, row_counts, starts, counts, kv_slots = self._layouts[count, rows, keys]
        batch = Batch(
            self.entries.slots, row_starts, row_counts, paged, starts, counts, mask,
            kv_slots, positions.reshape(-1).contiguous(), kv_slots,
        )  # fmt: skip
        return self.pool.context(batch)

    def fill(self, lattice: Lattice, first: int, logits: Tensor, positions: Tensor) -> None:
        """Write states from `first` on, given their logits [entries, states, V] at `positions`."""
        count, states, _ = logits.shape
        slots = self.entries.slots[:count, None].expand(count, states).reshape(-1).contiguous()
        positions = positions.expand(count, states).reshape(-1).contiguous()
        best = choose(
            logits.flatten(0, 1), self.requests, slots, positions, BRANCHES, self.vocabulary
        )
        for table, values in zip(lattice, best, strict=False):
            table[:, first : first + states] = values.view(count, states, BRANCHES)

    def explore(
        self, lattice: Lattice, positions: Tensor, logits: Tensor, step: Step, deepest: int
    ) -> None:
        """From the roots' logits, expand the likeliest nodes of each depth in turn."""
        count, width = len(positions), self.limits.frontier
        lattice.successors[:, : self.limits.states] = -1
        self.fill(lattice, 0, logits, positions[:, None] + 1)
        scores, states = logits.new_zeros(count, 1, dtype=torch.float32), slice(0, 1)
        for depth in range(1, deepest):
            paths = scores[:, :, None] + lattice.scores[:, states]
            scores, edges = paths.flatten(1).topk(width)
            if scores.is_cpu and scores.max() <= self.entries.min_score:
                break  # No deeper node would be kept, and a CPU can see that for free.
            first = states.stop
            numbers = torch.arange(first, first + width, dtype=torch.int32, device=self.device)
            lattice.successors[:, states].flatten(1).scatter_(1, edges, numbers.expand(count, -1))
            tokens = F.relu(lattice.tokens[:, states].flatten(1).gather(1, edges))
            logits = step(depth, tokens, edges // BRANCHES)
            self.fill(lattice, first, logits, positions[:, None] + (depth + 1))
            states = slice(first, first + width)
