"""Parsers and a grammar for calls in JSON: {"name": ..., "arguments": {...}}, or only arguments.

The arguments are passed on exactly as the model wrote them, so no digit or key is changed.
"""

import json
import re
from collections.abc import Callable, Iterator

from longstride.router.formats.stream import WHITESPACE, Parsing, TextStream
from longstride.router.formats.writer import ReplyWriter
from longstride.router.structured.call_grammar import CallGrammar
from longstride.router.structured.lark import literal
from longstride.rpc import json_text

NOT_AN_OBJECT = r"\s*[^{\s]"
# A call up to the brace that opens its arguments, if its members are in the usual order.
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
# Members that some models add to a call, and that say nothing about it.
_IGNORED_KEYS = ("type", "id")
# What may follow the arguments without meaning anything: such members, and the closing brace.
_EMPTY_TAIL = re.compile(r'(?:\s*+,\s*+"(?:type|id)"\s*+:\s*+(?:"[\w-]*"|\d+))*+\s*+\}?\s*+')
# The characters that the scanner must look at, outside a string and inside one.
_OUTSIDE_STRING, _INSIDE_STRING = re.compile(r'["{}\[\]<\\]'), re.compile(r'["\\\n]')
_WORD = re.compile(r"[\w.:/-]{0,256}")  # a tool's name, or a call's id
_PUNCTUATION = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


def json_call_rule(grammar: CallGrammar, arguments_key: str, more_members: str = "") -> str:
    """Return the rule for a call, spaced as the chat template will write it in the history."""
    alternatives = []
    for tool in grammar.calls.tools:
        head = literal(f'{{"name": "{tool.name}", "{arguments_key}": ')
        alternatives.append(f'{head} {grammar.json_arguments(tool)} {more_members} "}}"')
    return grammar.rules.rule(*alternatives)


def parse_json_call(stream: TextStream, writer: ReplyWriter, end_marker: str) -> Parsing[bool]:
    """Parse one call and its `end_marker`, which may be missing. Return False if it is no call.

    A call in the usual order streams its arguments. One in another order or without arguments, or
    one that the writer would hold back anyway, is checked and sent whole.
    """
    yield from stream.skip(WHITESPACE)
    if not (yield from stream.starts_with("{")):
        return False
    scanner = _JsonScanner(stream)
    pieces: list[str] = []
    yield from scanner.read(pieces.append, until=lambda depth: depth != 1)
    head = None if writer.holds_calls else _HEAD.fullmatch("".join(pieces))
    if head and writer.begin_call(head[1]):
        yield from _stream_arguments(scanner, writer)
    else:
        yield from scanner.read_rest(pieces.append)
        name, arguments = _parse_whole_call("".join(pieces))
        if not writer.begin_call(name):
            return False
        writer.add_arguments(arguments)
    writer.end_call()
    yield from stream.skip_end_marker(end_marker)
    return True


def parse_json_list(stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
    """Parse a list of calls, up to the first item that is none. Return False if it has no call."""
    if not (yield from stream.take("[")) or not (yield from parse_json_call(stream, writer, ",")):
        return False
    while (yield from stream.attempt(parse_json_call(stream, writer, ","))):
        pass
    yield from stream.skip_end_marker("]")
    return True


def parse_json_arguments(stream: TextStream, writer: ReplyWriter, name: str) -> Parsing[bool]:
    """Stream the object that comes next as a call of `name`. Return False if it is no call."""
    if not (yield from stream.starts_with("{")) or not writer.begin_call(name):
        return False
    scanner = _JsonScanner(stream)
    scanner.only_tags_break = True
    yield from scanner.read(writer.add_arguments, until=lambda depth: depth == 0)
    writer.end_call()
    return True


def take_word(stream: TextStream) -> Parsing[str]:
    """Consume a name or id outside JSON, with the whitespace around it. It may be empty."""
    yield from stream.skip(WHITESPACE)
    word = yield from stream.peek(_WORD, 0)
    stream.cursor += len(word)
    yield from stream.skip(WHITESPACE)
    return word


class _JsonScanner:
    """Follows the nesting depth of one JSON object as it arrives, without parsing it."""

    def __init__(self, stream: TextStream) -> None:
        self.only_tags_break = False  # Otherwise a raw newline or a stray backslash does too.
        self._stream = stream
        self._depth = 0
        self._is_broken = False  # The next character shows that braces are missing, or no JSON.
        self._in_string = self._after_backslash = False

    def read(self, write: Callable[[str], None], until: Callable[[int], bool]) -> Parsing[None]:
        """Pass text to `write` until a bracket makes `until(depth)` true, or the object is over."""
        stream = self._stream
        while True:
            start = stream.cursor
            stream.cursor = self._scan(stream.buffer, start, until)
            write(stream.buffer[start : stream.cursor])
            if until(self._depth) or self._is_over():
                return
            yield

    def read_rest(self, write: Callable[[str], None]) -> Parsing[None]:
        if not self._is_over():
            yield from self.read(write, until=lambda depth: depth == 0)

    def _is_over(self) -> bool:
        return self._depth == 0 or self._is_broken or self._stream.is_exhausted

    def _scan(self, text: str, position: int, until: Callable[[int], bool]) -> int:
        """Return the position at which `until(depth)` holds, the JSON breaks or `text` ends."""
        while position < len(text):
            if self._after_backslash:
                self._after_backslash, position = False, position + 1
            found = (_INSIDE_STRING if self._in_string else _OUTSIDE_STRING).search(text, position)
            if not found:
                break
            char, position = found[0], found.end()
            if char == '"':
                self._in_string = not self._in_string
            elif char == "\\" and self._in_string:
                self._after_backslash = True
            elif char in "{}[]":
                self._depth += 1 if char in "{[" else -1
                if until(self._depth):
                    return position
            elif char == "<" or not self.only_tags_break:
                self._is_broken = True
                return found.start()
        return len(text)


def _stream_arguments(scanner: _JsonScanner, writer: ReplyWriter) -> Parsing[None]:
    """Send the arguments from after their opening brace. Other members after them become text."""
    scanner.only_tags_break = True  # The call has been announced, and cannot be taken back.
    writer.add_arguments("{")
    yield from scanner.read(writer.add_arguments, until=lambda depth: depth == 1)
    pieces: list[str] = []
    yield from scanner.read_rest(pieces.append)
    if not _EMPTY_TAIL.fullmatch(tail := "".join(pieces)):
        writer.add_text(tail)


def _parse_whole_call(text: str) -> tuple[str, str]:
    """Return a call's name and arguments, or an empty name if those two are not all it holds."""
    try:
        call = json_text.loads(text.encode())
    except ValueError:
        return "", ""
    members = [member for member in _members(text) if member[0] not in ("name", *_IGNORED_KEYS)]
    key, as_written = members[0] if members else ("arguments", "{}")
    name, arguments = call.get("name"), call.get(key)
    if not isinstance(name, str) or len(members) > 1 or key not in ("arguments", "parameters"):
        return "", ""
    if arguments is None:
        return name, "{}"
    return name, arguments if isinstance(arguments, str) else as_written


def _members(text: str) -> Iterator[tuple[str, str]]:
    """Yield the keys of a valid JSON object, each with the text of its value."""

    def skip_punctuation(position: int) -> int:
        punctuation = _PUNCTUATION.match(text, position)
        assert punctuation
        return punctuation.end()

    end = 1
    while text[start := skip_punctuation(end)] != "}":
        key, end = _DECODER.raw_decode(text, start)
        _, end = _DECODER.raw_decode(text, start := skip_punctuation(end))
        yield key, text[start:end]
