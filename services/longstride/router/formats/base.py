"""The interface that a reply format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from longstride.router.structured.lark import ANY_TEXT, literal

if TYPE_CHECKING:
    from longstride.router.formats.stream import Parsing, TextStream
    from longstride.router.formats.writer import ReplyWriter
    from longstride.router.structured.argument_types import ArgumentTypes
    from longstride.router.structured.call_grammar import CallGrammar
    from longstride.v1.inference_pb2 import Tool


@dataclass(frozen=True)
class ReasoningMarkers:
    """The strings between which a model reasons, at the start of its reply."""

    start: str
    end: str
    padding: str = "\n"  # What the model writes between each marker and its reasoning.


THINK_TAGS = ReasoningMarkers("<think>", "</think>")


@dataclass(frozen=True)
class CallText:
    """How the model writes a turn's calls, with the format's `call_separator` between them."""

    call: str  # with $name and $arguments, which are JSON
    before: str = ""  # the first call
    after: str = ""  # the last call
    after_text: str = ""  # What parts the calls from any text before them.


@dataclass(frozen=True)
class ReplyFormat(ABC):
    """How a family of models writes tool calls and reasoning.

    A format has no state: one instance serves every request, and is pickled to the grammar
    compiler's process.
    """

    name: ClassVar[str]  # as error messages show it
    # The values of --tool-call-parser and --reasoning-parser that select it: vLLM's and SGLang's.
    tool_parser_names: ClassVar[tuple[str, ...]] = ()
    reasoning_parser_names: ClassVar[tuple[str, ...]] = ()
    # The marker that announces a call. If it is empty, only the start of an answer can hold calls,
    # and the format overrides `calls_rule` and `answer_alternatives`.
    call_start: ClassVar[str]
    # How a call begins if the model leaves out `call_start`. It counts only in the answer and for
    # a known tool, and not under a grammar, which would not hold it to its schema.
    unmarked_call_start: ClassVar[str] = ""
    # What comes between one call and the next.
    call_separator: ClassVar[str]
    # A regex for text that cannot begin a call. After it, reasoning has only named `call_start`.
    non_call_regex: ClassVar[str]
    # The other markers that `parse_calls` reads. They reach it even if they are special tokens.
    other_markers: ClassVar[tuple[str, ...]] = ()
    # These apply to any chat template that contains them, whether or not it has this call format.
    reasoning: ClassVar[ReasoningMarkers | None] = None
    # With this, earlier calls go into their message's content if the template would drop them.
    call_text: ClassVar[CallText | None] = None
    templates_garble_calls: ClassVar[bool] = False  # Then they always go there.
    # What is added to the system message if the template ignores `tools`. It needs `call_text`,
    # since $call becomes a sample call. $tools becomes a line of JSON for each tool.
    tools_text: ClassVar[str] = ""

    @abstractmethod
    def detect(self, template_source: str) -> bool:
        """Return whether a chat template writes tool calls in this format."""

    def convert_call_id(self, call_id: str) -> str:
        """Return the id in a form that the model knows. This applies to new and earlier calls.

        For the prefix cache, an id must always give the same result, and a result must give itself.
        """
        return call_id

    def argument_types(
        self, schema: dict[str, Any], check_time: Callable[[], None]
    ) -> ArgumentTypes | None:
        """Return what `parse_calls` must know of a tool's schema.

        This runs off the event loop. `check_time` raises once the request has used up its time.
        """
        return None

    @abstractmethod
    def parse_calls(self, stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
        """Parse what follows one `call_start`, and write each call in it with arguments in JSON.

        Return False, having written nothing, if the text is not a call. The caller then reads it
        again as ordinary text.
        """

    @abstractmethod
    def call_rule(self, grammar: CallGrammar) -> str:
        """Return the Lark rule for one call of any of the tools, from after its `call_start`."""

    def calls_rule(self, grammar: CallGrammar) -> str:
        """Return the Lark rule for all of a reply's calls, from after the first `call_start`."""
        call = self.call_rule(grammar)
        if not grammar.calls.parallel:
            return call
        if grammar.allows_free_text:
            next_start = grammar.rules.text_until(self.call_start)
            return grammar.rules.rule(f"{call} ({next_start} {call})* {ANY_TEXT}")
        next_start = f"{literal(self.call_separator)} {grammar.rules.marker(self.call_start)}"
        return grammar.rules.rule(f"{call} ({next_start} {call})*")

    def separated_calls(self, grammar: CallGrammar) -> str:
        """Return the symbols for all of a reply's calls, if only `call_separator` parts them."""
        call = self.call_rule(grammar)
        if not grammar.calls.parallel:
            return call
        return f"{call} ({literal(self.call_separator)} {call})*"

    def answer_alternatives(self, grammar: CallGrammar, calls: str) -> list[str]:
        """Return the Lark alternatives for an answer, given the rule from `calls_rule`."""
        if grammar.allows_free_text:
            return [ANY_TEXT, f"{grammar.rules.text_until(self.call_start)} {calls}"]
        return [f"{grammar.rules.marker(self.call_start)} {calls}"]


@dataclass(frozen=True)
class ReplyLayout:
    """What the reply to one request may hold besides plain text."""

    reasoning: ReasoningMarkers | None = None  # None if the model cannot reason, or is told not to.
    starts_in_reasoning: bool = False  # The prompt holds the reasoning's start marker.
    tool_format: ReplyFormat | None = None  # None if the model is shown no tools.
    tools: Mapping[str, Tool] = field(default_factory=dict)  # that it may call, by name
    argument_types: Mapping[str, ArgumentTypes | None] = field(default_factory=dict)  # by tool
    has_grammar: bool = False
    continues_reasoning: bool = False  # The prompt also holds the first part of the reasoning.
    separates_reasoning: bool = True  # Otherwise it stays in the text, with its markers.
