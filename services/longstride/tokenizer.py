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

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json")
_TOKENIZER_FILES = (
    *_VOCABULARY_FILES, "merges.txt", "config.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.json", "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)  # fmt: skip
# Tokenizers of different families split this text differently.
_SAMPLE = (
    "Why isn't the sky BLUE? I'LL ask McDonald's iPhone.\n\nIn 2024, 1234567 paid $3.50 (or 10%)."
    '\r\ndef get_name(self):\n\n    return {"url": f"https://a.org/{self.userName}"}  # ok\n\t'
    "Café, cafe\u0301, \ufb01ne… Привет, мир! 你好。こんにちは नमस्ते สวัสดี 🙂"
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def tokenizer_json(folder: Path) -> str:
    """Return the text of tokenizer.json, which transformers builds if the folder has none."""
    if (path := folder / "tokenizer.json").is_file():
        return path.read_text("utf-8-sig")
    return load_tokenizer(folder).backend_tokenizer.to_str()


def load_tokenizer(folder: Path) -> Any:
    """Return a transformers tokenizer that has a `backend_tokenizer`, or raise SetupError."""
    if not has_tokenizer(folder):
        raise SetupError(f"{folder} {_explain_missing_tokenizer(folder)}")
    # Some of Mistral's tokenizer.json files split words otherwise than their tekken.json does.
    options = {"fix_mistral_regex": True} if (folder / "tekken.json").is_file() else {}
    try:
        with tempfile.TemporaryDirectory(prefix="longstride-") as temporary:
            copy = _make_clean_copy(folder, Path(temporary))
            if (copy / "tokenizer.json").is_file():
                tokenizer = _load_from_tokenizer_json(copy, options)
            else:
                tokenizer = _convert_legacy_files(copy)
            if not tokenizer.chat_template and (legacy := copy / "chat_template.json").is_file():
                tokenizer.chat_template = json.loads(legacy.read_bytes()).get("chat_template")
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise SetupError(f"cannot load the tokenizer in {folder}: {error}") from error
    return tokenizer


def _explain_missing_tokenizer(folder: Path) -> str:
    if (folder / "tekken.json").is_file():
        return (
            "has only Mistral's tekken.json, which is not supported: add the model's "
            "tokenizer.json, tokenizer_config.json and chat template, in transformers' format"
        )
    if (folder / "tokenizer_config.json").is_file():
        return "has tokenizer_config.json but no tokenizer.json: copy it from the base model"
    return "has no tokenizer files: copy the base model's; a draft head belongs in --draft"


def _make_clean_copy(folder: Path, copy: Path) -> Path:
    """Link the tokenizer's files into `copy`, leaving out BOMs and tekken.json.

    transformers refuses a BOM in JSON, and would put a template's BOM into every prompt. Given
    tekken.json, it may choose mistral_common's tokenizer, which has no chat template.
    """
    for file in (file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)):
        data, target = file.read_bytes(), copy / file.relative_to(folder)
        if data.startswith(b"version https://git-lfs"):
            raise ValueError(f"{file.name} is only a Git LFS pointer; run `git lfs pull`")
        target.parent.mkdir(exist_ok=True)
        if data.startswith(codecs.BOM_UTF8):
            target.write_bytes(data.removeprefix(codecs.BOM_UTF8))
        else:
            target.symlink_to(file.absolute())
    return copy


def _load_from_tokenizer_json(folder: Path, options: dict[str, Any]) -> Any:
    """Load the tokenizer class that the folder names, unless that misreads tokenizer.json.

    A class such as LlamaTokenizer takes only the vocabulary from that file, and splits text in
    its own way. Many checkpoints name the class of another family.
    """
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        named: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
        if type(named) is TokenizersBackend:
            return named
        saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if _round_trip_sample(named.backend_tokenizer) == _round_trip_sample(saved):
            return named
        problem = f"{type(named).__name__} splits text otherwise"
    except Exception as error:  # Such a class may also fail to take the vocabulary.
        problem = f"the class that the model names fails with {type(error).__name__}"
    tokenizer = TokenizersBackend.from_pretrained(folder, **options)
    log.info("tokenizer.json is used as it is, since %s", problem)
    return tokenizer


def _convert_legacy_files(folder: Path) -> Any:
    """Build a tokenizer from the older files, which leave the splitting of text to the class."""
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        _, text = _round_trip_sample(tokenizer.backend_tokenizer)
        if text.split()[:5] != _SAMPLE.split()[:5]:
            raise ValueError(f"{type(tokenizer).__name__} garbles text")
    except Exception as error:
        if (folder / "tokenizer.model").is_file() and not find_spec("sentencepiece"):
            problem = "tokenizer.model needs `pip install sentencepiece`"
            raise ValueError(f"there is no tokenizer.json, and {problem}") from error
        raise ValueError(f"there is no tokenizer.json, and converting failed: {error}") from error
    return tokenizer


def _round_trip_sample(backend: Tokenizer) -> tuple[list[int], str]:
    """Return the sample's token ids, and the text that they decode to."""
    backend.no_truncation()
    backend.no_padding()
    ids = backend.encode(_SAMPLE, add_special_tokens=False).ids
    return ids, backend.decode(ids)
