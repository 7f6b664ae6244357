"""Checks that a drafter's tokens are the target's."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch import Tensor

from longstride.errors import SetupError
from longstride.hub import explain_failure
from longstride.tokenizer import tokenizer_json
from longstride.weights.files import load_pickled

_MAX_PADDING = 1024  # rows by which two embedding tables for one tokenizer may differ


def read_vocabulary(folder: Path, added_tokens: bool = True) -> dict[str, int]:
    """Map tokens to ids. Empty if the folder has no tokenizer that can be read as a fast one."""
    try:
        return Tokenizer.from_str(tokenizer_json(folder)).get_vocab(added_tokens)
    except SetupError:
        return {}
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise SetupError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error


def check_tokenizers(folders: tuple[Path, Path], sizes: tuple[int, int], name: str) -> None:
    """Raise SetupError unless one vocabulary equals or extends the other.

    Added tokens are not compared, since releases of a family rename them.
    """
    small, large = sorted((read_vocabulary(folder, False) for folder in folders), key=len)
    same = small.items() <= large.items() if small else abs(sizes[0] - sizes[1]) <= _MAX_PADDING
    if not same:
        raise SetupError(
            f"{name} and the target use different tokenizers "
            f"(vocabularies of {sizes[0]} and {sizes[1]})"
        )


def check_tokens(tokens: Tensor, vocab: int, name: str) -> None:
    outside = tokens[(tokens < 0) | (tokens >= vocab)]
    if len(outside):
        raise SetupError(
            f"{name} names token {int(outside[0])}, outside the target's vocabulary of {vocab}"
        )


def read_token_map(location: str, vocab: int) -> Tensor:
    """Read the distinct token ids in a torch-saved list: a file, or OWNER/REPO/FILE on the Hub."""
    name, path = f"token map {location!r}", Path(location).expanduser()
    if not path.is_file():
        try:
            path = Path(hf_hub_download(str(path.parent), path.name))
        except Exception as error:  # The Hub's client raises errors of several libraries.
            raise SetupError(
                f"{name} is not a file and could not be fetched from Hugging Face: "
                + explain_failure(error, str(path.parent))
            ) from error
    saved = load_pickled(path)
    tokens = saved.tolist() if isinstance(saved, Tensor) else saved
    listed = isinstance(tokens, list | tuple) and len(tokens) > 0
    if not listed or not all(type(token) is int and abs(token) < 2**63 for token in tokens):
        raise SetupError(f"{name} does not hold a list of token ids")
    distinct = torch.tensor(tokens).unique()
    check_tokens(distinct, vocab, name)
    return distinct
