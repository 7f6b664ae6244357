"""Loads the tokenizer in a model's folder, with its chat templates."""

import codecs
import json
import logging
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from longstride.errors import SetupError

log = logging.getLogger(__name__)

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json")
_FILES = (
    *_VOCABULARIES, "merges.txt", "config.json", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template.json", "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)  # fmt: skip
# Tokenizers of different families split this text differently.
_SAMPLE = (
    "Why isn't the sky BLUE? I'LL ask McDonald's iPhone.\n\nIn 2024, 1234567 paid $3.50 (or 10%)."
    '\r\ndef get_name(self):\n\n    return {"url": f"https://a.org/{self.userName}"}  # ok\n\t'
    "Café, cafe\u0301, \ufb01ne… Привет, мир! 你好。こんにちは नमस्ते สวัสดี 🙂"
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def tokenizer_json(folder: Path) -> str:
    """The text of tokenizer.json. For a folder without one, transformers converts its files."""
    if (path := folder / "tokenizer.json").is_file():
        return path.read_text("utf-8-sig")
    return load_tokenizer(folder).backend_tokenizer.to_str()


def load_tokenizer(folder: Path) -> Any:
    """A tokenizer of transformers, which always has a `backend_tokenizer`."""
    if not has_tokenizer(folder):
        raise SetupError(f"{folder} {_why_no_tokenizer(folder)}")
    # Some of Mistral's tokenizer.json files split words otherwise than their tekken.json does.
    options = {"fix_mistral_regex": True} if (folder / "tekken.json").is_file() else {}
    try:
        with tempfile.TemporaryDirectory(prefix="longstride-") as temporary:
            mirror = _mirror(folder, Path(temporary))
            saved = (mirror / "tokenizer.json").is_file()
            tokenizer = _load_saved(mirror, options) if saved else _convert(mirror)
            if not tokenizer.chat_template and (old := mirror / "chat_template.json").is_file():
                tokenizer.chat_template = json.loads(old.read_bytes()).get("chat_template")
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise SetupError(f"cannot load the tokenizer in {folder}: {error}") from error
    return tokenizer


def _why_no_tokenizer(folder: Path) -> str:
    if (folder / "tekken.json").is_file():
        return (
            "has only Mistral's tekken.json, which is not supported: add the model's "
            "tokenizer.json, tokenizer_config.json and chat template, in transformers' format"
        )
    if (folder / "tokenizer_config.json").is_file():
        return "has tokenizer_config.json but no tokenizer.json: copy it from the base model"
    return "has no tokenizer files: copy the base model's; a draft head belongs in --draft"


def _mirror(folder: Path, mirror: Path) -> Path:
    """Links the tokenizer's files, without two things that mislead transformers.

    It refuses a BOM in JSON, and would put a template's into every prompt. Beside tekken.json, it
    may pass over the other files for mistral_common's tokenizer, which has no chat template.
    """
    for file in (file for pattern in _FILES for file in folder.glob(pattern)):
        data, twin = file.read_bytes(), mirror / file.relative_to(folder)
        if data.startswith(b"version https://git-lfs"):
            raise ValueError(f"{file.name} is only a Git LFS pointer; run `git lfs pull`")
        twin.parent.mkdir(exist_ok=True)
        if data.startswith(codecs.BOM_UTF8):
            twin.write_bytes(data.removeprefix(codecs.BOM_UTF8))
        else:
            twin.symlink_to(file.absolute())
    return mirror


def _load_saved(folder: Path, options: dict[str, Any]) -> Any:
    """The class that the folder names, unless it misreads tokenizer.json.

    A class such as LlamaTokenizer takes only the vocabulary from that file, and splits text in
    its own way. Many checkpoints name the class of another family.
    """
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        named: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
        if type(named) is TokenizersBackend:
            return named
        saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if _read_sample(named.backend_tokenizer) == _read_sample(saved):
            return named
        problem = f"{type(named).__name__} splits text otherwise"
    except Exception as error:  # Such a class may also fail to take the vocabulary.
        problem = f"the class that the model names fails with {type(error).__name__}"
    tokenizer = TokenizersBackend.from_pretrained(folder, **options)
    log.info("tokenizer.json is used as it is, since %s", problem)
    return tokenizer


def _convert(folder: Path) -> Any:
    """Builds a tokenizer from the older files, which leave the splitting of text to the class."""
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        _, text = _read_sample(tokenizer.backend_tokenizer)
        if text.split()[:5] != _SAMPLE.split()[:5]:
            raise ValueError(f"{type(tokenizer).__name__} garbles text")
    except Exception as error:
        if (folder / "tokenizer.model").is_file() and not find_spec("sentencepiece"):
            problem = "tokenizer.model needs `pip install sentencepiece`"
            raise ValueError(f"there is no tokenizer.json, and {problem}") from error
        raise ValueError(f"there is no tokenizer.json, and converting failed: {error}") from error
    return tokenizer


def _read_sample(backend: Tokenizer) -> tuple[list[int], str]:
    """The sample's token ids, and the text that they decode to."""
    backend.no_truncation()
    backend.no_padding()
    ids = backend.encode(_SAMPLE, add_special_tokens=False).ids
    return ids, backend.decode(ids)
