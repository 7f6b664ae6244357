"""One round on the target: take, forward, choose, accept, commit.

Under tensor parallelism rank 0 alone chooses and accepts. The other ranks get its plan, its copy of
the proposals and its runs, and derive their tables from those in integers, so they cannot diverge.
"""

import functools
import operator

import torch
from torch import Tensor

from longstride.config import Config
from longstride.models.decoder import Decoder
from longstride.target_worker.sampling.grammar import Compiler
from longstride.target_worker.sampling.logprobs import PendingScores, Scorer
from longstride.target_worker.sampling.masking import Masking
from longstride.target_worker.sampling.processors import (
    BIAS,
    PENALTIES,
    TRUNCATION,
    LogitsProcessors,
)
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Plan
from longstride.worker.device import ints
from longstride.worker.future_map import FutureMap, Round, entry_capacity, node_capacity
from longstride.worker.graphs import Graphs, live
from longstride.worker.kv_pool import KVPool, empty_batch
from longstride.worker.link.exchange import Exchange
from longstride_kernels.attention.commit_kv import commit_kv
from longstride_kernels.batch.advance import advance
from longstride_kernels.batch.prepare_inputs import prepare_inputs
from longstride_kernels.gemm.linear import linear
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.speculation.accept import accept
from longstride_kernels.speculation.gather_hidden import gather_hidden
from longstride_kernels.speculation.lossy_accept import lossy_accept
from longstride_kernels.speculation.validate_tree import validate_trees
from longstride_kernels.tables import MAX_RUN, Proposals, Trees


class Rank:
    """What every rank does in a round."""

    def __init__(
        self, config: Config, replica: Replica, model: Decoder, aux_layers: tuple[int, ...] = ()
    ) -> None:
        self.config, self.replica, self.model, self.aux_layers = config, replica, model, aux_layers
        head, shape = model.head, model.config
        self.future_map = FutureMap(replica, head.device)
        self.requests, self.entries = self.future_map.requests, self.future_map.entries
        self.exchange = Exchange.allocate(replica, len(aux_layers) * shape.hidden, head.device)
        self.pool = KVPool(shape, replica, replica.max_logit_rows, self.requests)
        self.trees = _empty_trees(replica, head.device)
        # A tree's root goes straight to its page, so the scratch starts at node 1.
        mask = self.trees.ancestry[:, :, 1:]
        self.batch = empty_batch(self.entries.future_indices, replica.max_batch_tokens, mask)
        self.trace = ints(head.device, 2, entry_capacity(replica), MAX_RUN)
        self.paths, self._guesses = self.trace
        self.states = head.new_zeros(replica.max_batch_tokens, shape.hidden)
        self.features = torch.zeros_like(self.exchange.hidden)

    def warm_up(self) -> None:
        graphs = Graphs(self.states.device, not self.config.disable_cuda_graph)
        self._run_take = graphs.capture(self._take, 1)
        self._run_forward = graphs.capture(self._forward, self.replica.max_batch_tokens)
        self._capture_head(graphs)
        self._run_decide = graphs.capture(self._decide, self.replica.max_logit_rows)

    def follow(self, plan: Plan) -> None:
        """Enqueue the round of a rank other than 0."""
        round = self.future_map.load(plan)
        self._run_take(1)
        self._run_forward(round.num_tokens)
        self._run_decide(round.num_nodes)

    def _take(self, _: int) -> None:
        proposals, ranks = self.exchange.proposals, self.model.ranks
        if ranks.size > 1 and self.replica.max_nodes > 1:
            # A late drafter may still be writing, so all ranks check one copy.
            copy = torch.cat([table.view(-1) for table in proposals])
            ranks.broadcast(copy)
            parts = copy.split([table.numel() for table in proposals])
            proposals = Proposals(*map(Tensor.view_as, parts, proposals))
        limits = self.replica.vocab_size, self.replica.max_run
        validate_trees(self.requests, self.entries, proposals, self.trees, *limits)
        if self.replica.max_nodes > 1:
            self._guesses.copy_(self.exchange.guesses)

    def _forward(self, rows: int) -> None:
        requests, trees, batch = self.requests, self.trees, self.batch
        prepare_inputs(
            requests, batch, trees.starts, trees.chunk_lens, rows, trees, self.pool.scratch_start
        )
        rows = live(rows, batch.query_lens)
        last, tapped = self.model(batch.tokens[:rows], self.pool.context(batch), self.aux_layers)
        self.states[:rows] = last
        if tapped:
            torch.cat(tapped, dim=1, out=self.features[:rows])

    def _decide(self, nodes: int) -> None:
        requests, batch, runs = self.requests, self.batch, self.exchange.accepted
        self._accept(nodes)
        self.model.ranks.broadcast(self.exchange.results)
        advance(requests, self.entries, runs)
        if self.replica.max_nodes > 1:
            self.model.ranks.broadcast(self.paths)
            commit_kv(
                self.pool.tensor, requests, batch, runs, self.paths, min(nodes, len(self.paths))
            )
        if self.aux_layers:
            gather_hidden(self.features, batch, self.trees, runs, self.paths, self.exchange.hidden)

    def _capture_head(self, graphs: Graphs) -> None:
        """Only rank 0 has a head."""

    def _accept(self, nodes: int) -> None:
        """Only rank 0 writes the runs and their paths."""


class Verifier(Rank):
    """Rank 0, which also has the logits and all that acts on them."""

    def __init__(
        self,
        config: Config,
        replica: Replica,
        model: Decoder,
        aux_layers: tuple[int, ...],
        compiler: Compiler,
    ) -> None:
        super().__init__(config, replica, model, aux_layers)
        size = replica.max_logit_rows, replica.vocab_size
        self.logits = model.head.new_empty(size, dtype=torch.float32)
        self.controls = LogitsProcessors(self.future_map, self.trees)
        self.masking = Masking(compiler, self.trees)
        self.scorer = Scorer(self.future_map, self.trees, self.batch, self.paths)

    def warm_up(self) -> None:
        super().warm_up()
        if self.logits.is_cuda:
            self.controls.apply(self.logits[:1], BIAS | PENALTIES | TRUNCATION, 1)
            self.masking.warm_up(self.logits)
            self.scorer.score(self.logits[:1], self.paths[0, :1])

    def load(self, plan: Plan) -> Round:
        for admission in plan.admissions:
            self.controls.admit(admission.future_index, admission.job)
            self.masking.admit(admission)
            self.scorer.admit(admission)
        return self.future_map.load(plan)

    def verify(self, round: Round) -> list[PendingScores]:
        """Enqueue the round. Its runs end up in the exchange."""
        slots = [entry.future_index for entry in round.entries]
        steps = functools.reduce(operator.or_, (self.controls.steps[slot] for slot in slots))
        scored = not self.scorer.wanted.keys().isdisjoint(slots)
        self._run_take(1)
        masked = self.masking.begin(round)
        self._run_forward(round.num_tokens)
        self._run_head(round.num_nodes)
        raw = logits = self.logits[: round.num_nodes]
        if scored and (steps or masked):
            raw = logits.clone()
        if masked:
            self.masking.apply(logits)
        self.controls.apply(logits, steps, len(slots))
        if masked:
            self.masking.trim()
        self._run_decide(round.num_nodes)
        if masked:
            self.masking.end(self.exchange.results)
        scores = [self.scorer.score_runs(round, raw, self.exchange.accepted)] if scored else []
        return [*scores, *self.scorer.score_prompts(round, self.states, self.project)]

    def _capture_head(self, graphs: Graphs) -> None:
        self._run_head = graphs.capture(self._head, self.replica.max_logit_rows)

    def _head(self, nodes: int) -> None:
        nodes = live(nodes, self.trees.node_counts)
        self.project(self.states.index_select(0, self.trees.node_rows[:nodes]))

    def project(self, states: Tensor) -> Tensor:
        """Write the logits of `states` to the buffer, with no rounding to 16 bits on a GPU."""
        out = self.logits[: len(states)]
        if states.is_cuda and states.dtype != out.dtype:
            return torch.mm(states, self.model.head.T, out_dtype=out.dtype, out=out)
        return out.copy_(linear(states, self.model.head, None))

    def _accept(self, nodes: int) -> None:
        requests, entries, trees = self.requests, self.entries, self.trees
        config, runs, logits = self.config, self.exchange.accepted, self.logits[:nodes]
        choices = gumbel_topk(logits, requests, trees.node_future_indices, trees.node_positions, 1)[
            0
        ].view(-1)
        passed = None
        if config.lossy:
            single = config.speculative_accept_threshold_single
            acc = config.speculative_accept_threshold_acc
            passed = lossy_accept(logits, requests, trees, choices, single, acc)
        forced = min(config.simulate_accept_length or 0, self.replica.max_run)
        accept(requests, entries, trees, choices, runs, self.paths, forced, passed)


def _empty_trees(replica: Replica, device: torch.device) -> Trees:
    entries, nodes = entry_capacity(replica), node_capacity(replica)
    shapes = {name: [entries] for name in Trees._fields}
    shapes |= {name: [entries, nodes] for name in ("tokens", "parents", "depths")}
    for name in "node_rows", "node_entries", "node_future_indices", "node_positions":
        shapes[name] = [replica.max_logit_rows]
    tables = {name: ints(device, *shape) for name, shape in shapes.items()}
    ancestry = torch.zeros(entries, nodes, nodes, dtype=torch.int8, device=device)
    return Trees(**tables | {"ancestry": ancestry})
