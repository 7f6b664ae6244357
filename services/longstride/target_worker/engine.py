"""Loads the target model and runs plans on it."""

import logging

import torch

from longstride.config import Config
from longstride.drafters.registry import open_draft
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.layers.parallel import TensorParallel
from longstride.models.decoder import Decoder
from longstride.rpc.tensors import dtype_name
from longstride.settings_file import read_config
from longstride.target_worker.fingerprint import fingerprint
from longstride.target_worker.handover import Handover
from longstride.target_worker.memory_plan import GIB, plan_memory
from longstride.target_worker.metrics import StageTimes
from longstride.target_worker.parallel.launcher import RankLauncher
from longstride.target_worker.results import PendingResult
from longstride.target_worker.sampling.grammar import Compiler
from longstride.target_worker.source import WeightSource
from longstride.target_worker.verifier import Verifier
from longstride.v1.rank_pb2 import RankOrder
from longstride.v1.worker_pb2 import Plan
from longstride.weights.checkpoint import load_weights, size_in_bytes
from longstride.worker.device import choose_device, choose_dtype
from longstride.worker.link.base import Link

log = logging.getLogger(__name__)


class TargetEngine:
    def __init__(self, config: Config, team: RankLauncher | None = None) -> None:
        """`team` holds the other ranks, if there are any."""
        if config.tp > 1 and not team:
            raise SetupError("--tp is only for serving: this command runs in one process")
        self.team = team
        source = WeightSource(config)
        name = source.name
        self.device = choose_device(config.device)
        folder = locate(config.model, config.revision)
        settings = read_config(folder)
        shape = source.shape()
        dtype = choose_dtype(config.dtype, self.device, shape)
        with torch.device("meta"):
            model, *shards = (
                Decoder(shape, TensorParallel(own, config.tp)) for own in range(config.tp)
            )
        # Its precision matters here only if it shares this device, and so its memory.
        draft = open_draft(config, shape, self.device)
        others = list(zip(shards, team.supplies(), strict=True)) if team else []
        self.replica = plan_memory(config, model, draft, self.device, dtype, others)
        size = size_in_bytes(model, dtype) / GIB
        log.info("loading %s on %s: %.1f GiB of %s", name, self.device, size, dtype_name(dtype))
        tensors = source.open()
        if team:  # Only now, so that the files are downloaded once.
            team.order(RankOrder(replica=self.replica))
        load_weights(model, tensors, name, self.device, dtype)
        if team:
            team.join()
        self.replica.weights_fingerprint = fingerprint(model)
        source.confirm(self.replica.weights_fingerprint)
        compiler = Compiler(folder, shape.vocab, settings.get("eos_token_id"))
        self.verifier = Verifier(
            config, self.replica, model, draft.aux_layers if draft else (), compiler
        )
        self.links: dict[int, Link] = {}  # the one in use, if any, under its id
        self.handover = Handover(self.verifier, self.links)
        self.stages = StageTimes(self.device)

    def run(self, plan: Plan) -> PendingResult:
        """Enqueue a round."""
        verifier = self.verifier
        if self.team:
            self.team.order(RankOrder(plan=plan))
        self.handover.prepare(plan)
        round = verifier.load(plan)
        self.handover.wait(plan, round)
        self.stages.begin(round)
        scores = verifier.verify(round)
        self.handover.post(round)
        self.stages.end(round)
        problems = verifier.masking.problems
        return PendingResult(round, verifier.exchange.results, verifier.trace, scores, problems)
