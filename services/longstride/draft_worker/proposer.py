"""One round on the drafter: propose trees, then absorb what the target committed."""

from functools import partial

import torch

from longstride.config import Config
from longstride.drafters.base import ModelDrafter
from longstride.drafters.block import BlockDrafter
from longstride.drafters.dflash import DFlash
from longstride.drafters.limits import draft_limits
from longstride.drafters.registry import Draft
from longstride.drafters.stepwise import StepwiseDrafter
from longstride.drafters.suffix import SuffixDrafter
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Plan
from longstride.worker.device import ints
from longstride.worker.future_map import FutureMap, Round
from longstride.worker.graphs import Graphs, live
from longstride.worker.kv_pool import empty_batch
from longstride.worker.link.exchange import Exchange
from longstride_kernels.batch.advance import advance
from longstride_kernels.batch.prepare_inputs import prepare_inputs
from longstride_kernels.speculation.grow_tree import grow_trees
from longstride_kernels.tables import BRANCHES, MAX_RUN, Lattice


class Proposer:
    def __init__(
        self, config: Config, replica: Replica, draft: Draft | None, exchange: Exchange
    ) -> None:
        """The draft's model is materialised, on the exchange's device."""
        self.config, self.replica, self.draft, self.exchange = config, replica, draft, exchange
        device = exchange.hidden.device
        self.future_map = FutureMap(replica, device, token_sections=1 if config.no_suffix else 2)
        self.requests, self.entries = self.future_map.requests, self.future_map.entries
        self.suffix = None if config.no_suffix else SuffixDrafter(self.future_map)
        self.drafter: ModelDrafter | None = None
        if draft:
            limits = draft_limits(config, draft, replica.device_type == "cuda")
            if isinstance(draft.model, DFlash):
                self.drafter = BlockDrafter(draft.model, limits, replica, self.future_map)
            else:
                self.drafter = StepwiseDrafter(
                    draft.model, draft.fp8_head, limits, replica, self.future_map
                )

        self._model_states = self.drafter.limits.states if self.drafter else 0
        self._ahead = self.drafter.ahead if self.drafter else 0
        self._max_rows = replica.max_batch_tokens + self._ahead * replica.max_running_requests
        self.batch = empty_batch(self.entries.future_indices, self._max_rows)
        size = replica.max_trees, self._model_states + MAX_RUN, BRANCHES
        scores = torch.zeros(size, device=device)
        self.lattice = Lattice(ints(device, *size), scores, ints(device, *size))
        self.faults = torch.zeros((), dtype=torch.int64, device=device)

    def warm_up(self) -> None:
        graphs = Graphs(self.faults.device, not self.config.disable_cuda_graph)
        self._run_extend = graphs.capture(self._extend, self._max_rows)
        self._run_propose = {
            depth: graphs.capture(partial(self._propose, depth), self.replica.max_trees)
            for depth in reversed(self.replica.draft_depths)
        }

    def propose(self, plan: Plan) -> Round:
        """Load the plan and enqueue its trees."""
        round = self.future_map.load(plan)
        if self.suffix:
            for admission in plan.admissions:
                self.suffix.admit(admission)
        if round.num_trees:
            self._run_propose[plan.draft_depth](round.num_trees)
        return round

    def extend(self, round: Round) -> None:
        self._run_extend(round.num_committed + self._ahead * len(round.entries))

    def _propose(self, depth: int, count: int) -> None:
        lattice, root = Lattice(*(table[:count] for table in self.lattice)), 0
        if self.drafter and depth:
            self.drafter.propose(lattice, depth)
            self.faults += (
                (lattice.tokens[:, 0, 0] < 0) & (self.entries.num_drafts[:count] > 0)
            ).sum()
        if self.suffix:
            root = self._model_states if depth else 0
            self.suffix.propose(lattice, root)
            guesses, slots = self.suffix.guesses.tokens, self.entries.future_indices[:count]
            torch.index_select(guesses, 0, slots, out=self.exchange.guesses[:count])
        width = self.config.speculative_eagle_topk or BRANCHES
        proposals, max_run = self.exchange.proposals, self.replica.max_run
        grow_trees(lattice, self.requests, self.entries, proposals, root, width, max_run)

    def _extend(self, rows: int) -> None:
        requests, runs, batch = self.requests, self.exchange.accepted, self.batch
        # During the warm-up, or after a stall, the exchange holds the runs of some other round.
        most = self.entries.chunk_lens + self.entries.num_drafts.clamp(max=self.replica.max_run - 1)
        runs = runs._replace(num_committed=runs.num_committed.minimum(most))
        starts = requests.seq_lens.index_select(0, self.entries.future_indices)
        advance(requests, self.entries, runs)
        if self.drafter:
            chunks = (
                runs.num_committed + (runs.num_committed > 0) if self._ahead else runs.num_committed
            )
            prepare_inputs(requests, batch, starts, chunks, rows, shift=self.drafter.shift)
            rows, hidden = live(rows, batch.query_lens), self.exchange.hidden
            self.drafter.extend(batch, hidden.new_empty(rows, 0) if self._ahead else hidden[:rows])
