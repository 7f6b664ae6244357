"""A worker's model as a weight update sees it."""

import abc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from longstride.config import Config
from longstride.errors import SetupError
from longstride.models.base import Model
from longstride.models.decoder import Decoder
from longstride.models.loader import checkpoint_views, expert_stacks, unsharded
from longstride.weights.checkpoint import EMBEDDING
from longstride.weights.quantization.base import Weight, dense
from longstride.worker.updates.staging import Staging

_MAY_DIFFER = ("dtype", "max_positions")  # They change nothing that is served.
_TOO_LONG_TO_SHOW = ("rope", "quantization")


class UpdatableWeights(abc.ABC):
    def __init__(self, config: Config, model: Model, target_tables: dict[str, Tensor]) -> None:
        """In a drafter, `target_tables` holds the target's "embedding" and "head" that it uses."""
        self.config = replace(config, random_weights=False, simulate_accept_length=None)
        self.model, self.target_tables = model, target_tables
        # Rank 0 stages and checks the whole model, so that no other rank can refuse a part.
        self.whole = unsharded(model)

    @abc.abstractmethod
    def read(self, folder: str) -> Iterator[tuple[str, Weight]]:
        """Read a whole checkpoint, which must have the served model's config."""

    @abc.abstractmethod
    def recording(
        self, staging: Staging, folder: str | None
    ) -> AbstractContextManager[Callable[[], object]]:
        """Yield the function that, after the commit, makes the update outlast a restart.

        `folder` is the one that was staged, unless the tensors were streamed.
        """

    def copied_by_drafter(self, staging: Staging) -> dict[str, Tensor]:
        """Return those of the staged tensors that the draft worker holds its own copy of."""
        return {}

    def staging(self) -> Staging:
        """Begin an update."""
        views = dict(checkpoint_views(self.whole)) | expert_stacks(self.whole)
        return Staging(views | self.model.tied_weights(), self.model.rename_tensor)

    def check(self, staging: Staging) -> None:
        """Drop the staged copies of tied weights, and refuse one that would untie them."""
        staged, to_own_embedding = staging.weights, isinstance(self.model, Decoder)
        for name, table in self.model.tied_weights().items():
            if name not in staged:
                continue
            expected = dense(staged.get(EMBEDDING, table) if to_own_embedding else table).cpu()
            if not torch.allclose(dense(staged.pop(name)), expected, rtol=0, atol=1e-7):
                other = "the embedding, to which it is tied" if to_own_embedding else "the target's"
                raise SetupError(f"{name} must stay equal to {other}")

    def commit(self, staging: Staging) -> None:
        staging.commit()

    @abc.abstractmethod
    def refresh(self) -> None:
        """Renew what was derived from the weights."""

    def fingerprint(self) -> str:
        """Return the fingerprint as of the last commit. Only the target has one."""
        return ""


def check_same(served: Any, offered: Any, name: str, key: str = "config") -> None:
    """Name the first setting in which two configs differ. Captured graphs have them built in."""
    if key in _MAY_DIFFER or served == offered:
        return
    if key in _TOO_LONG_TO_SHOW:
        values = ""
    elif is_dataclass(served) and type(served) is type(offered):
        for field in fields(served):
            check_same(getattr(served, field.name), getattr(offered, field.name), name, field.name)
        return
    elif key == "layers" and len(served) == len(offered):
        for ours, theirs in zip(served, offered, strict=True):
            check_same(ours, theirs, name)
        return
    elif key == "layers":
        values = f" ({len(offered)}, not {len(served)})"
    else:
        values = f" ({offered}, not {served})"
    raise SetupError(f"{name} differs from what is served in {key}{values}; restart for it")
