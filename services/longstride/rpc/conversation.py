"""Converts chat messages and tools from OpenAI's format to protobuf, for the APIs and the client.

A known field is used, or ignored because it means nothing to a model, or rejected with an error
that names it. An unknown field's path is added to the list `unknown`; without that list, it is
rejected too. An empty field counts as absent.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from longstride.rpc.json_text import dumps, replace_surrogates
from longstride.v1.inference_pb2 import Message, Tool, ToolCall

# Fields that SDKs echo back from a reply, or that applications and gateways add for their own use.
_IGNORED_FIELDS = {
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
# The fields of a reasoning block: those with text, and those that only its provider can read.
_BLOCK_TEXT = ("text", "content", "think", *_REASONING_FIELDS, "reasoningText", "summary")
_BLOCK_OPAQUE = ("format", "data", "closed", "redactedContent")
# The types of content parts that hold media, and the fields in which parts and messages hold it.
_MEDIA_NAMES = {
    name: medium
    for medium in ("image", "video", "audio")
    for name in (medium, f"{medium}s", f"{medium}_url", f"{medium}_embeds", f"input_{medium}")
}


class FieldError(ValueError):
    """The field at `path` breaks `rule`. Only `path` can contain text from the caller."""

    def __init__(self, path: str, rule: str) -> None:
        super().__init__(f"{path} {rule}")
        self.path, self.rule = path, rule


class Fields:
    """Reads the fields of a JSON object, and tracks which of them are still unread."""

    def __init__(self, value: Any, path: str, unknown: list[str] | None) -> None:
        if not isinstance(value, Mapping):
            raise FieldError(path, "must be an object")
        self.path, self._unread, self._unknown = path, dict(value), unknown

    def take(self, name: str, types: type | tuple[type, ...] = object, expected: str = "") -> Any:
        """Remove and return a field, or None. `expected` describes `types` in an error."""
        value = self._unread.pop(name, None)
        if value is not None and not isinstance(value, types):
            raise FieldError(f"{self.path}.{name}", f"must be {expected}")
        return value

    def text(self, name: str, required: bool = False) -> str:
        if self._unread.get(name) is not None:
            return replace_surrogates(self.take(name, str, "a string"))
        if required:
            raise FieldError(f"{self.path}.{name}", "is required")
        return ""

    def json(self, name: str) -> str:
        value = self.take(name, (Mapping, str), "an object, or its JSON")
        return as_json(value) if value else ""

    def function(self) -> "Fields":
        """Return the fields nested under "function", or `self` if that wrapper was left out."""
        if self.text("type") not in ("", "function"):
            raise FieldError(f"{self.path}.type", "must be 'function'")
        function = self.take("function")
        if function is None:
            return self
        return Fields(function, f"{self.path}.function", self._unknown)

    def reject_media(self) -> None:
        kind = self._unread.get("type")
        found = [("type", kind)] if isinstance(kind, str) else []
        found += [(name, name) for name in _MEDIA_NAMES if self._unread.get(name)]
        for field, name in found:
            if name in _MEDIA_NAMES:
                rule = f"is {_MEDIA_NAMES[name]} input, which is not supported: only text is"
                raise FieldError(f"{self.path}.{field}", rule)

    def report_unread(self, *unsupported: str) -> None:
        """The `unsupported` fields would change the output, so they are never just listed."""
        for name, value in self._unread.items():
            if value and name not in _IGNORED_FIELDS and not str(name).startswith("_"):
                path = f"{self.path}.{name!s:.100}"
                if self._unknown is None or name in unsupported:
                    raise FieldError(path, "is not supported")
                self._unknown.append(path)
        self._unread.clear()


def as_json(value: Any) -> str:
    """Serialize `value` as JSON. A string is assumed to be JSON already."""
    return replace_surrogates(value) if isinstance(value, str) else dumps(value)


def read_tool(value: Any, path: str, unknown: list[str] | None = None) -> Tool:
    """Convert one tool definition. `path` locates it in error messages."""
    fields = Fields(value, path, unknown)
    function = fields.function()
    description = function.take("description", str, "a string")
    tool = Tool(
        name=function.text("name", required=True),
        description=description and replace_surrogates(description),
        parameters=function.json("parameters"),
        strict=any([each.take("strict", bool, "true or false") for each in (function, fields)]),
    )
    function.report_unread("input_schema", "inputSchema")
    fields.report_unread()
    return tool


def read_tools(values: Iterable[Any], path: str, unknown: list[str] | None = None) -> list[Tool]:
    return [read_tool(value, f"{path}.{index}", unknown) for index, value in enumerate(values)]


def read_messages(values: Iterable[Any], unknown: list[str] | None = None) -> list[Message]:
    return [
        _read_message(value, f"messages.{index}", unknown) for index, value in enumerate(values)
    ]


def _read_message(value: Any, path: str, unknown: list[str] | None) -> Message:
    fields = Fields(value, path, unknown)
    if len(value) == 2 and isinstance(value.get("content"), str):  # A fast path for most messages.
        return Message(role=fields.text("role", required=True), content=fields.text("content"))
    fields.reject_media()
    content, reasoning_parts = read_content(fields.take("content"), f"{path}.content", unknown)
    names = (name for name in _REASONING_FIELDS if name in value)
    variants = [_read_reasoning(fields.take(name), f"{path}.{name}", unknown) for name in names]
    if isinstance(extras := fields.take("provider_specific_fields"), Mapping):  # LiteLLM's.
        variants += [_read_reasoning(extras.get(name), path, unknown) for name in _REASONING_FIELDS]
    calls = fields.take("tool_calls", Sequence, "a list") or ()
    message = Message(
        role=fields.text("role", required=True),
        content=_join_lines([*content, *filter(None, [fields.text("refusal")])]),
        name=next(filter(None, [fields.text("name"), fields.text("tool_name")]), ""),
        tool_calls=[
            _read_call(call, f"{path}.tool_calls.{i}", unknown) for i, call in enumerate(calls)
        ],
        tool_call_id=fields.text("tool_call_id"),
        reasoning_content=_join_distinct([*variants, _join_lines(reasoning_parts)]),
    )
    fields.report_unread("function_call", "tools", "prefix", "partial")
    return message


def read_content(
    content: Any, path: str, unknown: list[str] | None = None
) -> tuple[list[str], list[str]]:
    """Split a message's content, a string or a list of parts, into (texts, reasoning texts)."""
    if content is None or isinstance(content, str):
        return [replace_surrogates(content)] if content else [], []
    if not isinstance(content, Sequence):
        raise FieldError(path, "must be a string or a list of parts")
    texts: list[str] = []
    reasoning_parts: list[str] = []
    for index, value in enumerate(content):
        part = Fields(value, f"{path}.{index}", unknown)
        part.reject_media()
        kind = part.text("type")
        if kind in (*_REASONING_PARTS, "redacted_thinking"):
            reasoning_parts += filter(None, [_read_reasoning(value, part.path, unknown)])
            continue
        if kind not in ("", "text", "input_text", "output_text", "refusal"):
            raise FieldError(f"{part.path}.type", "is not supported: only text parts are")
        text = part.text("refusal" if kind == "refusal" else "text", required=True)
        (reasoning_parts if part.take("thought") else texts).append(text)
        part.report_unread()
    return texts, reasoning_parts


def is_media_part(value: Any) -> bool:
    """Return whether `value` is a content part whose type is an image, a video or audio."""
    return isinstance(value, Mapping) and str(value.get("type")) in _MEDIA_NAMES


def _read_call(value: Any, path: str, unknown: list[str] | None) -> ToolCall:
    if isinstance(value, ToolCall):
        return value
    fields = Fields(value, path, unknown)
    function = fields.function()
    call = ToolCall(
        id=fields.text("id"),
        name=function.text("name", required=True),
        arguments=function.json("arguments") or "{}",
    )
    function.report_unread("args", "input")
    fields.report_unread()
    return call


def _read_reasoning(value: Any, path: str, unknown: list[str] | None) -> str:
    """Return the reasoning text in a string, a block or a list of blocks."""
    if not value or isinstance(value, str):
        return replace_surrogates(value or "")
    if isinstance(value, Sequence):
        return _join_lines(
            [text for block in value if (text := _read_reasoning(block, path, unknown))]
        )
    block = Fields(value, path, unknown)
    texts = [
        _read_reasoning(text, path, unknown) for name in _BLOCK_TEXT if (text := block.take(name))
    ]
    for name in _BLOCK_OPAQUE:
        block.take(name)
    block.report_unread()
    return next(filter(None, texts), "")


def _join_distinct(variants: list[str]) -> str:
    """Join reasoning texts without repeats: gateways send one under several names, or in pieces."""
    kept: list[str] = []
    for text in filter(None, variants):
        if not kept or _strip_newlines(text) not in _strip_newlines("".join(kept)):
            kept.append(text)
    return _join_lines(kept)


def _strip_newlines(text: str) -> str:
    return text.replace("\n", "").strip()


def _join_lines(texts: list[str]) -> str:
    return "\n".join(texts)
