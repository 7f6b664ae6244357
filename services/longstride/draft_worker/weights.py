"""The drafter's side of a weight update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from longstride.draft_worker.proposer import Proposer
from longstride.draft_worker.saved_updates import SavedUpdates
from longstride.drafters.head import DraftHead, offsets_to_tokens
from longstride.drafters.registry import open_replacement
from longstride.errors import SetupError
from longstride.models.loader import checkpoint_views, read_weights
from longstride.models.vocabularies import check_tokens
from longstride.weights.quantization.base import Weight
from longstride.worker.updates.staging import Staging
from longstride.worker.updates.weights import UpdatableWeights, check_same


class DraftWeights(UpdatableWeights):
    def __init__(self, proposer: Proposer, shared: dict[str, Tensor]) -> None:
        """`shared` holds the target's embedding and head, if the drafter uses them."""
        assert proposer.drafter
        tables = {name: shared[name] for name in shared.keys() & {"embedding", "head"}}
        super().__init__(proposer.config, proposer.drafter.model, tables)
        self._drafter, folder = proposer.drafter, self.config.state_dir
        self._saved = SavedUpdates(self.config, folder, self.model) if folder else None

    def restore(self) -> None:
        """Apply the updates that the drafter had before this worker restarted."""
        if self._saved and self._saved.restore(self.staging):
            self.refresh()

    def recording(
        self, staging: Staging, folder: str | None
    ) -> AbstractContextManager[Callable[[], object]]:
        return (
            self._saved.staged_write(staging.weights) if self._saved else nullcontext(lambda: None)
        )

    def read(self, folder: str) -> Iterator[tuple[str, Weight]]:
        name, served = f"drafter {folder!r}", self._drafter
        offered = open_replacement(self.config, served, folder)
        if not offered:
            return iter(())
        assert offered.tensors
        if offered.method != served.method:
            raise SetupError(
                f"{name} is {offered.method}, but {served.method} is served; restart for it"
            )
        check_same(served.model.config, offered.model.config, name)
        if isinstance(served.model, DraftHead):
            check_same(served.model.options, offered.model.options, name)
        ours, theirs = (dict(checkpoint_views(each.model)) for each in (served, offered))
        if lacking := ours.keys() - theirs.keys():
            raise SetupError(f"{name} lacks {min(lacking)}")
        return read_weights(offered.model, offered.tensors, name)

    def check(self, staging: Staging) -> None:
        super().check(staging)
        if isinstance(d2t := staging.weights.get("d2t"), Tensor):
            check_tokens(offsets_to_tokens(d2t), self._drafter.target.vocab_size, "d2t")

    def refresh(self) -> None:
        self._drafter.refresh()
