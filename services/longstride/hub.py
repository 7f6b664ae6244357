"""Finds a model's files in a folder or on the Hugging Face Hub."""

import errno
import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants, errors, snapshot_download
from huggingface_hub.utils import tqdm

from longstride.errors import SetupError

SETTINGS = ("*.json", "*.jinja", "*.txt", "*.model")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


class _SlowOnly(tqdm):
    """A progress bar that stays hidden when the files are already there."""

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"delay": 2})


def locate(name: str, revision: str | None, files: Sequence[str] = SETTINGS) -> Path:
    """The folder of model `name`, after downloading its `files` if it is on the Hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            problem = "is a file; name its folder" if folder.exists() else "does not exist"
            raise SetupError(f"model {name!r} is not a folder: it {problem}")
        folder = _download(name, revision, tuple(files))
    if not (folder / "config.json").is_file():
        raise SetupError(f"model {name!r} has no config.json{_what_instead(folder)}")
    return folder


def tokenizer_fingerprint(folder: Path) -> str:
    """Covers the files that give tokens their ids, and not the chat template."""
    names = "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"
    present = [folder / name for name in names if (folder / name).is_file()]
    return hashlib.sha256(present[0].read_bytes() if present else b"").hexdigest()[:16]


def _what_instead(folder: Path) -> str:
    """What a folder without config.json holds, as the end of a sentence."""
    if (folder / "adapter_config.json").is_file():
        return ": it is a LoRA adapter; merge it into its base model, and serve the result"
    if (folder / "params.json").is_file() or any(folder.glob("*.gguf")):
        return ": it is in Meta's, Mistral's or llama.cpp's format; serve it in transformers'"
    inner = max(folder.glob("*/config.json"), default=None)
    return f", but its folder {inner.parent} has" if inner else ""


@functools.cache
def _download(name: str, revision: str | None, files: tuple[str, ...]) -> Path:
    # Only chat templates are read from a subfolder, additional_chat_templates.
    nested = [f"*/*{Path(pattern).suffix}" for pattern in files if pattern != "*.jinja"]
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(files),
                ignore_patterns=nested,
                tqdm_class=_SlowOnly,
            )
        )
    except Exception as error:  # The Hub's client raises errors of several libraries.
        raise SetupError(
            f"model {name!r} is not a folder, and fetching it from Hugging Face failed: "
            + explain_failure(error, name, revision)
        ) from error


def explain_failure(error: BaseException, name: str, revision: str | None = None) -> str:
    """Why a download from repository `name` failed, and the remedy."""
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # It only says that the cache could not stand in for the Hub.
    said = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{name}"
        return f"it is gated; ask for access at {page}, then {log_in} for that account"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the repository does not exist or is private; check its name, or {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}; name one of its branches, tags or commits"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set, and {constants.HF_HUB_CACHE} lacks "
            "its files; unset the variable, or point HF_HOME at a cache that has them"
        )
    if isinstance(error, errors.HfHubHTTPError):
        refused = error.response.status_code in (401, 403)
        return f"the token was refused; {log_in} ({said})" if refused else said
    if isinstance(error, errors.HFValidationError):
        return f"it is not a repository's name, such as OWNER/MODEL ({said})"
    # The downloader of large files gives the system's error only as text.
    if any(os.strerror(code) in said for code in _DISK_ERRORS):
        cache = constants.HF_HUB_CACHE
        return f"cannot write to {cache}; free space or set HF_HOME to another folder ({said})"
    return f"{type(error).__name__}: {said}; check the connection to {constants.ENDPOINT}"
