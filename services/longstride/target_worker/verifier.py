"""One round on the target: take, forward, choose, accept, commit."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.config import Config
from longstride.models.decoder import Decoder
from longstride.v1.job_pb2 import Job, Replica
from longstride.worker.device import ints
from longstride.worker.exchange import Exchange
from longstride.worker.future_map import FutureMap, Round, entry_capacity, node_capacity
from longstride.worker.graphs import Graphs, live
from longstride.worker.kv_pool import KVPool, empty_batch
from longstride_kernels.accept import accept
from longstride_kernels.advance import advance
from longstride_kernels.choose import choose
from longstride_kernels.commit import commit
from longstride_kernels.layout import lay_out
from longstride_kernels.pack import pack
from longstride_kernels.tables import MAX_RUN, Trees
from longstride_kernels.take import take
from longstride_kernels.truncate import truncate


class Verifier:
    def __init__(
        self, config: Config, replica: Replica, model: Decoder, taps: tuple[int, ...]
    ) -> None:
        self.config, self.replica, self.model, self.taps = config, replica, model, taps
        head, shape = model.head, model.shape
        self.futures = FutureMap(replica, head.device)
        self.requests, self.entries = self.futures.requests, self.futures.entries
        self.exchange = Exchange.allocate(replica, len(taps) * shape.hidden, head.device)
        self.pool = KVPool(shape, replica, replica.max_logit_rows, head, self.requests)
        self.trees = _empty_trees(replica, head.device)
        # A tree's root goes straight to its page, so the scratch starts at node 1.
        mask = self.trees.ancestry[:, :, 1:]
        self.batch = empty_batch(self.entries.slots, replica.max_rows, mask)
        self.paths = ints(head.device, entry_capacity(replica), MAX_RUN)
        self.states = head.new_zeros(replica.max_rows, shape.hidden)
        self.features = torch.zeros_like(self.exchange.hidden)
        self.logits = head.new_empty(replica.max_logit_rows, shape.vocab, dtype=torch.float32)

    def warm_up(self) -> None:
        graphs = Graphs(self.states.device, not self.config.disable_cuda_graph)
        self._run_forward = graphs.capture(self._forward, self.replica.max_rows)
        self._run_head = graphs.capture(self._head, self.replica.max_logit_rows)
        self._run_decide = graphs.capture(self._decide, self.replica.max_logit_rows)
        truncate(self.logits[:1], self.requests, self.trees.node_slots[:1].fill_(-1))

    def verify(self, round: Round) -> None:
        """Enqueue the round. Its runs end up in the exchange."""
        jobs = [self.futures.jobs[entry.future_index] for entry in round.entries]
        self._run_forward(round.rows)
        self._run_head(round.nodes)
        # Steps that only some requests need run between the graphs, in the rounds that have one.
        if any(map(_truncates, jobs)):
            truncate(self.logits[: round.nodes], self.requests, self.trees.node_slots)
        self._run_decide(round.nodes)

    def _forward(self, rows: int) -> None:
        requests, trees, batch, replica = self.requests, self.trees, self.batch, self.replica
        proposals = self.exchange.proposals
        take(requests, self.entries, proposals, trees, replica.vocab_size, replica.max_run)
        lay_out(requests, batch, trees.starts, trees.chunks, rows, trees, self.pool.scratch_start)
        rows = live(rows, batch.row_counts)
        last, tapped = self.model(batch.tokens[:rows], self.pool.context(batch), self.taps)
        self.states[:rows] = last
        if tapped:
            torch.cat(tapped, dim=1, out=self.features[:rows])

    def _head(self, nodes: int) -> None:
        nodes = live(nodes, self.trees.node_counts)
        self.project(self.states.index_select(0, self.trees.node_rows[:nodes]))

    def project(self, states: Tensor) -> Tensor:
        """Write the logits of `states` to the buffer, with no rounding to 16 bits on a GPU."""
        out = self.logits[: len(states)]
        if states.is_cuda and states.dtype != out.dtype:
            return torch.mm(states, self.model.head.T, out_dtype=out.dtype, out=out)
        return out.copy_(F.linear(states, self.model.head))

    def _decide(self, nodes: int) -> None:
        requests, entries, trees, batch = self.requests, self.entries, self.trees, self.batch
        runs, forced = self.exchange.runs, self.config.simulate_accept_length or 0
        choices, _ = choose(
            self.logits[:nodes], requests, trees.node_slots, trees.node_positions, 1
        )
        accept(
            requests,
            entries,
            trees,
            choices.view(-1),
            runs,
            self.paths,
            min(forced, self.replica.max_run),
        )
        advance(requests, entries, runs)
        if self.replica.max_nodes > 1:
            commit(self.pool.tensor, requests, batch, runs, self.paths, min(nodes, len(self.paths)))
        if self.taps:
            pack(self.features, batch, trees, runs, self.paths, self.exchange.hidden)


def _truncates(job: Job) -> bool:
    return job.temperature > 0 and (job.top_k > 0 or job.top_p < 1 or job.min_p > 0)


def _empty_trees(replica: Replica, device: torch.device) -> Trees:
    entries, nodes = entry_capacity(replica), node_capacity(replica)
    return Trees(
        *ints(device, 3, entries),
        *ints(device, 3, entries, nodes),
        torch.zeros(entries, nodes, nodes, dtype=torch.int8, device=device),
        *ints(device, 2, entries),
        *(ints(device, replica.max_logit_rows) for _ in range(4)),
    )
