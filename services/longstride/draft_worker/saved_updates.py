"""Keeps a copy of the drafter's updates, from which a restart brings them back."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import IO, Any

import torch

from longstride.config import Config
from longstride.drafters.head import DraftHead
from longstride.errors import SetupError
from longstride.layers.linear import Linear
from longstride.models.base import Model
from longstride.state import StateFile
from longstride.weights.files import load_pickled
from longstride.weights.quantization.base import Weight, from_plain_data, to_plain_data
from longstride.worker.updates.staging import Staging

log = logging.getLogger(__name__)


class SavedUpdates:
    """The file holds each tensor that was replaced, and says which tables are the target's.

    A head uses the target's table if its own equals that. The target may have been updated since
    the first start, so a later one cannot decide that again.
    """

    def __init__(self, config: Config, folder: str, model: Model) -> None:
        self._file = StateFile(folder, "drafter", *config.draft_source)
        self._model = model

    def restore(self, stage: Callable[[], Staging]) -> bool:
        """Return whether there was a drafter before this one. If not, it starts the file."""
        self._file.remove_temporary_files()
        if not self._file.path.exists():
            with self.staged_write({}) as swap:
                swap()
            return False
        try:
            saved = load_pickled(self._file.path)
            if isinstance(self._model, DraftHead):
                _share_only(self._model, saved["borrowed"])
            staging = stage()
            for name, kept in saved["tensors"].items():
                staging.add(name, from_plain_data(kept))
        except (SetupError, KeyError, TypeError) as error:  # The last two: it has another layout.
            raise SetupError(
                f"the drafter's updates cannot come back: {error}; "
                f"remove {self._file.path} to start without them"
            ) from error
        staging.commit()
        if staging:
            log.info("restored %d updated tensors", len(staging))
        return True

    def staged_write(
        self, update: Mapping[str, Weight]
    ) -> AbstractContextManager[Callable[[], object]]:
        """Yield the function that adds `update` to the file."""
        earlier = load_pickled(self._file.path)["tensors"] if self._file.path.exists() else {}
        # The latest go last, since a stack of experts overlaps the single ones.
        tensors = {name: kept for name, kept in earlier.items() if name not in update}
        tensors |= {name: to_plain_data(weight) for name, weight in update.items()}
        shared = [key.removesuffix(".weight") for key in self._model.tied_weights()]
        saved = {"tensors": tensors, "borrowed": shared}
        return self._file.staged_write(lambda file: _save(saved, file))


def _save(saved: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(saved, file)
    except RuntimeError as error:  # torch hides a failed write behind an error of its own.
        raise error.__context__ or error from None


def _share_only(head: DraftHead, names: list[str]) -> None:
    """Have the head use the target's tables of these names, and its own for the others."""
    for name, table in zip(("embed_tokens", "lm_head"), head.target_tables, strict=True):
        if name in names:
            setattr(head, name, None)
        elif not getattr(head, name):  # Its own has come to equal the target's.
            with torch.device("meta"):
                own = Linear(table.shape[1], table.shape[0])
            own.weight = torch.nn.Parameter(table.clone(), requires_grad=False)
            setattr(head, name, own)
