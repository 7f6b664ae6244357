"""EAGLE, EAGLE-3 and standalone models: one pass for each depth of the tree."""

import torch.nn.functional as F
from torch import Tensor, nn

from longstride.drafters.base import ModelDrafter
from longstride.drafters.eagle import Eagle, Eagle3
from longstride.drafters.limits import DraftLimits
from longstride.layers.linear import Linear
from longstride.models.decoder import Decoder
from longstride.models.layers import Context
from longstride.v1.job_pb2 import Replica
from longstride.worker.future_map import FutureMap
from longstride_kernels.gemm.linear import linear
from longstride_kernels.speculation.expand_frontier import Frontier
from longstride_kernels.tables import Batch, Lattice


class _Standalone:
    """A whole model behind EAGLE's interface. It needs no features."""

    def __init__(self, model: Decoder, fp8_head: Linear | None, target_vocab: int) -> None:
        self._model, self._head = model, nn.Parameter(model.head[:target_vocab], False)
        self._fp8_head = fp8_head

    def __call__(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        # The two tables may differ by padding.
        return self._model(tokens.clamp(max=len(self._head) - 1), context)[0]

    def logits(self, states: Tensor) -> Tensor:
        return self._fp8_head(states) if self._fp8_head else linear(states, self._head, None)

    def project(self, features: Tensor) -> Tensor:
        return features

    next_features = project


class StepwiseDrafter(ModelDrafter):
    """`extend` ends on the row that has seen the root, and keeps its state for `propose`."""

    def __init__(
        self,
        model: Eagle | Eagle3 | Decoder,
        fp8_head: Linear | None,
        limits: DraftLimits,
        replica: Replica,
        future_map: FutureMap,
    ) -> None:
        super().__init__(model.config, limits, replica, future_map)
        self.model: Eagle | Eagle3 | _Standalone
        if isinstance(model, Decoder):
            self.model, self.ahead = _Standalone(model, fp8_head, replica.vocab_size), 1
        else:
            self.model, self.shift, self.vocabulary = model, 1, model.vocabulary()
        self._latest = self.pool.tensor.new_zeros(self.spare + 1, model.config.hidden)

    def extend(self, batch: Batch, features: Tensor) -> None:
        tokens, context = batch.tokens[: len(features)], self.pool.context(batch)
        states = self.model(tokens, self.model.project(features), context)
        last_rows = F.relu(batch.query_starts + batch.query_lens - 1)
        self._latest[batch.future_indices.where(batch.query_lens > 0, self.spare)] = states[
            last_rows
        ]

    def propose(self, lattice: Lattice, deepest: int) -> None:
        count, width = len(lattice.tokens), self.limits.frontier
        slots, positions = self.roots(count)
        paged = positions + self.ahead

        def step(depth: int, nodes: Frontier) -> tuple[Tensor, Tensor]:
            assert nodes.features is not None
            rows = self.node_positions[depth - 1 + self.ahead, : count * width]
            context = self.scratch_context(rows, paged, nodes.ancestry[:, :, 1:])  # roots are paged
            features = self.model.next_features(nodes.features.flatten(0, 1))
            states = self.model(nodes.tokens.flatten(), features, context).view(count, width, -1)
            return self.model.logits(states), states

        states = self._latest.index_select(0, slots)[:, None]
        self.explore(lattice, positions, self.model.logits(states), states, step, deepest)
