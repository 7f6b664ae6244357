"""The target's side of a weight update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from longstride.drafters.registry import target_config
from longstride.hub import locate, tokenizer_fingerprint
from longstride.models.loader import read_weights, unstack_experts
from longstride.models.registry import with_stored_head
from longstride.models.vocabularies import check_tokenizers
from longstride.rpc.metrics import set_info
from longstride.state import TargetState
from longstride.target_worker.engine import TargetEngine
from longstride.target_worker.fingerprint import fingerprint
from longstride.target_worker.parallel.gather import ShardedWeights
from longstride.v1.rank_pb2 import RankCommand, Replacement
from longstride.weights.checkpoint import EMBEDDING, LM_HEAD
from longstride.weights.files import open_tensors
from longstride.weights.quantization.base import Weight, dense
from longstride.worker.link.grpc_link import GrpcLink
from longstride.worker.updates.staging import Staging
from longstride.worker.updates.weights import UpdatableWeights, check_same


class TargetWeights(UpdatableWeights):
    def __init__(self, engine: TargetEngine) -> None:
        super().__init__(engine.verifier.config, engine.verifier.model, {})
        self._engine = engine
        self._first_folder = locate(self.config.model, self.config.revision)  # It may be deleted.
        set_info(weights=self.fingerprint())

    def read(self, folder: str) -> Iterator[tuple[str, Weight]]:
        name, config = f"model {folder!r}", replace(self.config, model=folder, revision=None)
        offered, tensors = target_config(config), open_tensors(folder, None)
        check_same(self.model.config, with_stored_head(offered, tensors), name)
        self._check_tokenizer(Path(folder), name)
        return read_weights(self.whole, tensors, name)

    def _check_tokenizer(self, folder: Path, name: str) -> None:
        """The routers keep MODEL's tokenizer, so weights that need another would give nonsense."""
        served, vocab = self._first_folder, self.model.config.vocab_size
        has_one = (folder / "tokenizer.json").is_file()
        if has_one and tokenizer_fingerprint(folder) != tokenizer_fingerprint(served):
            check_tokenizers((folder, served), (vocab, vocab), name)

    @contextmanager
    def recording(self, staging: Staging, folder: str | None) -> Iterator[Callable[[], object]]:
        before = self.fingerprint()

        def record() -> None:
            if folder or self.fingerprint() != before:
                TargetState(folder, self.fingerprint()).write(self.config)

        yield record

    def commit(self, staging: Staging) -> None:
        staged = unstack_experts(self.whole, staging.weights)
        if launcher := self._engine.launcher:
            launcher.send_to_followers(RankCommand(replacement=Replacement(names=staged)))
        ShardedWeights(self._engine.verifier.model).scatter(list(staged), staged)

    def refresh(self) -> None:
        self._engine.replica.weights_fingerprint = fingerprint(self._engine.verifier.model)
        set_info(weights=self.fingerprint())

    def fingerprint(self) -> str:
        return self._engine.replica.weights_fingerprint

    def copied_by_drafter(self, staging: Staging) -> dict[str, Tensor]:
        has_copies = any(isinstance(link, GrpcLink) for link in list(self._engine.links.values()))
        if not (self._engine.verifier.aux_layers and has_copies):
            return {}
        keys, staged = {"embedding": EMBEDDING, "head": LM_HEAD}, staging.weights
        return {name: dense(staged[key]) for name, key in keys.items() if key in staged}
