"""What the router sends to the grammar compiler, and the grammar or error that it gets back."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longstride.router.formats.base import ReasoningMarkers, ReplyFormat

TOO_COMPLEX = "it is too complex or too deeply nested"


class GrammarError(Exception):
    """The caller's schema or grammar cannot be used.

    The caller reads "`field` `summary`: `problem`". Only `problem` may quote the request.
    """

    def __init__(self, problem: str, field: str = "", summary: str = "cannot be compiled") -> None:
        super().__init__(problem, field, summary)
        self.problem, self.field, self.summary = problem, field, summary


@dataclass(frozen=True)
class ToolSpec:
    name: str
    schema: str  # the JSON schema of its arguments
    strict: bool


@dataclass(frozen=True)
class CallsSpec:
    """The tool calls that a reply may make."""

    tool_format: ReplyFormat
    tools: tuple[ToolSpec, ...]
    required: bool  # The answer must be one call or more.
    parallel: bool  # The answer may hold more than one call.


@dataclass(frozen=True)
class ReplySpec:
    """Everything that a reply's grammar depends on. Its repr is the key of the compiler's cache."""

    output_format: str | None  # the request's field: json_object, json_schema, regex or grammar
    output_source: str  # the schema, regex or grammar in that field
    calls: CallsSpec | None = None
    reasoning: ReasoningMarkers | None = None
    starts_in_reasoning: bool = False
    added_ids: dict[str, int] = field(default_factory=dict)  # the tokenizer's added tokens, by text
    # Keeps API keys apart in the cache, whose hits would tell one key about another's schemas.
    scope: bytes = b""

    def with_only_strict_schemas(self) -> ReplySpec:
        """Return the same spec, except that tools that are not strict take any arguments."""
        if not self.calls:
            return self
        tools = (tool if tool.strict else replace(tool, schema="{}") for tool in self.calls.tools)
        return replace(self, calls=replace(self.calls, tools=tuple(tools)))


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's JSON form."""

    text: str
    start_token: int | None  # The grammar applies after this token, or from the start if None.
