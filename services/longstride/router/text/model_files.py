"""Reads what the router needs of a model: tokenizer, chat template and generation defaults."""

from dataclasses import dataclass
from typing import Any

from longstride.config import Config
from longstride.errors import SetupError
from longstride.router.errors import ApiError, json_object
from longstride.router.formats.registry import FormatChoice
from longstride.router.text.chat import ChatTemplate
from longstride.router.text.generation_config import GenerationConfig
from longstride.router.text.shipped_templates import (
    SHIPPED_TEMPLATES,
    check_control_tokens,
    template_path,
)
from longstride.router.text.vocabulary import Vocabulary
from longstride.tokenizer import has_tokenizer, load_tokenizer


@dataclass(frozen=True)
class ModelFiles:
    """The router's view of a model's folder, which is everything but the weights."""

    sampling: dict[str, Any]  # the defaults, by the request's field
    eos_ids: frozenset[int]
    fingerprint: str  # of the tokenizer
    # Both are missing from a folder that holds only config.json, for random weights.
    vocabulary: Vocabulary | None = None
    template: ChatTemplate | None = None


def load_model_files(config: Config) -> ModelFiles:
    formats = FormatChoice(config.tool_call_parser, config.reasoning_parser)
    source, variables = _read_template_options(config)
    # Slow to import, so it waits until the ports are bound.
    from longstride.hub import locate, tokenizer_fingerprint

    folder = locate(config.model, config.revision)
    generation = GenerationConfig(folder, config.hf_overrides)
    fingerprint = tokenizer_fingerprint(folder)
    generation.log_unapplied()
    sampling, eos_ids = generation.sampling, generation.eos_ids
    if config.random_weights and not has_tokenizer(folder):
        return ModelFiles(sampling, eos_ids, fingerprint)
    tokenizer = load_tokenizer(folder)
    try:
        vocabulary = Vocabulary(tokenizer.backend_tokenizer)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise SetupError(f"cannot use the tokenizer in {folder}: {error}") from error
    if not config.random_weights:  # Such a run may pair a config with any tokenizer.
        generation.check_eos_ids(len(tokenizer))
    if tokenizer.eos_token_id is not None:
        eos_ids |= {tokenizer.eos_token_id}
    if config.chat_template in SHIPPED_TEMPLATES:
        check_control_tokens(config.chat_template, vocabulary.added_ids)
    if source is not None:
        tokenizer.chat_template = source
    return ModelFiles(
        sampling, eos_ids, fingerprint, vocabulary, _build_template(tokenizer, variables, formats)
    )


def _build_template(
    tokenizer: Any, variables: dict[str, Any], formats: FormatChoice
) -> ChatTemplate | None:
    if not (source := tokenizer.chat_template):
        return None
    sources = source.values() if isinstance(source, dict) else [source]
    if not all(isinstance(text, str) for text in sources):
        raise SetupError(f"the model's chat_template must be text, not {source!r:.80}")
    return ChatTemplate(tokenizer, variables, formats)


def _read_template_options(config: Config) -> tuple[str | None, dict[str, Any]]:
    """Return the source that --chat-template names, and the --chat-template-kwargs."""
    try:
        variables = json_object("--chat-template-kwargs", config.chat_template_kwargs or "{}")
    except ApiError as error:
        raise SetupError(str(error)) from None
    if config.chat_template is None:
        return None, variables
    try:
        source = template_path(config.chat_template).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = f"{error}; it takes a file, or one of {', '.join(SHIPPED_TEMPLATES)}"
        raise SetupError(
            f"cannot read --chat-template {config.chat_template}: {problem}"
        ) from error
    if "messages" not in source:
        raise SetupError(f"--chat-template {config.chat_template} never uses `messages`")
    return source, variables
