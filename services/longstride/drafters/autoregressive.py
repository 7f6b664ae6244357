"""Drafts with one pass for each depth of the tree, as EAGLE heads and standalone models do."""

import abc
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from longstride.drafters.base import Drafter
from longstride.drafters.runner import DraftLimits, DraftRunner
from longstride.layers.forward_batch import ForwardBatch, PagedBatch
from longstride_kernels.speculation.expand_frontier import Frontier
from longstride_kernels.tables import Batch, Lattice


class AutoregressiveDrafter(Drafter):
    """The last token that `extend` runs is the next root, so its output gives depth 1.

    That output is kept, and `propose` runs one pass for each further depth.
    """

    default_depth: ClassVar[int] = 8

    @abc.abstractmethod
    def forward(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """Run `tokens` [T], each with the `hidden` [T, width] before it. Return [T, hidden]."""

    @abc.abstractmethod
    def compute_logits(self, states: Tensor) -> Tensor:
        """Turn `states` [..., hidden] from `forward` into [..., vocab_size]."""

    def hidden_from_target(self, aux_hidden: Tensor) -> Tensor:
        """Turn the target's states into `forward`'s `hidden`, for committed tokens."""
        return aux_hidden

    def hidden_from_parent(self, states: Tensor) -> Tensor:
        """Turn the parents' `states` into `forward`'s `hidden`, for draft tokens."""
        return states

    def limits(self, on_gpu: bool) -> DraftLimits:
        depth, frontier = self.max_depth(self.default_depth), self.frontier_size(on_gpu)
        return DraftLimits(depth, frontier, scratch=(depth - 1) * frontier, logit_rows=frontier)

    def start(self, runner: DraftRunner) -> None:
        super().start(runner)
        # [R, hidden]: for each request, the output whose logits give the root's children.
        shape = runner.padding_index + 1, self.model.config.hidden_size
        self._root_hidden = self.lm_head_weight.new_zeros(shape)

    def extend(self, layout: Batch, num_tokens: int, aux_hidden: Tensor) -> None:
        hidden = self.hidden_from_target(aux_hidden[:num_tokens])
        states = self.forward(
            layout.tokens[:num_tokens], hidden, PagedBatch(self.runner.pool, layout)
        )
        last_tokens = F.relu(layout.query_starts + layout.query_lens - 1)
        future_indices = layout.future_indices.where(
            layout.query_lens > 0, self.runner.padding_index
        )
        self._root_hidden[future_indices] = states[last_tokens]

    def propose(self, lattice: Lattice, depth: int) -> None:
        runner, num_trees = self.runner, len(lattice.tokens)
        width, past_root = runner.limits.frontier, int(self.extends_through_root)
        future_indices, root_positions = runner.roots(num_trees)
        paged_lens = root_positions + past_root

        def step(level: int, frontier: Frontier) -> tuple[Tensor, Tensor]:
            assert frontier.hidden_states is not None
            # EAGLE stores a token one position early, and a standalone model does not.
            positions = runner.node_positions[level - 1 + past_root, : num_trees * width]
            mask = frontier.ancestry[:, :, 1:]  # The roots' K and V are in pages.
            batch = runner.scratch_batch(positions, paged_lens, mask)
            hidden = self.hidden_from_parent(frontier.hidden_states.flatten(0, 1))
            states = self.forward(frontier.tokens.flatten(), hidden, batch).view(
                num_trees, width, -1
            )
            return self.compute_logits(states), states

        states = self._root_hidden.index_select(0, future_indices)[:, None]
        runner.explore(lattice, root_positions, self.compute_logits(states), states, step, depth)
