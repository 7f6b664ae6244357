"""Finds a model's files in a folder or on the Hugging Face Hub."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from longstride.errors import SetupError

SETTINGS = ("*.json", "*.jinja", "*.txt", "*.model")


class _SlowOnly(tqdm):
    """A progress bar that stays hidden when the files are already there."""

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"delay": 2})


def locate(name: str, revision: str | None, files: Sequence[str] = SETTINGS) -> Path:
    """The folder of model `name`, after downloading its top-level `files` if it is on the Hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            problem = "is a file; name its folder" if folder.exists() else "does not exist"
            raise SetupError(f"model {name!r} is not a folder: it {problem}")
        folder = _download(name, revision, tuple(files))
    if not (folder / "config.json").is_file():
        raise SetupError(f"model {name!r} has no config.json")
    return folder


def tokenizer_fingerprint(folder: Path) -> str:
    """Covers the files that give tokens their ids, and not the chat template."""
    names = "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"
    present = [folder / name for name in names if (folder / name).is_file()]
    return hashlib.sha256(present[0].read_bytes() if present else b"").hexdigest()[:16]


@functools.cache
def _download(name: str, revision: str | None, files: tuple[str, ...]) -> Path:
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(files),
                ignore_patterns="*/*",
                tqdm_class=_SlowOnly,
            )
        )
    except Exception as error:  # The Hub's client raises errors of several libraries.
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"model {name!r} is not a folder, and fetching it from Hugging Face failed: {reason}"
        ) from error
