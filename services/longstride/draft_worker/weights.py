"""The drafter's side of a weight update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from torch import Tensor

from longstride.draft_worker.proposer import Proposer
from longstride.draft_worker.state import DrafterState
from longstride.drafters.dflash import DFlash
from longstride.drafters.eagle import Eagle, Eagle3
from longstride.drafters.head import DraftHead, offsets_to_tokens
from longstride.drafters.registry import open_draft, target_config
from longstride.errors import SetupError
from longstride.models.vocabularies import check_tokens
from longstride.weights.checkpoint import checkpoint_views, match_tensors
from longstride.worker.updates.service import Weights, check_same
from longstride.worker.updates.staging import Staging
from longstride_kernels.gemm.fp8 import Matrix


class DraftWeights(Weights):
    def __init__(self, proposer: Proposer, shared: dict[str, Tensor]) -> None:
        """`shared` holds the target's embedding and head, if the drafter uses them."""
        assert proposer.draft and proposer.drafter
        borrowed = {name: shared[name] for name in shared.keys() & {"embedding", "head"}}
        super().__init__(proposer.config, proposer.draft.model, borrowed)
        self._draft, self._vocabulary = proposer.draft, proposer.drafter.vocabulary
        self._target, self._device = target_config(proposer.config), proposer.drafter.device
        folder = self.config.state_dir
        self._state = DrafterState(self.config, folder, self.model) if folder else None

    def restore(self) -> None:
        """Brings a drafter that has loaded --draft to where the one before it was."""
        if self._state and self._state.restore(self.staging):
            self.refresh()

    def recording(
        self, staging: Staging, folder: str | None
    ) -> AbstractContextManager[Callable[[], object]]:
        if self._state:
            return self._state.preparing(staging.matrices)
        return nullcontext(lambda: None)

    def read(self, folder: str) -> Iterator[tuple[str, Matrix]]:
        name = f"drafter {folder!r}"
        config = replace(self.config, draft=folder, draft_revision=None)
        draft = open_draft(config, self._target, self._device)
        assert draft and draft.tensors
        if draft.kind != (kind := self._draft.kind):
            raise SetupError(f"{name} is {draft.kind}, but {kind} is served; restart for it")
        check_same(self.model.config, draft.model.config, name)
        if isinstance(self.model, DFlash | Eagle3):
            check_same(self.model.options, draft.model.options, name)
        served, offered = (dict(checkpoint_views(model)) for model in (self.model, draft.model))
        if lacking := served.keys() - offered.keys():
            raise SetupError(f"{name} lacks {min(lacking)}")
        return match_tensors(draft.model, draft.tensors, name)

    def check(self, staged: dict[str, Tensor]) -> None:
        super().check(staged)
        if "d2t" in staged:
            check_tokens(offsets_to_tokens(staged["d2t"]), self._target.vocab, "d2t")

    def refresh(self) -> None:
        model = self.model
        if isinstance(model, Eagle) and model.hot_tokens is not None:
            head = self.borrowed.get("head", self.borrowed["embedding"])
            model.borrowed.head.copy_(head[model.hot_tokens])
        elif isinstance(model, DraftHead) and (tokens := model.vocabulary()) is not None:
            assert self._vocabulary is not None
            self._vocabulary.copy_(tokens)
        self._draft.round_head()
