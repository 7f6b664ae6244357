"""How far and wide a draft model explores. The target needs it too, to budget memory."""

from dataclasses import dataclass

from longstride.config import Config
from longstride.models.dflash import DFlash
from longstride.models.drafts import Draft
from longstride.v1.job_pb2 import Replica
from longstride_kernels.tables import MAX_RUN

MAX_DRAFTING = 128  # requests that get a tree in one round


@dataclass(frozen=True)
class DraftLimits:
    depth: int
    frontier: int  # nodes expanded at each depth
    scratch: int  # KV slots for each request
    logit_rows: int  # rows of logits alive at once, for each request

    @property
    def states(self) -> int:
        return 1 + (self.depth - 1) * self.frontier

    @staticmethod
    def entries(replica: Replica) -> int:
        return min(replica.max_running_requests, MAX_DRAFTING)


def draft_limits(config: Config, draft: Draft, on_gpu: bool) -> DraftLimits:
    deepest = min(config.speculative_num_draft_tokens or MAX_RUN, MAX_RUN) - 1
    wide = (config.speculative_num_draft_tokens or 0) > 64
    frontier = config.speculative_eagle_topk or ((16 if wide else 8) if on_gpu else 2)
    if isinstance(draft.model, DFlash):
        depth = min(config.speculative_num_steps or deepest, deepest, draft.model.depth)
        frontier = frontier if draft.model.markov_head else 1
        return DraftLimits(max(depth, 1), frontier, draft.model.options.block, depth + frontier)
    # A whole model's pass costs more than a head's.
    steps = config.speculative_num_steps or (4 if draft.kind == "standalone" else 8)
    depth = max(min(steps, deepest), 1)
    return DraftLimits(depth, frontier, (depth - 1) * frontier, frontier)
