"""One round on the draft worker: propose trees, then extend the KV over the accepted tokens."""

from functools import partial

import torch

from longstride.config import Config
from longstride.drafters.base import Drafter
from longstride.drafters.runner import DraftRunner
from longstride.drafters.suffix import SuffixDrafter
from longstride.layers.forward_batch import empty_batch
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Plan
from longstride.worker.device import zeros_int32
from longstride.worker.future_map import FutureMap, Round
from longstride.worker.graphs import GraphRunner, num_rows_to_run
from longstride.worker.link.exchange import Exchange
from longstride_kernels.batch.advance import advance
from longstride_kernels.batch.prepare_inputs import prepare_inputs
from longstride_kernels.speculation.grow_tree import grow_trees
from longstride_kernels.tables import BRANCHES, MAX_RUN, Lattice


class Proposer:
    def __init__(
        self, config: Config, replica: Replica, drafter: Drafter | None, exchange: Exchange
    ) -> None:
        """`drafter` is loaded on the exchange's device. Without one, only suffixes are matched."""
        self.config, self.replica, self.drafter, self.exchange = config, replica, drafter, exchange
        device = exchange.aux_hidden.device
        self.future_map = FutureMap(
            replica, device, num_token_sections=1 if config.no_suffix else 2
        )
        self.requests, self.entries = self.future_map.requests, self.future_map.entries
        self.suffix = None if config.no_suffix else SuffixDrafter(self.future_map)
        # The lattice holds the drafter's states, and after them those of suffix matching.
        self._num_model_states = 0
        self._roots_per_entry = 0  # that `extend` runs beyond the committed tokens
        if drafter:
            limits = drafter.limits(replica.device_type == "cuda")
            drafter.start(
                DraftRunner(drafter.model, limits, drafter.token_map, replica, self.future_map)
            )
            self._num_model_states = limits.num_states
            self._roots_per_entry = int(drafter.extends_through_root)
        roots = self._roots_per_entry * replica.max_running_requests
        self.batch = empty_batch(self.entries.future_indices, replica.max_batch_tokens + roots)
        shape = replica.max_trees, self._num_model_states + MAX_RUN, BRANCHES
        scores = torch.zeros(shape, device=device)
        self.lattice = Lattice(zeros_int32(device, *shape), scores, zeros_int32(device, *shape))
        # Counts the trees that were lost because the drafter's logits were not finite.
        self.num_faults = torch.zeros((), dtype=torch.int64, device=device)

    def warm_up(self) -> None:
        """Capture `_extend`, and `_propose` at each depth, as CUDA graphs."""
        graphs = GraphRunner(self.num_faults.device, not self.config.disable_cuda_graph)
        self._run_extend = graphs.capture(self._extend, len(self.batch.tokens))
        self._run_propose = {
            depth: graphs.capture(partial(self._propose, depth), self.replica.max_trees)
            for depth in reversed(self.replica.draft_depths)
        }

    def propose(self, plan: Plan) -> Round:
        """Load the plan and enqueue its trees, which end up in `exchange.proposals`."""
        round = self.future_map.load(plan)
        if self.suffix:
            for admission in plan.admissions:
                self.suffix.admit(admission)
        if round.num_trees:
            self._run_propose[plan.draft_depth](round.num_trees)
        return round

    def extend(self, round: Round) -> None:
        """Enqueue the pass that brings the drafter up to date with `exchange.accepted`."""
        self._run_extend(round.num_committed + self._roots_per_entry * len(round.entries))

    def _propose(self, depth: int, num_trees: int) -> None:
        """Fill the lattice, and grow each tree from it.

        The draft model writes states from 0 on, unless `depth` is 0. Suffix matching then copies
        those along its guess to `root_state` onwards, and the tree grows from there.
        """
        lattice, root_state = Lattice(*(table[:num_trees] for table in self.lattice)), 0
        if self.drafter and depth:
            self.drafter.propose(lattice, depth)
            is_lost = (lattice.tokens[:, 0, 0] < 0) & (self.entries.max_drafts[:num_trees] > 0)
            self.num_faults += is_lost.sum()
        if self.suffix:
            root_state = self._num_model_states if depth else 0
            self.suffix.propose(lattice, root_state)
            future_indices = self.entries.future_indices[:num_trees]
            out = self.exchange.guesses[:num_trees]  # The target credits suffix matching by these.
            torch.index_select(self.suffix.guesses.tokens, 0, future_indices, out=out)
        top_k = self.config.speculative_eagle_topk or BRANCHES
        proposals, max_run = self.exchange.proposals, self.replica.max_run
        grow_trees(lattice, self.requests, self.entries, proposals, root_state, top_k, max_run)

    def _extend(self, num_tokens: int) -> None:
        """Append the accepted tokens to this FutureMap, and run the drafter over them."""
        requests, entries, accepted = self.requests, self.entries, self.exchange.accepted
        # During the warm-up, or after a stall, the exchange holds the results of some other round.
        max_committed = entries.chunk_lens + entries.max_drafts.clamp(max=self.replica.max_run - 1)
        num_committed = accepted.num_committed.minimum(max_committed)
        first_positions = requests.num_computed_tokens.index_select(0, entries.future_indices)
        advance(requests, entries, accepted._replace(num_committed=num_committed))
        if drafter := self.drafter:
            if drafter.extends_through_root:
                num_committed = num_committed + (num_committed > 0)
            prepare_inputs(
                requests,
                self.batch,
                first_positions,
                num_committed,
                num_tokens,
                token_shift=drafter.token_shift,
            )
            num_tokens = num_rows_to_run(num_tokens, self.batch.query_lens)
            drafter.extend(self.batch, num_tokens, self.exchange.aux_hidden)
