"""The output folder: progress while training runs, and the drafter once it is done."""

import contextlib
import fcntl
import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from longstride.errors import SetupError
from longstride.train.settings import Training


class Workspace:
    def __init__(self, training: Training) -> None:
        self.output, self.progress = training.output, training.output / "progress"
        prompts = training.prompts and hashlib.sha256(training.prompts.read_bytes()).hexdigest()
        text = {"model": training.model, "revision": training.revision, "prompts": prompts}
        # What each saved stage depends on.
        self._origins = {"answers": text, "student": text | {"method": training.method}}
        self._overwrite = training.overwrite
        if self.output.resolve() == Path(training.model).expanduser().resolve():
            raise SetupError("--output is the model's own folder; a drafter needs another")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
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
        saved = torch.load(path, "cpu", weights_only=True)
        if changed := [key for key, value in self._origins[stage].items() if saved[key] != value]:
            raise SetupError(
                f"{self.progress} holds an unfinished run that differs in its {changed[0]}; "
                "repeat that command to resume it, or delete the folder"
            )
        return saved

    def save(self, stage: str, state: dict[str, Any]) -> None:
        """An interruption leaves the previous save whole."""
        partial = self.progress / "partial"
        torch.save(state | self._origins[stage], partial)
        partial.replace(self.progress / f"{stage}.pt")

    def write_config(self, config: dict[str, Any]) -> None:
        (self.progress / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def publish(self, tensors: dict[str, Tensor]) -> None:
        save_file(tensors, self.progress / "model.safetensors", {"format": "pt"})
        shutil.copymode(self.progress / "config.json", self.progress / "model.safetensors")
        for name in "model.safetensors", "config.json":
            (self.progress / name).replace(self.output / name)
        for name in "answers.pt", "student.pt", "partial", "lock":
            (self.progress / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Anything else in it is the user's.
            self.progress.rmdir()
