"""The part of a round that every tensor-parallel rank runs: validate, forward, commit.

Only rank 0, the Verifier, samples and accepts. The other ranks get its plan, its copy of the
proposals and what it accepted. They derive their tables from those in integers, so cannot diverge.
"""

from functools import partial

import torch
from torch import Tensor

from longstride.config import Config
from longstride.layers.forward_batch import NARROW_NODES, ForwardMode, PagedBatch, empty_batch
from longstride.models.decoder import Decoder
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Plan
from longstride.worker.caches import allocate_pool
from longstride.worker.device import zeros_int32
from longstride.worker.future_map import FutureMap, Round, entry_capacity, node_capacity
from longstride.worker.graphs import GraphRunner, Stage, num_rows_to_run
from longstride.worker.link.exchange import Exchange
from longstride_kernels.batch.advance import advance
from longstride_kernels.batch.prepare_inputs import prepare_inputs
from longstride_kernels.speculation.gather_hidden import gather_hidden
from longstride_kernels.speculation.validate_tree import validate_trees
from longstride_kernels.tables import MAX_RUN, Proposals, Trees


class ModelRunner:
    """Holds the round's buffers, and each stage as a CUDA graph once `warm_up` has captured it.

    A stage such as `_forward` is given the size of its graph, which is an upper bound.
    """

    # Each replays the graph of the method whose name follows `_run`.
    _run_validate: Stage
    _run_forward: dict[ForwardMode, Stage]
    _run_sample_and_commit: Stage

    def __init__(
        self, config: Config, replica: Replica, model: Decoder, aux_layers: tuple[int, ...] = ()
    ) -> None:
        """`aux_layers` are the layers whose input the drafter reads."""
        self.config, self.replica, self.model, self.aux_layers = config, replica, model, aux_layers
        device, hidden_size = model.head.device, model.config.hidden_size
        self.future_map = FutureMap(replica, device)
        self.requests, self.entries = self.future_map.requests, self.future_map.entries
        self.exchange = Exchange.allocate(replica, len(aux_layers) * hidden_size, device)
        self.pool = allocate_pool(model, replica, replica.max_logit_rows, self.requests)
        self.trees = _empty_trees(replica, device)
        # A tree's root goes straight to its page, so the scratch starts at node 1.
        mask = self.trees.ancestry[:, :, 1:]
        self.batch = empty_batch(
            self.entries.future_indices, replica.max_batch_tokens, mask
        )._replace(
            parents=self.trees.parents,
            snapshot_positions=self.future_map.snapshot_positions,
            snapshots=self.future_map.snapshots,
        )
        # [2, B, MAX_RUN], one buffer so that one copy takes it to the host: each entry's accepted
        # nodes, root first, and the tokens that suffix matching guessed for it.
        self.paths_and_guesses = zeros_int32(device, 2, entry_capacity(replica), MAX_RUN)
        self.paths, self._suffix_guesses = self.paths_and_guesses
        # [T, hidden]: the final states of the latest pass.
        self.hidden_states = model.head.new_zeros(replica.max_batch_tokens, hidden_size)
        # [T, len(aux_layers) * hidden]: its states that the drafter reads.
        self.aux_hidden = torch.zeros_like(self.exchange.aux_hidden)

    def warm_up(self) -> None:
        graphs = GraphRunner(self.hidden_states.device, not self.config.disable_cuda_graph)
        self._run_validate = graphs.capture(self._validate, 1)
        self._capture_forward(graphs)
        self._capture_logits(graphs)
        self._run_sample_and_commit = graphs.capture(
            self._sample_and_commit, self.replica.max_logit_rows
        )

    def load(self, plan: Plan) -> Round:
        """Enqueue the plan's changes to the device's tables and recurrent states."""
        for admission in plan.admissions:
            source = self.future_map.snapshot_state(admission.snapshot)
            self.pool.restore(
                admission.future_index, source if admission.HasField("snapshot") else None
            )
        return self.future_map.load(plan)

    def follow(self, plan: Plan) -> None:
        """Enqueue a round on a rank other than 0. `Verifier.verify` is rank 0's counterpart."""
        round = self.load(plan)
        self._run_validate(1)
        self._run_forward[round.mode](round.num_tokens)
        self._run_sample_and_commit(round.num_nodes)

    def _capture_forward(self, graphs: GraphRunner) -> None:
        """Capture MIXED, which suits any pass. Recurrent layers are faster in the other modes."""
        replica = self.replica
        mixed = graphs.capture(partial(self._forward, ForwardMode.MIXED), replica.max_batch_tokens)
        self._run_forward = dict.fromkeys(ForwardMode, mixed)
        max_tokens = {
            ForwardMode.VERIFY: replica.max_logit_rows if replica.max_nodes > NARROW_NODES else 0,
            ForwardMode.VERIFY_NARROW: replica.max_logit_rows,
            ForwardMode.DECODE: min(replica.max_running_requests, replica.max_logit_rows),
        }
        for mode, limit in max_tokens.items():
            if limit and self.pool.is_recurrent:
                self._run_forward[mode] = graphs.capture(partial(self._forward, mode), limit)

    def _validate(self, _: int) -> None:
        """Copy the drafter's proposals into `trees`. A malformed tree keeps only its root."""
        proposals, tp = self.exchange.proposals, self.model.tp
        if tp.size > 1 and self.replica.max_nodes > 1:
            # A late drafter may still be writing, so all ranks check one copy.
            copy = torch.cat([table.view(-1) for table in proposals])
            tp.broadcast(copy)
            parts = copy.split([table.numel() for table in proposals])
            proposals = Proposals(*map(Tensor.view_as, parts, proposals))
        limits = self.replica.vocab_size, self.replica.max_run
        validate_trees(self.requests, self.entries, proposals, self.trees, *limits)
        if self.replica.max_nodes > 1:
            self._suffix_guesses.copy_(self.exchange.guesses)

    def _forward(self, mode: ForwardMode, num_tokens: int) -> None:
        """Pack the prompt chunks and trees into one batch, and run the model on it."""
        trees, batch = self.trees, self.batch
        chunks = trees.chunk_starts, trees.chunk_lens
        prepare_inputs(self.requests, batch, *chunks, num_tokens, trees, self.pool.scratch_start)
        num_tokens = num_rows_to_run(num_tokens, batch.query_lens)
        tokens = batch.tokens[:num_tokens]
        final, aux = self.model(tokens, PagedBatch(self.pool, batch, mode), self.aux_layers)
        self.hidden_states[:num_tokens] = final
        if aux:
            torch.cat(aux, dim=1, out=self.aux_hidden[:num_tokens])

    def _sample_and_commit(self, num_nodes: int) -> None:
        """Find each tree's accepted path, and make it part of its request and of the caches."""
        tp, accepted, max_entries = self.model.tp, self.exchange.accepted, 0
        self._sample_and_accept(num_nodes)
        tp.broadcast(self.exchange.accepted_buffer)
        advance(self.requests, self.entries, accepted)
        if self.replica.max_nodes > 1:
            tp.broadcast(self.paths)
            max_entries = min(num_nodes, len(self.paths))
        self.pool.commit(self.batch, accepted, self.paths, max_entries)
        if self.aux_layers:
            for_drafter = self.exchange.aux_hidden
            gather_hidden(
                self.aux_hidden, self.batch, self.trees, accepted, self.paths, for_drafter
            )

    def _capture_logits(self, graphs: GraphRunner) -> None:
        """Do nothing here, since only rank 0 has the head."""

    def _sample_and_accept(self, num_nodes: int) -> None:
        """Do nothing here, since only rank 0 writes `exchange.accepted` and `paths`."""


def _empty_trees(replica: Replica, device: torch.device) -> Trees:
    entries, nodes = entry_capacity(replica), node_capacity(replica)
    shapes = {name: [entries] for name in Trees._fields}
    shapes |= {name: [entries, nodes] for name in ("tokens", "parents", "depths")}
    for name in "node_rows", "node_entries", "node_future_indices", "node_positions":
        shapes[name] = [replica.max_logit_rows]
    tables = {name: zeros_int32(device, *shape) for name, shape in shapes.items()}
    ancestry = torch.zeros(entries, nodes, nodes, dtype=torch.int8, device=device)
    return Trees(**tables | {"ancestry": ancestry})
