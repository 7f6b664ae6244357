"""Reads from a tool's schema the types of its arguments, for formats that write strings bare.

This runs in the router, on schemas that no compiler has checked. So it visits each part of a schema
once and runs none of its patterns, and the types that it finds may be more than the schema allows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from longstride.router.structured.schemas import MAX_DEPTH, TYPES, follow_pointer

_MAX_LISTED_STRINGS = 64
# Any other misspelled type allows anything, which reads its values right.
_STRING_ALIASES = ("str", "String", "STRING")
_TYPE_NAMES = {
    type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array",
    dict: "object",
}  # fmt: skip
# The first characters of each type's values, in JSON and as Python prints them.
FIRST_CHARACTERS = {
    "null": "nN", "boolean": "tTfF", "integer": "-0123456789", "number": "-0123456789",
    "array": "[", "object": "{",
}  # fmt: skip


@dataclass(frozen=True)
class ValueType:
    """The JSON types that a value may have. "number" brings "integer" with it."""

    names: frozenset[str] = frozenset(TYPES)
    # Strings that an enum lists, and that could be taken for another type.
    strings: tuple[str, ...] = ()


_ANY, _STRING = ValueType(), ValueType(frozenset({"string"}))


@dataclass(frozen=True)
class ArgumentTypes:
    """The type of each argument of a tool. One that the schema says nothing about is a string."""

    listed: dict[str, ValueType] = field(default_factory=dict)
    unlisted: ValueType = _STRING

    def __getitem__(self, name: str) -> ValueType:
        return self.listed.get(name, self.unlisted)


def read_argument_types(
    schema: Any, check_time: Callable[[], None] = lambda: None
) -> ArgumentTypes:
    """Read a tool's schema. `check_time` is called for each part, and may raise to stop."""
    reader = _TypeReader(schema, check_time)
    listed: dict[str, list[ValueType]] = {}
    unlisted: list[ValueType] = []
    for part in reader.root_parts():
        for name, inner in _get(part, "properties", dict).items():
            listed.setdefault(name, []).append(reader.read(inner))
        unlisted += map(reader.read, _get(part, "patternProperties", dict).values())
        if part.get("additionalProperties", False) is not False:
            unlisted.append(reader.read(part["additionalProperties"]))
    return ArgumentTypes(
        {name: _merge(types) for name, types in listed.items()},
        _merge(unlisted) if unlisted else _STRING,
    )


class _TypeReader:
    def __init__(self, root: Any, check_time: Callable[[], None]) -> None:
        self._root, self._check_time = root, check_time
        self._types: dict[int, ValueType] = {}  # by the id of a part of `root`

    def root_parts(self) -> Iterator[dict[str, Any]]:
        """Yield the root, and each schema that it refers to or combines."""
        pending, seen = [self._root], set()
        while pending:
            self._check_time()
            if isinstance(part := pending.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                pending.append(self._referent(part))
                for keyword in "allOf", "anyOf", "oneOf":
                    pending += _get(part, keyword, list)

    def read(self, schema: Any, depth: int = 0) -> ValueType:
        self._check_time()
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return _ANY
        if id(schema) not in self._types:
            self._types[id(schema)] = _ANY  # for a reference back to it
            required = [self._referent(schema), *_get(schema, "allOf", list)]
            types = [*_own_types(schema), *(self.read(each, depth + 1) for each in required)]
            for keyword in "anyOf", "oneOf":
                if options := _get(schema, keyword, list):
                    types.append(_union([self.read(each, depth + 1) for each in options]))
            names = _ANY.names.intersection(*(each.names for each in types))
            self._types[id(schema)] = ValueType(names, _first_strings(types))
        return self._types[id(schema)]

    def _referent(self, schema: dict[str, Any]) -> Any:
        """Return what `$ref` points to, or None unless it is a JSON pointer into the root."""
        reference = _get(schema, "$ref", str)
        if reference[:2] not in ("#", "#/"):
            return None
        try:
            return follow_pointer(self._root, reference[1:])
        except (LookupError, TypeError, ValueError):
            return None


def _own_types(schema: dict[str, Any]) -> Iterator[ValueType]:
    """Yield what each of `type`, `enum` and `const` allows."""
    names = _get(schema, "type", list) or [schema.get("type")]
    names = ["string" if name in _STRING_ALIASES else name for name in names]
    if all(name in TYPES for name in names):
        yield _named([*names, "null"] if schema.get("nullable") is True else names)
    for values in _get(schema, "enum", list), [schema["const"]] if "const" in schema else []:
        if values:
            types = _named(_TYPE_NAMES.get(type(value), "number") for value in values)
            starts = tuple("".join(FIRST_CHARACTERS.values()))
            strings = (each for each in values if isinstance(each, str) and each.startswith(starts))
            yield ValueType(types.names, tuple(islice(strings, _MAX_LISTED_STRINGS)))


def _named(names: Iterable[str]) -> ValueType:
    found = frozenset(names)
    return ValueType(found | {"integer"} if "number" in found else found)


def _union(types: list[ValueType]) -> ValueType:
    return ValueType(frozenset().union(*(each.names for each in types)), _first_strings(types))


def _merge(types: list[ValueType]) -> ValueType:
    """Join what several parts say of one argument. A part that allows anything adds nothing."""
    return _union([each for each in types if each.names != _ANY.names] or types)


def _first_strings(types: list[ValueType]) -> tuple[str, ...]:
    return tuple(islice(chain.from_iterable(each.strings for each in types), _MAX_LISTED_STRINGS))


def _get(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    """Return a keyword's value, or an empty one if it is missing or not of the type `kind`."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()
