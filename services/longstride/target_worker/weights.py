"""The target's side of a weight update."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from longstride.models.checkpoint import match_tensors, open_tensors
from longstride.models.drafts import target_shape
from longstride.target_worker.engine import TargetEngine
from longstride.target_worker.fingerprint import fingerprint
from longstride.worker.link import GrpcLink
from longstride.worker.updates import EMBEDDING, HEAD, Weights, check_same
from longstride_kernels.fp8 import Matrix


class TargetWeights(Weights):
    def __init__(self, engine: TargetEngine) -> None:
        super().__init__(engine.verifier.config, engine.verifier.model, {})
        self._engine = engine

    def read(self, folder: str) -> Iterator[tuple[str, Matrix]]:
        name, config = f"model {folder!r}", replace(self.config, model=folder, revision=None)
        check_same(self.model.shape, target_shape(config), name)
        return match_tensors(self.model, open_tensors(folder, None), name)

    def refresh(self) -> None:
        self._engine.replica.weights_fingerprint = fingerprint(self._engine.verifier.model)

    def fingerprint(self) -> str:
        return self._engine.replica.weights_fingerprint

    def lend(self, staged: dict[str, Tensor]) -> dict[str, Tensor]:
        copied = any(isinstance(link, GrpcLink) for link in list(self._engine.links.values()))
        if not (self._engine.verifier.taps and copied):
            return {}
        names = {"embedding": EMBEDDING, "head": HEAD}
        return {lent: staged[key] for lent, key in names.items() if key in staged}
