"""Reads what the router needs of a model: tokenizer, chat template and generation defaults."""

import codecs
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstride.config import Config
from longstride.errors import SetupError
from longstride.router.chat import ChatTemplate
from longstride.router.errors import ApiError, json_object
from longstride.router.vocabulary import Vocabulary

SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_TOKENIZER_TEXTS = (
    "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template.jinja",
)  # fmt: skip


@dataclass(frozen=True)
class ModelFiles:
    sampling: dict[str, Any]
    eos_ids: frozenset[int]
    fingerprint: str  # of the tokenizer
    # Both are missing from a folder that holds only config.json, for random weights.
    vocabulary: Vocabulary | None = None
    template: ChatTemplate | None = None


def load_model_files(config: Config) -> ModelFiles:
    # Slow to import, so it waits until the ports are bound.
    from longstride.hub import locate, tokenizer_fingerprint

    source, variables = _template_options(config)
    folder = locate(config.model, config.revision)
    settings = _read_json(folder / "config.json") | _read_json(folder / "generation_config.json")
    try:
        sampling = {
            name: type(value)(settings.get(name, value)) for name, value in SAMPLING.items()
        }
    except (TypeError, ValueError) as error:
        raise SetupError(f"model {config.model!r} has a bad sampling default: {error}") from error
    if settings.get("do_sample") is False and "temperature" not in settings:
        sampling["temperature"] = 0.0
    eos = settings.get("eos_token_id", [])
    eos_ids = frozenset(eos if isinstance(eos, list) else [eos])
    if config.random_weights and not any(folder.glob("tokenizer*")):
        return ModelFiles(sampling, eos_ids, tokenizer_fingerprint(folder))
    tokenizer, vocabulary = _load_tokenizer(config, folder)
    if source is not None:
        tokenizer.chat_template = source
    if tokenizer.eos_token_id is not None:
        eos_ids |= {tokenizer.eos_token_id}
    template = ChatTemplate(tokenizer, variables) if tokenizer.chat_template else None
    return ModelFiles(sampling, eos_ids, tokenizer_fingerprint(folder), vocabulary, template)


def _load_tokenizer(config: Config, folder: Path) -> tuple[Any, Vocabulary]:
    from transformers import AutoTokenizer

    if not any(folder.glob("tokenizer*")):
        raise SetupError(
            f"model {config.model!r} has no tokenizer files; a draft head belongs in --draft"
        )
    try:
        with tempfile.TemporaryDirectory(prefix="longstride-") as clean:
            _mirror_without_boms(folder, Path(clean))
            tokenizer: Any = AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
        return tokenizer, Vocabulary(tokenizer.backend_tokenizer)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise SetupError(f"cannot load the tokenizer of {config.model!r}: {error}") from error


def _mirror_without_boms(folder: Path, mirror: Path) -> None:
    """transformers refuses a BOM in JSON, and would put a template's into every prompt."""
    for file in folder.iterdir():
        if file.name in _TOKENIZER_TEXTS:
            (mirror / file.name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        else:
            (mirror / file.name).symlink_to(file.absolute())


def _template_options(config: Config) -> tuple[str | None, dict[str, Any]]:
    try:
        variables = json_object("--chat-template-kwargs", config.chat_template_kwargs or "{}")
    except ApiError as error:
        raise SetupError(str(error)) from None
    if config.chat_template is None:
        return None, variables
    try:
        source = Path(config.chat_template).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read --chat-template {config.chat_template}: {error}") from error
    if "messages" not in source:
        raise SetupError(f"--chat-template {config.chat_template} never uses `messages`")
    return source, variables


def _read_json(path: Path) -> dict[str, Any]:
    """The settings in a file that are not null, or none if there is no such file."""
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return {name: value for name, value in settings.items() if value is not None}
