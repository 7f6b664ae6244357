"""Builds the draft worker's proposer around the tensors that the target shares."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from longstride.config import Config
from longstride.draft_worker.proposer import Proposer
from longstride.drafters.base import TargetTables, draft_depths
from longstride.drafters.registry import open_drafter, target_config
from longstride.errors import SetupError
from longstride.v1.job_pb2 import Replica
from longstride.worker.link.exchange import Exchange

log = logging.getLogger(__name__)


def load_proposer(
    config: Config, replica: Replica, device: torch.device, shared: dict[str, Tensor]
) -> Proposer:
    """`shared` holds the target's embedding and head, and its exchange if that is mapped."""
    target = target_config(config)
    # The target worker has decided whether a head that no flag names is served.
    has_model = config.names_drafter or replica.drafter
    drafter = open_drafter(config, target, device) if has_model else None
    if draft_depths(drafter, replica.device_type == "cuda") != replica.draft_depths:
        raise SetupError("the draft worker needs the same speculation options as the target worker")
    aux_layers = drafter.aux_layers if drafter else ()
    exchange = Exchange.allocate(replica, len(aux_layers) * target.hidden_size, device)
    exchange = replace(
        exchange, **{name: shared[name] for name in vars(exchange) if name in shared}
    )
    if config.fixes_tree_shape:
        log.info("flags fix the size of the drafts; omitting them is usually faster")
    if config.speculative_token_map and not (drafter and drafter.takes_token_map):
        log.warning("--speculative-token-map is ignored: only EAGLE, EAGLE-2 and MTP heads use one")
    if not config.can_draft(drafter is not None):
        log.warning("--no-suffix leaves nothing to draft with; --speculation off saves this worker")
    if drafter:
        reading = f", reading layers {list(aux_layers)}" if aux_layers else ""
        quantized = ", quantized to FP8" if drafter.quantized else ""
        name, _ = config.draft_source
        log.info("loading %s drafter %r%s%s", drafter.method, name, reading, quantized)
        tables = None
        if aux_layers:
            tables = TargetTables(shared["embedding"], shared.get("head", shared["embedding"]))
        drafter.load(device, exchange.aux_hidden.dtype, tables)
    return Proposer(config, replica, drafter, exchange)
