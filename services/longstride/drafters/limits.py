"""How far and wide a draft model explores. The target needs it too, to budget memory."""

from dataclasses import dataclass

from longstride.config import Config
from longstride.drafters.dflash import DFlash
from longstride.drafters.registry import Draft
from longstride_kernels.tables import MAX_RUN

MAX_TREES = 128  # requests that get a tree in one round


@dataclass(frozen=True)
class DraftLimits:
    depth: int
    frontier: int  # nodes expanded at each depth
    scratch: int  # KV slots for each request
    logit_rows: int  # rows of logits alive at once, for each request

    @property
    def states(self) -> int:
        return 1 + (self.depth - 1) * self.frontier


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


def draft_depths(config: Config, draft: Draft | None, on_gpu: bool) -> list[int]:
    """The depths that the scheduler chooses among. Each has graphs of its own."""
    if not draft:
        return [0]
    deepest = draft_limits(config, draft, on_gpu).depth
    if config.speculative_num_steps or config.speculative_num_draft_tokens:
        return [deepest]
    ladder = [1, 2, 4, 8]
    if isinstance(draft.model, DFlash) and not draft.model.markov_head:
        # Its pass stays whole, so less depth saves only rows of logits. That matters in a crowd.
        ladder = [4] if on_gpu else []
    shallower = [depth for depth in ladder if depth < deepest]
    return [0] * (not config.no_suffix) + shallower + [deepest]
