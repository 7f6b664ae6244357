"""Reads a JSON schema: checks its keywords, follows its references and expands its unions."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from longstride.router.structured.spec import TOO_COMPLEX, GrammarError
from longstride.rpc import json_text

MAX_DEPTH = 100
MAX_STEPS = 200_000
MAX_DIGITS = 400  # On either side of the point: more than any float has.
TOO_DEEP = f"it is too deeply nested: the recursion limit is {MAX_DEPTH} levels"
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

Schema = dict[str, Any] | bool
# The checked keywords of one schema, less those that refer to others for the same value.
Part = dict[str, Any]


class Case(NamedTuple):
    """One way to fit a schema: by fitting all `parts`.

    `choices` has the id of each oneOf on the way, and the index of the option taken there.
    """

    parts: tuple[Part, ...] = ()
    choices: tuple[tuple[int, int], ...] = ()

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> dict[str, None]:
        """The names under `keyword` in any part, in order."""
        return dict.fromkeys(name for names in self.all(keyword) for name in names)

    def types(self) -> list[str]:
        """Where any number fits, "integer" is listed too."""
        allowed = [
            {*names, "integer"} if "number" in names else names for names in self.all("type")
        ]
        return [name for name in TYPES if all(name in names for names in allowed)]

    def property_schemas(self, name: str) -> list[Schema]:
        schemas = []
        for part in self.parts:
            patterns = part.get("patternProperties", {})
            own = [patterns[pattern] for pattern in patterns if re.search(pattern, name, re.ASCII)]
            if name in part.get("properties", ()):
                own.append(part["properties"][name])
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def constants(self) -> dict[Hashable, Any] | None:
        """The values that every enum lists, by their identity in JSON."""
        if not (enums := self.all("enum")):
            return None
        return {key: value for key, value in enums[0].items() if all(key in e for e in enums)}


def parse(text: str) -> dict[str, Any]:
    """Numbers become ints and Decimals, so that they keep their digits."""
    try:
        schema = json_text.loads(text.encode(), long_number=Decimal)
    except ValueError as error:
        raise GrammarError(str(error), verdict="is not valid JSON") from None
    if not isinstance(schema, dict):
        raise GrammarError("it must be a JSON object")
    return _without_floats(schema)


def _without_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_floats(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_without_floats(child) for child in value]
    return Decimal(repr(value)) if isinstance(value, float) else value


def type_of(value: Any) -> str:
    if is_number(value):
        return "integer" if value == int(value) else "number"
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return names[type(value)]


def is_number(value: Any) -> bool:
    return type(value) in (int, Decimal)


def _is_short(value: Any) -> bool:
    """Whether all the numbers in `value` can be written out in full."""
    if isinstance(value, list | dict):
        return all(map(_is_short, value.values() if isinstance(value, dict) else value))
    if not is_number(value):
        return True
    number = Decimal(value)
    return max(number.adjusted(), -int(number.as_tuple().exponent)) <= MAX_DIGITS


def _is_bound(value: Any) -> bool:
    return is_number(value) and _is_short(value)


def _is_count(value: Any) -> bool:
    return _is_bound(value) and type_of(value) == "integer" and value >= 0


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf")
_UNSUPPORTED = (
    *("if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# The values with which each keyword can be enforced. Other keywords are annotations.
_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    "type": _list_of(TYPES.__contains__),
    "const": _is_short,
    "enum": _list_of(_is_short),
    "multipleOf": lambda value: _is_bound(value) and value > 0,
    "required": _list_of(_is_text),
    "uniqueItems": lambda value: value is False,
    "not": lambda value: value is True or value == {},
    **dict.fromkeys(_COUNTS, _is_count),
    **dict.fromkeys([*_BOUNDS, *_BOUNDS.values()], _is_bound),
    **dict.fromkeys(["$ref", "pattern", "format"], _is_text),
    **dict.fromkeys(["items", "additionalProperties", "propertyNames"], _is_schema),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], _list_of(_is_schema)),
    **dict.fromkeys(["properties", "patternProperties"], lambda value: isinstance(value, dict)),
    **dict.fromkeys(_UNSUPPORTED, lambda value: False),
}


class Document:
    """A schema with all that it refers to. What cannot be enforced is skipped unless `strict`."""

    def __init__(self, root: Schema, strict: bool) -> None:
        self.strict = strict
        self._steps = 0
        self._cases: dict[int, tuple[Schema, list[Case]]] = {}
        self._bases: dict[int, str] = {}
        self._targets: dict[str, Any] = {"": root}
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self._index(root, "")

    def cases(self, schemas: Iterable[Schema], depth: int = 0) -> list[Case]:
        """The ways to fit all of `schemas`."""
        cases = [Case()]
        for schema in schemas:
            cases = self._product(cases, self._expand(schema, depth))
        return cases

    def cannot_enforce(self, keyword: str, value: Any, why: str = "") -> None:
        if self.strict:
            problem = f'"{keyword}": {json_text.dumps(value)[:200]} cannot be enforced'
            raise GrammarError(f"{problem}: {why}" if why else problem)

    def spend(self, steps: int) -> None:
        """Unions multiply, so a small schema can stand for any amount of work."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise GrammarError(TOO_COMPLEX)

    def _expand(self, schema: Schema, depth: int) -> list[Case]:
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self.cannot_enforce("schema", schema, "it is not an object")
            return [] if schema is False else [Case()]
        if depth > MAX_DEPTH:
            raise GrammarError(TOO_DEEP)
        if id(schema) not in self._cases:  # The schema is kept, so that its id stays its own.
            self._cases[id(schema)] = schema, self._expand_keywords(schema, depth + 1)
        return self._cases[id(schema)][1]

    def _expand_keywords(self, schema: dict[str, Any], depth: int) -> list[Case]:
        part = self._checked(schema)
        reference, *lists = (part.pop(keyword, None) for keyword in _IN_PLACE)
        all_of, any_of, one_of = lists
        cases = [] if "not" in part else [Case((part,) if part else ())]
        if "const" in part:
            cases = self._product(cases, [Case(({"enum": _by_identity([part["const"]])},))])
        if reference is not None:
            cases = self._product(cases, self._expand(self._resolve(schema, reference), depth))
        cases = self._product(cases, self.cases(all_of or (), depth))
        if any_of is not None:
            options = [case for option in any_of for case in self.cases([option], depth)]
            cases = self._product(cases, options)
        if one_of is not None:
            options = [
                Case(case.parts, (*case.choices, (id(one_of), index)))
                for index, option in enumerate(one_of)
                for case in self.cases([option], depth)
            ]
            cases = self._product(cases, options)
        return cases

    def _product(self, left: Sequence[Case], right: Sequence[Case]) -> list[Case]:
        cases = []
        for a in left:
            for b in right:
                parts = {id(part): part for part in a.parts + b.parts}
                cases.append(Case(tuple(parts.values()), a.choices + b.choices))
                self.spend(max(1, len(parts) + len(cases[-1].choices)))
        return cases

    def _checked(self, schema: dict[str, Any]) -> Part:
        part: Part = {}
        skipped = []
        for keyword, value in _modernised(schema).items():
            if keyword in _KEYWORDS and _KEYWORDS[keyword](value):
                part[keyword] = value
            elif keyword in _KEYWORDS:
                self.cannot_enforce(keyword, schema.get(keyword, value))
                skipped.append(keyword)
        if skipped:  # A skipped keyword may be the one that lists a property.
            part.setdefault("additionalProperties", True)
        if schema.get("nullable") is True and "type" in part and not self.strict:  # OpenAPI's
            part["type"] = [*part["type"], "null"]
        if "enum" in part:
            part["enum"] = _by_identity(part["enum"])
        return part

    def _index(self, value: Any, base: str) -> None:
        """Finds the schemas that $id and $anchor name."""
        if isinstance(value, dict):
            if isinstance(name := value.get(self._id_keyword), str):
                uri = _join(base, name)
                self._targets.setdefault(uri.removesuffix("#"), value)
                base = uri.partition("#")[0]
            if _is_text(anchor := value.get("$anchor")):
                self._targets[f"{base}#{anchor}"] = value
            self._bases[id(value)] = base
            value = list(value.values())
        if isinstance(value, list):
            for child in value:
                self._index(child, base)

    def _resolve(self, schema: dict[str, Any], reference: str) -> Any:
        uri = _join(self._bases[id(schema)], reference)
        if uri in self._targets:
            return self._targets[uri]
        resource, _, pointer = uri.partition("#")
        try:
            target = self._targets[uri if pointer[:1] not in ("", "/") else resource]
            for step in unquote(pointer).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            self.cannot_enforce("$ref", reference, "the schema has no such part")
            return True
        return target


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin drops a base such as urn:a.
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference


def _modernised(schema: dict[str, Any]) -> dict[str, Any]:
    """The keywords of older drafts and OpenAPI as 2020-12 spells them, and `type` as a list."""
    schema = dict(schema)
    if isinstance(schema.get("required"), bool):  # It is for the object that has this property.
        del schema["required"]
    if (names := _required_elsewhere(schema)) and isinstance(schema.get("required", []), list):
        schema["required"] = [*schema.get("required", []), *names]
    if _is_text(schema.get("type")):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    for inclusive, exclusive in _BOUNDS.items():
        is_flag = isinstance(schema.get(exclusive), bool)
        if is_flag and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    return schema


def _required_elsewhere(schema: dict[str, Any]) -> list[str]:
    """The properties that say so themselves, as in draft 3, and a union's tag.

    pydantic needs the tag to read a union, but does not list it as required if it has a default.
    """
    names = []
    match schema:
        case {"discriminator": {"propertyName": str(tag)}}:
            names.append(tag)
    if isinstance(properties := schema.get("properties"), dict):
        for name, inner in properties.items():
            if isinstance(inner, dict) and inner.get("required") is True:
                names.append(name)
    return names


def _by_identity(values: Iterable[Any]) -> dict[Hashable, Any]:
    return {_identity(value): value for value in values}


def _identity(value: Any) -> Hashable:
    """In JSON, 1 is 1.0 but is not true."""
    if isinstance(value, list):
        return "array", *map(_identity, value)
    if isinstance(value, dict):
        return frozenset((key, _identity(child)) for key, child in value.items())
    return type_of(value), value
