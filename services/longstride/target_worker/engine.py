"""Loads the target model and runs plans on it."""

import logging

import torch

from longstride.config import Config
from longstride.drafters.registry import open_drafter
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.layers.parallel import TensorParallel
from longstride.models.decoder import Decoder
from longstride.models.loader import load_weights, size_in_bytes
from longstride.models.registry import build_model
from longstride.rpc.tensors import dtype_name
from longstride.settings_file import read_config, text_settings
from longstride.target_worker.fingerprint import fingerprint
from longstride.target_worker.link_sync import LinkSync
from longstride.target_worker.memory_plan import GIB, plan_memory
from longstride.target_worker.metrics import StageTimes
from longstride.target_worker.parallel.launcher import RankLauncher
from longstride.target_worker.results import PendingResult
from longstride.target_worker.sampling.grammar import GrammarCompiler
from longstride.target_worker.source import WeightSource
from longstride.target_worker.verifier import Verifier
from longstride.v1.rank_pb2 import RankCommand
from longstride.v1.worker_pb2 import Plan
from longstride.worker.device import choose_device, choose_dtype
from longstride.worker.link.base import Link

log = logging.getLogger(__name__)


class TargetEngine:
    def __init__(self, config: Config, launcher: RankLauncher | None = None) -> None:
        """Plan memory, then load the model. `launcher` has started any other ranks."""
        if config.tp > 1 and not launcher:
            raise SetupError("--tp is only for serving: this command runs in one process")
        self.launcher, self.device = launcher, choose_device(config.device)
        source = WeightSource(config)
        model_config = source.model_config()
        dtype = choose_dtype(config.dtype, self.device, model_config)
        ranks = (TensorParallel(rank, config.tp) for rank in range(config.tp))
        model, *shards = (build_model(model_config, tp) for tp in ranks)
        # This drafter stays on the meta device. It gives its sizes, and the layers that it reads.
        drafter = open_drafter(config, model_config, self.device)
        reports = launcher.receive_memory_reports() if launcher else []
        other_ranks = list(zip(shards, reports, strict=True))
        try:
            self.replica = plan_memory(config, model, drafter, self.device, dtype, other_ranks)
        except SetupError as error:
            if not drafter or config.names_drafter:
                raise
            drafter = None  # The model's own head, which no flag asked for, stops no start.
            self.replica = plan_memory(config, model, drafter, self.device, dtype, other_ranks)
            log.warning("serving without MTP: %s", error)
        self._load(model, source, dtype)

        folder = locate(config.model, config.revision)
        eos_token_id = text_settings(read_config(folder, config.hf_overrides)).get("eos_token_id")
        compiler = GrammarCompiler(folder, model_config.vocab_size, eos_token_id)
        aux_layers = drafter.aux_layers if drafter else ()
        self.verifier = Verifier(config, self.replica, model, aux_layers, compiler)
        self.links: dict[int, Link] = {}  # the one in use, if any, under its id
        self.link_sync = LinkSync(self.verifier, self.links)
        self.stage_times = StageTimes(self.device)

    def run(self, plan: Plan) -> PendingResult:
        """Enqueue a round. It starts once the drafter has posted its trees, if there are any."""
        verifier = self.verifier
        if self.launcher:
            self.launcher.send_to_followers(RankCommand(plan=plan))
        self.link_sync.append_or_end_streak(plan)
        round = verifier.load(plan)
        self.link_sync.wait_for_trees(plan, round)
        self.stage_times.start_verify(round)
        logprobs = verifier.verify(round)
        self.link_sync.post_accepted(round)
        self.stage_times.end_verify(round)
        results, errors = verifier.exchange.accepted_buffer, verifier.grammar_masker.errors
        return PendingResult(round, results, verifier.paths_and_guesses, logprobs, errors)

    def _load(self, model: Decoder, source: WeightSource, dtype: torch.dtype) -> None:
        name, size = source.name, size_in_bytes(model, dtype) / GIB
        log.info(
            "loading %s on %s: %.1f GiB, to run in %s", name, self.device, size, dtype_name(dtype)
        )
        tensors = source.open()
        if self.launcher:  # Only now, so that the files are downloaded once.
            self.launcher.send_to_followers(RankCommand(replica=self.replica))
        load_weights(model, tensors, name, self.device, dtype)
        if self.launcher:
            self.launcher.init_process_group()
        self.replica.weights_fingerprint = fingerprint(model)
        source.confirm(self.replica.weights_fingerprint)
