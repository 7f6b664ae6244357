"""Qwen's XML format, used by Qwen3.5, 3.6, 3.8 and Qwen3-Coder.

A reply looks like this:

    <think>...</think>
    <tool_call>
    <function=weather>
    <parameter=city>
    Oslo
    </parameter>
    </function>
    </tool_call>

Nothing in a value is escaped, and models leave out tags. So a tag ends a value only if what follows
it goes on like a call. A grammar leaves no such doubt: there, the line `</parameter>` ends a value.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from longstride.router.formats.bare_values import BareValue
from longstride.router.formats.base import THINK_TAGS, ReplyFormat
from longstride.router.formats.stream import WHITESPACE, Parsing, TextStream
from longstride.router.formats.writer import ReplyWriter
from longstride.router.structured.argument_types import ArgumentTypes, read_argument_types
from longstride.router.structured.call_grammar import CallGrammar
from longstride.router.structured.lark import literal
from longstride.router.structured.tagged_arguments import KEY_CHARACTER, MAX_KEY_CHARS, Tags

_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_TAGS = Tags(_PARAMETER, ">\n", f"{_PARAMETER_END}\n", _FUNCTION_END)

_GAP = re.compile(r"\s{0,64}")  # between two tags
_NAME = re.compile(f"{KEY_CHARACTER}{{0,{MAX_KEY_CHARS}}}")
# Where a value may end. Only its own closing tag need not start a line.
_VALUE_ENDS = (
    _PARAMETER_END,
    *(f"\n{tag}" for tag in (_PARAMETER_END, _PARAMETER, _FUNCTION_END, _CALL_END)),
)
# The tags that show that a value has ended. The reply's end may stand for all but the first.
_ENDINGS = (
    *((_PARAMETER_END, _FUNCTION_END, tag) for tag in (_CALL_END, _FUNCTION, THINK_TAGS.end)),
    *((_PARAMETER_END, tag) for tag in (_PARAMETER, _CALL_END, THINK_TAGS.end)),
    (_PARAMETER_END, _FUNCTION_END, _CALL),
    (_PARAMETER_END, _CALL, _FUNCTION),
    (_FUNCTION_END, _CALL, _FUNCTION),
    (_FUNCTION_END, _CALL_END, _CALL, _FUNCTION),
    (_FUNCTION_END, _CALL_END, THINK_TAGS.end),
    (_CALL_END, _CALL, _FUNCTION),
)


class QwenXml(ReplyFormat):
    name = "Qwen XML"
    tool_parser_names = ("qwen3_coder", "qwen3_xml")
    call_start = _CALL
    unmarked_call_start = _FUNCTION  # Qwen3-Coder often leaves out <tool_call> after some text.
    call_separator = ""
    non_call_regex = r"\s*([^<\s]|<[^f])"
    other_markers = (_CALL_END,)
    reasoning = THINK_TAGS

    def detect(self, template_source: str) -> bool:
        return all(tag in template_source for tag in (_CALL, _FUNCTION, _PARAMETER))

    def argument_types(
        self, schema: dict[str, Any], check_time: Callable[[], None]
    ) -> ArgumentTypes:
        return read_argument_types(schema, check_time)

    def parse_calls(self, stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
        has_call = False
        yield from stream.skip(WHITESPACE)
        while (yield from _parse_function(stream, writer)):
            has_call = True
            yield from stream.skip_end_marker(_FUNCTION_END)
            yield from stream.skip(WHITESPACE)
        if has_call:
            yield from stream.skip_end_marker(_CALL_END)
        return has_call

    def call_rule(self, grammar: CallGrammar) -> str:
        alternatives = []
        for tool in grammar.calls.tools:
            head = literal(f"\n{_FUNCTION}{tool.name}>\n")
            alternatives.append(f"{head} {grammar.arguments(tool, _TAGS.arguments_rule)}")
        call = grammar.rules.rule(*alternatives)
        # Qwen writes a newline between calls. Nemotron writes one after the last call too.
        return grammar.rules.rule(rf'{call} "\n" {grammar.rules.marker(_CALL_END)} "\n"?')


def _parse_function(stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
    """Parse a function up to its closing tag, or consume nothing and return False."""
    name = yield from _peek_name(stream, "", _FUNCTION)
    head = f"{_FUNCTION}{name}>"
    if not name or not (yield from _has_body(stream, head)) or not writer.begin_call(name.strip()):
        return False
    stream.cursor += len(head)
    types = writer.layout.argument_types.get(name.strip()) or ArgumentTypes()
    missing_keys, separator = set(types.listed), ""
    writer.add_arguments("{")
    yield from stream.skip(WHITESPACE)
    while (key := (yield from _peek_name(stream, "", _PARAMETER))) is not None:
        stream.cursor += len(f"{_PARAMETER}{key}>")
        missing_keys.discard(key)
        writer.add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        value, separator = BareValue(types[key], writer.add_arguments), ", "
        yield from _read_value(stream, value, missing_keys, writer.layout.has_grammar)
        value.end()
        yield from stream.skip_end_marker(_PARAMETER_END)
        yield from stream.skip(WHITESPACE)
    writer.add_arguments("}")
    writer.end_call()
    return True


def _has_body(stream: TextStream, head: str) -> Parsing[bool]:
    """Return whether a parameter or a closing tag follows `head`, which comes next."""
    head += yield from stream.peek(_GAP, len(head))
    return (
        (yield from _peek_name(stream, head, _PARAMETER)) is not None
        or (yield from stream.starts_with(head + _FUNCTION_END))
        or (yield from stream.starts_with(head + _CALL_END))
    )


def _peek_name(stream: TextStream, before: str, tag: str) -> Parsing[str | None]:
    """Return the name in `tag` if the whole tag comes next after `before`, and consume nothing."""
    if not (yield from stream.starts_with(before + tag)):
        return None
    name = yield from stream.peek(_NAME, len(before + tag))
    return name if (yield from stream.starts_with(f"{before}{tag}{name}>")) else None


def _read_value(
    stream: TextStream, value: BareValue, missing_keys: Collection[str], has_grammar: bool
) -> Parsing[None]:
    """Read a value without the newline on either side, and stop before the tag that ends it."""
    has_own_lines = yield from stream.starts_with("\n")
    start = stream.num_consumed + has_own_lines

    def add(text: str, position: int) -> None:
        value.add(text[max(start - position, 0) :])

    while True:
        position = stream.num_consumed
        text, marker = stream.take_until(*_VALUE_ENDS)
        if not marker and stream.is_complete:
            add(_without_partial_end(text), position)
            return
        add(text, position)
        if not marker:
            yield
            continue
        stream.put_back(marker)
        ends_line = yield from stream.continues_with(f"{marker}\n")
        if has_grammar:
            is_end = marker == f"\n{_PARAMETER_END}" and ends_line
        elif marker.endswith(_PARAMETER):
            is_end = yield from _opens_parameter(stream, missing_keys)
        elif marker.startswith("\n") or not has_own_lines:
            is_end = (yield from _has_ending(stream)) or (yield from _closes_before_text(stream))
        else:  # The tag is inside one of the value's lines, as in an XML file.
            is_end = ends_line and (yield from _has_ending(stream))
        if is_end:
            return
        add(marker, stream.num_consumed)
        stream.cursor += len(marker)


def _opens_parameter(stream: TextStream, keys: Collection[str]) -> Parsing[bool]:
    """Return whether the next line is the opening tag of one of `keys`."""
    key = yield from _peek_name(stream, "\n", _PARAMETER)
    return key in keys and (yield from stream.continues_with(f"\n{_PARAMETER}{key}>\n"))


def _has_ending(stream: TextStream) -> Parsing[bool]:
    """Return whether one of `_ENDINGS` comes next."""
    for tags in _ENDINGS:
        if (yield from _peek_tags(stream, tags)):
            return True
    return False


def _closes_before_text(stream: TextStream) -> Parsing[bool]:
    """Return whether the value and its function close next, and what follows is not a tag."""
    if not (ahead := (yield from _peek_tags(stream, (_PARAMETER_END, _FUNCTION_END)))):
        return False
    ahead += yield from stream.peek(_GAP, len(ahead))
    return not (yield from stream.starts_with(f"{ahead}<"))


def _peek_tags(stream: TextStream, tags: tuple[str, ...]) -> Parsing[str]:
    """Return `tags` with the gap before each if they come next, or else an empty string."""
    ahead = ""
    for tag in tags:
        ahead += (yield from stream.peek(_GAP, len(ahead))) + tag
        if not (yield from stream.continues_with(ahead)):
            return ""
    return ahead


def _without_partial_end(text: str) -> str:
    """Drop the start of a closing line, inside which the reply has ended."""
    before, newline, last_line = text.rpartition("\n")
    return before if newline and _PARAMETER_END.startswith(last_line) else text
