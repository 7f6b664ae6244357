"""What a replica keeps in --state-dir, so that a restart brings back the weights that it served."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from longstride.config import Config
from longstride.errors import SetupError

START_AFRESH = "start again with the wanted weights as MODEL, after emptying any --state-dir"


class StateFile:
    """A worker's file. It is named after the checkpoint, so a start with another ignores it."""

    def __init__(self, folder: str, worker: str, name: str | None, revision: str | None) -> None:
        digest = hashlib.sha256(repr((name, revision)).encode()).hexdigest()[:16]
        self.path = Path(folder).expanduser() / f"{worker}-{digest}"

    @contextmanager
    def preparing(self, write: Callable[[IO[bytes]], object]) -> Iterator[Callable[[], object]]:
        """Writes the next contents aside. Yields the function that swaps them in, all at once."""
        aside = self.path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            try:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                with aside.open("wb") as file:
                    write(file)
            except OSError as error:
                raise SetupError(
                    f"cannot keep the weights for a restart in {self.path.parent}: "
                    f"{error.strerror}; make room there, or choose another --state-dir"
                ) from error
            yield lambda: aside.replace(self.path)
        finally:
            if aside.exists():
                aside.unlink()

    def sweep(self) -> None:
        """Removes what a worker was writing when it died."""
        for aside in self.path.parent.glob(f"{self.path.name}.*"):
            aside.unlink()


@dataclass(frozen=True)
class TargetState:
    """The weights that the target served last."""

    folder: str | None  # that they were read from; None if some were streamed
    fingerprint: str

    @staticmethod
    def read(config: Config) -> "TargetState | None":
        """Raises SetupError if the weights cannot come back."""
        file = _target_file(config)
        if not (file and file.path.exists()):
            return None
        try:
            state = TargetState(**json.loads(file.path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"cannot read {file.path}: {error}; {START_AFRESH}") from error
        if not state.folder:
            raise SetupError(
                "not restarting, since that would undo an update by streamed tensors: "
                + START_AFRESH
            )
        return state

    def write(self, config: Config) -> None:
        if file := _target_file(config):
            with file.preparing(lambda to: to.write(json.dumps(asdict(self)).encode())) as swap:
                swap()


def _target_file(config: Config) -> StateFile | None:
    if not config.state_dir:
        return None
    return StateFile(config.state_dir, "target", config.model, config.revision)
