"""Builds the draft worker's proposer around what the target shares."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from longstride.config import Config
from longstride.draft_worker.proposer import Proposer
from longstride.drafters.head import Borrowed, DraftHead, is_copy
from longstride.drafters.limits import draft_depths
from longstride.drafters.registry import open_draft, target_config
from longstride.errors import SetupError
from longstride.v1.job_pb2 import Replica
from longstride.weights.checkpoint import load_weights
from longstride.worker.link.exchange import Exchange

log = logging.getLogger(__name__)


def load_proposer(
    config: Config, replica: Replica, device: torch.device, shared: dict[str, Tensor]
) -> Proposer:
    """`shared` holds the target's embedding and head, and its exchange if that is mapped."""
    target = target_config(config)
    draft = open_draft(config, target, device)
    if draft_depths(config, draft, replica.device_type == "cuda") != replica.draft_depths:
        raise SetupError("the draft worker needs the same speculation options as the target worker")
    exchange = Exchange.allocate(
        replica, len(draft.aux_layers) * target.hidden if draft else 0, device
    )
    exchange = replace(
        exchange, **{name: shared[name] for name in vars(exchange) if name in shared}
    )
    if config.pins_a_size:
        log.info("flags fix the size of the drafts; omitting them is usually faster")
    if config.speculative_token_map and not (draft and draft.kind == "eagle"):
        log.warning("--speculative-token-map is ignored: only EAGLE and EAGLE-2 heads use one")
    if draft:
        aux_layers = f", reading layers {list(draft.aux_layers)}" if draft.aux_layers else ""
        rounded = ", rounded to FP8" if draft.fp8_head else ""
        log.info("loading %s drafter %r%s%s", draft.kind, config.draft, aux_layers, rounded)
        load_weights(draft.model, draft.tensors, "the drafter", device, exchange.hidden.dtype)
        if isinstance(draft.model, DraftHead):
            embedding = shared["embedding"]
            borrowed = Borrowed(embedding, shared.get("head", embedding))
            _report_replaced(draft.skipped, borrowed)
            draft.model.borrow(borrowed)
            # A method, because a module would count among the checkpoint's tensors.
            draft.model.rounded_head = draft.fp8_head.forward if draft.fp8_head else None
        if draft.fp8_head:
            draft.fp8_head.to_empty(device=device)
            draft.round_head()
    return Proposer(config, replica, draft, exchange)


def _report_replaced(skipped: dict[str, Tensor], borrowed: Borrowed) -> None:
    """A head's checkpoint may hold copies of the tables of the target that it was trained for."""
    for key, table in (
        ("embed_tokens.weight", borrowed.embedding),
        ("lm_head.weight", borrowed.head),
    ):
        if key in skipped and not is_copy(skipped[key], table):
            log.warning(
                "the drafter's %s differs from the target's, which is used in its place; "
                "was it trained for another model?",
                key,
            )
