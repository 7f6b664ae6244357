"""The target's side of a weight update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from longstride.drafters.registry import target_config
from longstride.hub import locate, tokenizer_fingerprint
from longstride.models.vocabularies import check_tokenizers
from longstride.rpc.metrics import set_info
from longstride.state import TargetState
from longstride.target_worker.engine import TargetEngine
from longstride.target_worker.fingerprint import fingerprint
from longstride.target_worker.parallel.gather import Shards
from longstride.v1.rank_pb2 import RankOrder, Replacement
from longstride.weights.checkpoint import match_tensors, outline, unstacked, with_stored_head
from longstride.weights.files import open_tensors
from longstride.worker.link.grpc_link import GrpcLink
from longstride.worker.updates.service import EMBEDDING, HEAD, Weights, check_same
from longstride.worker.updates.staging import Staging
from longstride_kernels.gemm.fp8 import Matrix


class TargetWeights(Weights):
    def __init__(self, engine: TargetEngine) -> None:
        super().__init__(engine.verifier.config, engine.verifier.model, {})
        self._engine = engine
        self._first_folder = locate(self.config.model, self.config.revision)  # It may be deleted.
        if engine.team:  # Rank 0 stages and checks it all, so no other rank can refuse a part.
            self.whole = outline(engine.verifier.model)
        set_info(weights=self.fingerprint())

    def read(self, folder: str) -> Iterator[tuple[str, Matrix]]:
        name, config = f"model {folder!r}", replace(self.config, model=folder, revision=None)
        shape, tensors = target_config(config), open_tensors(folder, None)
        check_same(self.whole.config, with_stored_head(shape, tensors), name)
        self._check_tokenizer(Path(folder), name)
        return match_tensors(self.whole, tensors, name)

    def _check_tokenizer(self, folder: Path, name: str) -> None:
        """The routers keep MODEL's, so weights trained with another would give nonsense."""
        served, vocab = self._first_folder, self.whole.config.vocab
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
        if not (team := self._engine.team):
            return super().commit(staging)
        staged = unstacked(self.whole, staging.matrices)
        team.order(RankOrder(replacement=Replacement(names=staged)))
        Shards(self._engine.verifier.model).scatter(list(staged), staged)

    def refresh(self) -> None:
        self._engine.replica.weights_fingerprint = fingerprint(self._engine.verifier.model)
        set_info(weights=self.fingerprint())

    def fingerprint(self) -> str:
        return self._engine.replica.weights_fingerprint

    def lend(self, staged: dict[str, Tensor]) -> dict[str, Tensor]:
        copied = any(isinstance(link, GrpcLink) for link in list(self._engine.links.values()))
        if not (self._engine.verifier.aux_layers and copied):
            return {}
        names = {"embedding": EMBEDDING, "head": HEAD}
        return {lent: staged[key] for lent, key in names.items() if key in staged}
