"""DFlash and DSpark: one pass over a block of masks predicts every depth."""

from dataclasses import replace

import torch
from torch import Tensor

from longstride.drafters.base import ModelDrafter
from longstride.drafters.dflash import DFlash
from longstride.drafters.limits import DraftLimits
from longstride.v1.job_pb2 import Replica
from longstride.worker.future_map import FutureMap
from longstride_kernels.speculation.expand_frontier import Frontier
from longstride_kernels.tables import Batch, Lattice


class BlockDrafter(ModelDrafter):
    def __init__(
        self, model: DFlash, limits: DraftLimits, replica: Replica, future_map: FutureMap
    ) -> None:
        super().__init__(model.config, limits, replica, future_map)
        self.model, self.vocabulary = model, model.vocabulary()
        self._offsets = torch.arange(model.options.block, dtype=torch.int32, device=self.device)
        distances = self._offsets[:, None] - self._offsets
        self._mask = torch.where(distances >= 0, distances + 1, distances - 1).to(torch.int8)
        if model.options.shared_window:
            self._mask = self._mask.sign()  # No window hides a row of the block.
        # In DFlash's lattice, state j holds depth j + 1 whatever came before it.
        after = self.depths[1:]
        self._successors = after.where(after < self.depths[:, None], -1)  # [deepest, state]

    def extend(self, batch: Batch, features: Tensor) -> None:
        self.model.extend(features, self.pool.context(batch))

    def propose(self, lattice: Lattice, deepest: int) -> None:
        model, count = self.model, len(lattice.tokens)
        slots, positions = self.roots(count)
        roots = self.requests.tokens[slots, positions]
        mask = self._mask.expand(count, -1, -1)
        context = self.scratch_context(positions[:, None] + self._offsets, positions, mask)
        if model.options.shared_window:
            before = (positions - 1)[:, None].repeat(1, model.options.block)
            context = replace(context, viewpoints=before.flatten())
        states = model(model.block_tokens(roots).flatten(), context)
        logits = model.logits(states[:, :deepest])
        if (markov := model.markov_head) is None:
            positions = positions[:, None] + self.depths[1 : deepest + 1]
            best = self.branches(logits, self.slots_of_nodes(count, deepest), positions)
            self.fill(lattice, slice(deepest), best, self._successors[deepest, :deepest, None])
            return

        def given(depth: int, tokens: Tensor) -> Tensor:
            return logits[:, depth, None] + markov(tokens)

        def step(depth: int, nodes: Frontier) -> tuple[Tensor, None]:
            return given(depth, nodes.tokens), None

        self.explore(lattice, positions, given(0, roots[:, None]), None, step, deepest)
