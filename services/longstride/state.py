"""The files in --state-dir, from which a restarted replica restores its weight updates."""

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

FRESH_START_ADVICE = "start again with the wanted weights as MODEL, after emptying any --state-dir"


class StateFile:
    """One worker's state file.

    The name includes a hash of the checkpoint's name and revision, so a server that is started
    with a different checkpoint ignores the file.
    """

    def __init__(self, folder: str, worker: str, name: str | None, revision: str | None) -> None:
        digest = hashlib.sha256(repr((name, revision)).encode()).hexdigest()[:16]
        self.path = Path(folder).expanduser() / f"{worker}-{digest}"

    @contextmanager
    def staged_write(self, write: Callable[[IO[bytes]], object]) -> Iterator[Callable[[], object]]:
        """Call `write` on a temporary file, and yield a function that commits it atomically.

        If the block ends without calling that function, the state file is unchanged.
        """
        temporary = self.path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            try:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                with temporary.open("wb") as file:
                    write(file)
            except OSError as error:
                raise SetupError(
                    f"cannot keep the weights for a restart in {self.path.parent}: "
                    f"{error.strerror}; make room there, or choose another --state-dir"
                ) from error
            yield lambda: temporary.replace(self.path)
        finally:
            if temporary.exists():
                temporary.unlink()

    def remove_temporary_files(self) -> None:
        """Delete the temporary files of a worker that died while writing."""
        for temporary in self.path.parent.glob(f"{self.path.name}.*"):
            temporary.unlink()


@dataclass(frozen=True)
class TargetState:
    """Records which weights the target worker served last."""

    folder: str | None  # The checkpoint that they came from. None if any tensor was streamed.
    fingerprint: str

    @staticmethod
    def read(config: Config) -> "TargetState | None":
        """Return the saved state, if any. Raise SetupError if its weights cannot be restored."""
        file = _target_file(config)
        if not (file and file.path.exists()):
            return None
        try:
            state = TargetState(**json.loads(file.path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"cannot read {file.path}: {error}; {FRESH_START_ADVICE}") from error
        if not state.folder:
            raise SetupError(
                "not restarting, since that would undo an update by streamed tensors: "
                + FRESH_START_ADVICE
            )
        return state

    def write(self, config: Config) -> None:
        if file := _target_file(config):
            data = json.dumps(asdict(self)).encode()
            with file.staged_write(lambda stream: stream.write(data)) as commit:
                commit()


def _target_file(config: Config) -> StateFile | None:
    if not config.state_dir:
        return None
    return StateFile(config.state_dir, "target", config.model, config.revision)
