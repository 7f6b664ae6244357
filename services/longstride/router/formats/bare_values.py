"""Converts an argument that is written without quotes to JSON, by its type in the tool's schema.

A text is a value of another type than string if it spells one, in JSON or as Python prints it.
Where the schema allows a string too, it must spell one of the allowed types exactly.
"""

import json
import re
from collections.abc import Callable

from longstride.router.structured.argument_types import FIRST_CHARACTERS, ValueType
from longstride.router.structured.tagged_arguments import SCALAR_SPELLINGS
from longstride.rpc import json_text

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# The closing quotes are optional, so that a string without one is not scanned again and again.
_STRING_OR_CONSTANT = re.compile(r"""(["'])((?:\\.|(?!\1).)*+)(\1?)|True|False|None""", re.DOTALL)
_NOT_JSON_IN_STRING = re.compile(r"""\\x[0-9a-f]{2}|\\U000[0-9a-f]{5}|\\.|["\x00-\x1f]""")


class BareValue:
    """Writes one value as JSON while it arrives. Text is held only while its type is undecided."""

    def __init__(self, value_type: ValueType, write: Callable[[str], None]) -> None:
        self._type, self._write = value_type, write
        self._held: list[str] | None = []  # None once the value is known to be a string.
        self._length = 0

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(_escape(text))
        elif text:
            self._held.append(text)
            self._length += len(text)
            if self._must_be_string(self._held[0][0]):
                self._write('"' + _escape("".join(self._held)))
                self._held = None

    def end(self) -> None:
        self._write('"' if self._held is None else _to_json("".join(self._held), self._type))

    def _must_be_string(self, first_character: str) -> bool:
        names = self._type.names
        return "string" in names and not any(
            first_character in FIRST_CHARACTERS[name] and self._length <= _max_length(name)
            for name in names - {"string"}
        )


def _max_length(type_name: str) -> float:
    if type_name in ("integer", "number"):
        return json_text.MAX_DIGITS
    return len("false") if type_name in ("null", "boolean") else float("inf")


def _to_json(text: str, value_type: ValueType) -> str:
    """Return the JSON for a whole value. One that fits no type is a string, so nothing is lost."""
    names = value_type.names
    if "string" not in names:
        converted = _as_scalar(text.strip(), frozenset(SCALAR_SPELLINGS)) or _as_container(text)
    elif text in value_type.strings:
        converted = None
    else:
        converted = _as_scalar(text, names) or _as_container(text)
    return converted or f'"{_escape(text)}"'


def _as_scalar(text: str, names: frozenset[str]) -> str | None:
    spellings = (SCALAR_SPELLINGS[name] for name in names & SCALAR_SPELLINGS.keys())
    if any(re.fullmatch(spelling, text) for spelling in spellings):
        return _PYTHON_CONSTANTS.get(text, text)
    return None


def _as_container(text: str) -> str | None:
    """Return an array or an object as it was written, with Python's spellings changed to JSON's."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return None
    if _is_json(text):
        return text
    respelled = _STRING_OR_CONSTANT.sub(_respell, text)
    return respelled if _is_json(respelled) else None


def _is_json(text: str) -> bool:
    try:
        json_text.loads(text.encode())
    except ValueError:
        return False
    return True


def _respell(token: re.Match[str]) -> str:
    if not token[1]:
        return _PYTHON_CONSTANTS[token[0]]
    return '"' + _NOT_JSON_IN_STRING.sub(_respell_character, token[2]) + '"' * len(token[3])


def _respell_character(found: re.Match[str]) -> str:
    text = found[0]
    if len(text) > 2:
        return json.dumps(chr(int(text[2:], 16)))[1:-1]
    return _escape(text[-1]) if len(text) == 1 or text == "\\'" else text


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
