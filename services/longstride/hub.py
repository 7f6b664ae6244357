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

# The default download: configs, chat templates and the tokenizer, but no weights.
CONFIG_FILE_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


class _DelayedProgressBar(tqdm):
    """A progress bar that appears only after two seconds, so cached files show none."""

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"delay": 2})


def locate(name: str, revision: str | None, files: Sequence[str] = CONFIG_FILE_PATTERNS) -> Path:
    """Return the folder of model `name`. From the Hub, first download what matches `files`."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            problem = "is a file; name its folder" if folder.exists() else "does not exist"
            raise SetupError(f"model {name!r} is not a folder: it {problem}")
        folder = _download(name, revision, tuple(files))
    if not (folder / "config.json").is_file():
        raise SetupError(f"model {name!r} has no config.json{_describe_contents(folder)}")
    return folder


def tokenizer_fingerprint(folder: Path) -> str:
    """Hash the file that assigns token ids. The chat template does not affect the result."""
    names = "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"
    present = [folder / name for name in names if (folder / name).is_file()]
    return hashlib.sha256(present[0].read_bytes() if present else b"").hexdigest()[:16]


def _describe_contents(folder: Path) -> str:
    """Describe what a folder without config.json holds instead, to end an error message."""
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
                tqdm_class=_DelayedProgressBar,
            )
        )
    except Exception as error:  # The Hub's client raises errors of several libraries.
        raise SetupError(
            f"model {name!r} is not a folder, and fetching it from Hugging Face failed: "
            + explain_failure(error, name, revision)
        ) from error


def explain_failure(error: BaseException, name: str, revision: str | None = None) -> str:
    """Say why a download from repository `name` failed, and what the user can do about it."""
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # The outer error says only that the files are not cached.
    message = " ".join(str(error).split()) or type(error).__name__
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
        is_refused = error.response.status_code in (401, 403)
        return f"the token was refused; {log_in} ({message})" if is_refused else message
    if isinstance(error, errors.HFValidationError):
        return f"it is not a repository's name, such as OWNER/MODEL ({message})"
    # The downloader of large files gives the system's error only as text.
    if any(os.strerror(code) in message for code in _DISK_ERRORS):
        cache = constants.HF_HUB_CACHE
        return f"cannot write to {cache}; free space or set HF_HOME to another folder ({message})"
    return f"{type(error).__name__}: {message}; check the connection to {constants.ENDPOINT}"
