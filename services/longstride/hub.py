"""Finds a model's files in a folder or on the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import snapshot_download

from longstride.errors import SetupError

SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model"]


def locate(name: str, revision: str | None, files: list[str] = SETTINGS) -> Path:
    """The folder of model `name`, after downloading its top-level `files` if it is on the Hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            folder = Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=files, ignore_patterns="*/*"
                )
            )
        except Exception as error:  # The Hub's client raises errors of several libraries.
            reason = str(error).strip().splitlines()[0]
            raise SetupError(
                f"model {name!r} is not a folder and could not be fetched from Hugging Face: {reason}"
            ) from error
    if not (folder / "config.json").is_file():
        raise SetupError(f"model {name!r} has no config.json")
    return folder
