"""Reads the JSON of a tool call as a model writes it, keeping the text of its arguments."""

import json
import re
from collections.abc import Callable, Iterator

from longstride.router.errors import ApiError, json_object

# A call up to the brace that opens its arguments, if it is in the usual order.
_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
# Members that some models add to a call, and that say nothing about it.
_LABELS = ("type", "id")
_LABELS_AND_BRACE = re.compile(r'(?:\s*+,\s*+"(?:type|id)"\s*+:\s*+(?:"[\w-]*"|\d+))*+\s*+\}?\s*+')
_STRUCTURE, _IN_STRING = re.compile(r'["{}\[\]<\\]'), re.compile(r'["\\\n]')
_PUNCTUATION = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


class Nesting:
    """Follows the depth of JSON text as it arrives."""

    def __init__(self) -> None:
        self.depth = 0
        self.broken = False  # The next character shows that braces are missing, or this is no JSON.
        self.lenient = False  # Only a tag breaks the text.
        self._in_string = self._escaped = False

    def follow(self, text: str, at: int, stop_at: Callable[[int], bool]) -> int:
        """Reads from `at` until `stop_at(depth)`, a break or the end, and returns that position."""
        while at < len(text):
            if self._escaped:
                self._escaped, at = False, at + 1
            found = (_IN_STRING if self._in_string else _STRUCTURE).search(text, at)
            if not found:
                break
            char, at = found[0], found.end()
            if char == '"':
                self._in_string = not self._in_string
            elif char == "\\" and self._in_string:
                self._escaped = True
            elif char in "{}[]":
                self.depth += 1 if char in "{[" else -1
                if stop_at(self.depth):
                    return at
            elif char == "<" or not self.lenient:
                self.broken = True
                return found.start()
        return len(text)


def call_head(text: str) -> str:
    """The tool's name if `text` is a call up to its arguments' opening brace, or else nothing."""
    head = _HEAD.fullmatch(text)
    return head[1] if head else ""


def whole_call(text: str) -> tuple[str, str]:
    """A call's name and arguments. The name is empty unless the two hold all that `text` says."""
    text = text.strip()
    try:
        call = json_object("call", text)
    except ApiError:
        return "", ""
    members = [member for member in _members(text) if member[0] not in ("name", *_LABELS)]
    key, written = members[0] if members else ("arguments", "{}")
    name, arguments = call.get("name"), call.get(key)
    if not isinstance(name, str) or len(members) > 1 or key not in ("arguments", "parameters"):
        return "", ""
    if arguments is None:
        return name, "{}"
    return name, arguments if isinstance(arguments, str) else written


def stray_text(tail: str) -> str:
    """What a call holds after its arguments, unless that only closes it."""
    return "" if _LABELS_AND_BRACE.fullmatch(tail) else tail


def _members(text: str) -> Iterator[tuple[str, str]]:
    """The keys of a valid JSON object, each with its value as it is written."""

    def next_value(at: int) -> int:
        punctuation = _PUNCTUATION.match(text, at)
        assert punctuation
        return punctuation.end()

    end = 1
    while text[start := next_value(end)] != "}":
        key, end = _DECODER.raw_decode(text, start)
        _, end = _DECODER.raw_decode(text, start := next_value(end))
        yield key, text[start:end]
