"""The drafter's side of a weight update."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from torch import Tensor

from longstride.draft_worker.proposer import Proposer
from longstride.draft_worker.saved_updates import SavedUpdates
from longstride.drafters.head import DraftHead, offsets_to_tokens
from longstride.drafters.mtp import Mtp, has_head
from longstride.drafters.registry import open_drafter, open_mtp_head
from longstride.errors import SetupError
from longstride.models.loader import checkpoint_views, read_weights
from longstride.models.vocabularies import check_tokens
from longstride.weights.quantization.base import Weight
from longstride.worker.updates.staging import Staging
from longstride.worker.updates.weights import UpdatableWeights, check_same

log = logging.getLogger(__name__)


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
        config = replace(self.config, draft=folder, draft_revision=None)
        if isinstance(served, Mtp):  # The folder may be the target's, with or without a head.
            config = replace(config, speculative_algorithm="mtp")
            if not has_head(open_mtp_head(config)):
                log.warning("%r has no MTP head, so the served one stays", folder)
                return iter(())
        offered = open_drafter(config, served.target, served.runner.device)
        assert offered and offered.tensors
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
