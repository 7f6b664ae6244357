"""Reads messages and tools, as OpenAI's clients write them, for the HTTP API and the Python client.

A field is kept, or is known to mean nothing to a model, or is refused by name. An empty one counts
as absent.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from longstride.rpc.json_text import dumps, well_formed
from longstride.v1.inference_pb2 import Message, Tool, ToolCall

# What SDKs echo back from a reply, and what applications and gateways note for themselves.
_BOOKKEEPING = {
    *("id", "type", "index", "status", "annotations", "citations", "parsed", "parsed_arguments"),
    *("metadata", "response_metadata", "provider_specific_fields", "extras"),
    *("providerOptions", "providerMetadata", "cache_control", "prompt_cache_breakpoint"),
    *("timestamp", "time", "created", "created_at", "createdAt", "agent", "sender", "weight"),
    *("model", "provider", "usage", "finish_reason", "stop_reason", "logprobs", "token_ids"),
    *("signature", "thought_signature", "extra_content", "reasoning_opaque", "encrypted_content"),
}
_REASONING_FIELDS = (
    *("reasoning_content", "reasoning", "thinking", "reasoning_text", "reasoningContent"),
    *("reasoning_details", "thinking_blocks", "reasoning_items"),
)
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_content", "reasoning_text", "think")
# Where a block of reasoning has its text, and where one that only its maker can read has its data.
_BLOCK_TEXT = ("text", "content", "think", *_REASONING_FIELDS, "reasoningText", "summary")
_BLOCK_OPAQUE = ("format", "data", "closed", "redactedContent")


class FieldError(ValueError):
    """`rule` quotes nothing of the caller's, though `path` may."""

    def __init__(self, path: str, rule: str) -> None:
        super().__init__(f"{path} {rule}")
        self.path, self.rule = path, rule


class _Fields:
    """An object's fields that have not been read yet."""

    def __init__(self, value: Any, path: str) -> None:
        if not isinstance(value, Mapping):
            raise FieldError(path, "must be an object")
        self.path, self._left = path, dict(value)

    def take(self, name: str, kinds: type | tuple[type, ...] = object, words: str = "") -> Any:
        value = self._left.pop(name, None)
        if value is not None and not isinstance(value, kinds):
            raise FieldError(f"{self.path}.{name}", f"must be {words}")
        return value

    def text(self, name: str, required: bool = False) -> str:
        if self._left.get(name) is not None:
            return well_formed(self.take(name, str, "a string"))
        if required:
            raise FieldError(f"{self.path}.{name}", "is required")
        return ""

    def json(self, name: str) -> str:
        value = self.take(name, (Mapping, str), "an object, or its JSON")
        return as_json(value) if value else ""

    def function(self) -> "_Fields":
        """The fields under `function`, or these if they are written without that wrapper."""
        if self.text("type") not in ("", "function"):
            raise FieldError(f"{self.path}.type", "must be 'function'")
        function = self.take("function")
        return self if function is None else _Fields(function, f"{self.path}.function")

    def finish(self) -> None:
        for name, value in self._left.items():
            if value and name not in _BOOKKEEPING and not str(name).startswith("_"):
                raise FieldError(f"{self.path}.{name!s:.100}", "is not supported")


def as_json(value: Any) -> str:
    """A string is taken to be JSON already."""
    return well_formed(value) if isinstance(value, str) else dumps(value)


def read_tool(value: Any, path: str) -> Tool:
    fields = _Fields(value, path)
    function = fields.function()
    description = function.take("description", str, "a string")
    tool = Tool(
        name=function.text("name", required=True),
        description=description and well_formed(description),
        parameters=function.json("parameters"),
        strict=any([each.take("strict", bool, "true or false") for each in (function, fields)]),
    )
    function.finish()
    fields.finish()
    return tool


def read_messages(values: Iterable[Any]) -> list[Message]:
    return [_message(value, f"messages.{index}") for index, value in enumerate(values)]


def _message(value: Any, path: str) -> Message:
    fields = _Fields(value, path)
    if len(value) == 2 and isinstance(value.get("content"), str):  # The common case, quickly.
        return Message(role=fields.text("role", required=True), content=fields.text("content"))
    content, thoughts = read_content(fields.take("content"), f"{path}.content")
    names = (name for name in _REASONING_FIELDS if name in value)
    spellings = [_reasoning(fields.take(name), f"{path}.{name}") for name in names]
    if isinstance(extras := fields.take("provider_specific_fields"), Mapping):  # LiteLLM's.
        spellings += [_reasoning(extras.get(name), path) for name in _REASONING_FIELDS]
    calls = fields.take("tool_calls", Sequence, "a list") or ()
    message = Message(
        role=fields.text("role", required=True),
        content=_lines([*content, *filter(None, [fields.text("refusal")])]),
        name=next(filter(None, [fields.text("name"), fields.text("tool_name")]), ""),
        tool_calls=[_call(call, f"{path}.tool_calls.{i}") for i, call in enumerate(calls)],
        tool_call_id=fields.text("tool_call_id"),
        reasoning_content=_without_repeats([*spellings, _lines(thoughts)]),
    )
    fields.finish()
    return message


def read_content(content: Any, path: str) -> tuple[list[str], list[str]]:
    """The texts of its parts, and apart from them its reasoning."""
    if content is None or isinstance(content, str):
        return [well_formed(content)] if content else [], []
    if not isinstance(content, Sequence):
        raise FieldError(path, "must be a string or a list of parts")
    texts: list[str] = []
    thoughts: list[str] = []
    for index, value in enumerate(content):
        part = _Fields(value, f"{path}.{index}")
        kind = part.text("type")
        if kind in (*_REASONING_PARTS, "redacted_thinking"):
            thoughts += filter(None, [_reasoning(value, part.path)])
            continue
        if kind not in ("", "text", "input_text", "output_text", "refusal"):
            raise FieldError(f"{part.path}.type", "is not supported: only text parts are")
        text = part.text("refusal" if kind == "refusal" else "text", required=True)
        (thoughts if part.take("thought") else texts).append(text)
        part.finish()
    return texts, thoughts


def _call(value: Any, path: str) -> ToolCall:
    if isinstance(value, ToolCall):
        return value
    fields = _Fields(value, path)
    function = fields.function()
    call = ToolCall(
        id=fields.text("id"),
        name=function.text("name", required=True),
        arguments=function.json("arguments") or "{}",
    )
    function.finish()
    fields.finish()
    return call


def _reasoning(value: Any, path: str) -> str:
    """The text of a string, a block or a list of blocks."""
    if not value or isinstance(value, str):
        return well_formed(value or "")
    if isinstance(value, Sequence):
        return _lines([text for block in value if (text := _reasoning(block, path))])
    block = _Fields(value, path)
    texts = [_reasoning(text, path) for name in _BLOCK_TEXT if (text := block.take(name))]
    for name in _BLOCK_OPAQUE:
        block.take(name)
    block.finish()
    return next(filter(None, texts), "")


def _without_repeats(spellings: list[str]) -> str:
    """Gateways give the same reasoning under several names, whole and in pieces."""
    kept: list[str] = []
    for text in filter(None, spellings):
        if not kept or _unbroken(text) not in _unbroken("".join(kept)):
            kept.append(text)
    return _lines(kept)


def _unbroken(text: str) -> str:
    return text.replace("\n", "").strip()


def _lines(texts: list[str]) -> str:
    return "\n".join(texts)
