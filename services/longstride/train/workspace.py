"""The output folder: progress while training runs, and the drafter once it is done."""

import contextlib
import fcntl
import hashlib
import json
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from longstride.errors import SetupError
from longstride.router.text.shipped_templates import template_path
from longstride.train.settings import Training


class Workspace:
    def __init__(self, training: Training) -> None:
        self.output, self.progress = training.output, training.output / "progress"
        template = training.chat_template
        text = {
            "model": training.model,
            "revision": training.revision,
            "prompts": _digest(training.prompts),
            "chat template": _digest(template and template_path(template)),
            "chat template kwargs": training.chat_template_kwargs,
        }
        # What each saved stage depends on.
        self._origins = {"answers": text, "student": text | {"method": training.method}}
        self._overwrite = training.overwrite
        if self.output.resolve() == Path(training.model).expanduser().resolve():
            raise SetupError("--output is the model's own folder; a drafter needs another")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder for this run, unless it holds a model that may not be replaced."""
        finished = [self.output / "config.json", *self.output.glob("*.safetensors")]
        if any(path.exists() for path in finished) and not self._overwrite:
            raise SetupError(f"{self.output} already holds a model; --overwrite replaces it")
        try:
            self.progress.mkdir(parents=True, exist_ok=True)
            lock = (self.progress / "lock").open("w")
        except OSError as error:
            raise SetupError(f"cannot write to {self.output}: {error.strerror}") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another run is training into {self.output}") from None
            yield

    def load(self, stage: str) -> dict[str, Any] | None:
        path = self.progress / f"{stage}.pt"
        if not path.exists():
            return None
        try:
            saved = torch.load(path, "cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise SetupError(f"cannot resume from {path}: {cause}; delete it to go on") from error
        origins = self._origins[stage]
        if changed := [key for key, value in origins.items() if saved.get(key) != value]:
            raise SetupError(
                f"{self.progress} holds an unfinished run that differs in its {changed[0]}; "
                "repeat that command to resume it, or delete the folder"
            )
        return saved

    def save(self, stage: str, state: dict[str, Any]) -> None:
        """Save a stage's state. An interruption or a failure leaves the previous save whole."""
        with self._writing(self.progress / f"{stage}.pt") as partial, partial.open("wb") as file:
            torch.save(state | self._origins[stage], file)

    def write_config(self, config: dict[str, Any]) -> None:
        with self._writing(self.progress / "config.json") as partial:
            partial.write_text(json.dumps(config, indent=2) + "\n")

    def publish(self, tensors: dict[str, Tensor]) -> None:
        with self._writing(self.output / "model.safetensors") as partial:
            save_file(tensors, partial, {"format": "pt"})
            shutil.copymode(self.progress / "config.json", partial)
        with self._writing(self.output / "config.json") as partial:
            (self.progress / "config.json").replace(partial)
        for name in "answers.pt", "student.pt", "partial", "lock":
            (self.progress / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Anything else in it is the user's.
            self.progress.rmdir()

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[Path]:
        """Yield a file to write, which then replaces `path`."""
        partial = self.progress / "partial"
        try:
            yield partial
            partial.replace(path)
        except (OSError, RuntimeError, SafetensorError) as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            # torch follows a failed write with an error of its own, which names no cause.
            causes = (each for each in (error, error.__context__) if isinstance(each, OSError))
            cause = next((each.strerror for each in causes), None) or error
            raise SetupError(
                f"cannot write {path}: {cause}; put that right and repeat the command to resume"
            ) from error


def _digest(file: Path | str | None) -> str | None:
    try:
        return hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest() if file else None
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from error
