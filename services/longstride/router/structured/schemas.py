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
# The enforceable keywords of one schema, without $ref, allOf, anyOf and oneOf.
Constraints = dict[str, Any]


class Case(NamedTuple):
    """One alternative of a schema whose unions are expanded. A value must fit all its `parts`.

    `one_of_choices` has the id of each oneOf on the way here, and the index of the option taken.
    """

    parts: tuple[Constraints, ...] = ()
    one_of_choices: tuple[tuple[int, int], ...] = ()

    def values(self, keyword: str) -> list[Any]:
        """Return the value of `keyword` in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> dict[str, None]:
        """Return the names that any part lists under `keyword`, as an ordered set."""
        return dict.fromkeys(name for names in self.values(keyword) for name in names)

    def types(self) -> list[str]:
        """Return the types that every part allows. "number" brings "integer" with it."""
        allowed = [
            {*names, "integer"} if "number" in names else names for names in self.values("type")
        ]
        return [name for name in TYPES if all(name in names for names in allowed)]

    def property_schemas(self, name: str) -> list[Schema]:
        """Return all the schemas that the value of the property `name` must fit."""
        schemas = []
        for part in self.parts:
            patterns = part.get("patternProperties", {})
            own = [patterns[pattern] for pattern in patterns if re.search(pattern, name, re.ASCII)]
            if name in part.get("properties", ()):
                own.append(part["properties"][name])
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def constants(self) -> dict[Hashable, Any] | None:
        """Return the values that every enum lists, by `_json_key`, or None if there is no enum."""
        if not (enums := self.values("enum")):
            return None
        return {key: value for key, value in enums[0].items() if all(key in e for e in enums)}


def parse_schema(text: str) -> dict[str, Any]:
    """Parse a schema's JSON. Numbers become ints and Decimals, so that they keep their digits."""
    try:
        schema = json_text.loads(text.encode(), long_number=Decimal)
    except ValueError as error:
        raise GrammarError(str(error), summary="is not valid JSON") from None
    if not isinstance(schema, dict):
        raise GrammarError("it must be a JSON object")
    return _without_floats(schema)


def _without_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_floats(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_without_floats(child) for child in value]
    return Decimal(repr(value)) if isinstance(value, float) else value


def json_type(value: Any) -> str:
    if is_number(value):
        return "integer" if value == int(value) else "number"
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return names[type(value)]


def is_number(value: Any) -> bool:
    return type(value) in (int, Decimal)


def _has_short_numbers(value: Any) -> bool:
    """Return whether all the numbers in `value` can be written out in full."""
    if isinstance(value, list | dict):
        return all(map(_has_short_numbers, value.values() if isinstance(value, dict) else value))
    if not is_number(value):
        return True
    number = Decimal(value)
    return max(number.adjusted(), -int(number.as_tuple().exponent)) <= MAX_DIGITS


def _is_bound(value: Any) -> bool:
    return is_number(value) and _has_short_numbers(value)


def _is_count(value: Any) -> bool:
    return _is_bound(value) and json_type(value) == "integer" and value >= 0


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


_COUNT_KEYWORDS = (
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
)
_EXCLUSIVE_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_UNSUPPORTED = (
    *("if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# Whether each keyword can be enforced with a given value. Other keywords are annotations.
_CAN_ENFORCE: dict[str, Callable[[Any], bool]] = {
    "type": _list_of(TYPES.__contains__),
    "const": _has_short_numbers,
    "enum": _list_of(_has_short_numbers),
    "multipleOf": lambda value: _is_bound(value) and value > 0,
    "required": _list_of(_is_string),
    "uniqueItems": lambda value: value is False,
    "not": lambda value: value is True or value == {},
    **dict.fromkeys(_COUNT_KEYWORDS, _is_count),
    **dict.fromkeys([*_EXCLUSIVE_BOUNDS, *_EXCLUSIVE_BOUNDS.values()], _is_bound),
    **dict.fromkeys(["$ref", "pattern", "format"], _is_string),
    **dict.fromkeys(["items", "additionalProperties", "propertyNames"], _is_schema),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], _list_of(_is_schema)),
    **dict.fromkeys(["properties", "patternProperties"], lambda value: isinstance(value, dict)),
    **dict.fromkeys(_UNSUPPORTED, lambda value: False),
}


class SchemaDocument:
    """A root schema with all that it refers to.

    A keyword that cannot be enforced is an error if `strict`, and is otherwise skipped.
    """

    def __init__(self, root: Schema, strict: bool) -> None:
        self.strict = strict
        self._num_steps = 0
        self._cases: dict[int, tuple[Schema, list[Case]]] = {}
        self._base_uris: dict[int, str] = {}
        self._schemas_by_uri: dict[str, Any] = {"": root}
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self._index_ids(root, "")

    def cases(self, schemas: Iterable[Schema], depth: int = 0) -> list[Case]:
        """Return the alternatives for a value that must fit all of `schemas`."""
        cases = [Case()]
        for schema in schemas:
            cases = self._intersect(cases, self._expand(schema, depth))
        return cases

    def reject_if_strict(self, keyword: str, value: Any, why: str = "") -> None:
        """Report a keyword that cannot be enforced. If this returns, the caller skips it."""
        if self.strict:
            problem = f'"{keyword}": {json_text.dumps(value)[:200]} cannot be enforced'
            raise GrammarError(f"{problem}: {why}" if why else problem)

    def count_steps(self, num_steps: int) -> None:
        """Bound the work: unions multiply, so a small schema can stand for any amount of it."""
        self._num_steps += num_steps
        if self._num_steps > MAX_STEPS:
            raise GrammarError(TOO_COMPLEX)

    def _expand(self, schema: Schema, depth: int) -> list[Case]:
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self.reject_if_strict("schema", schema, "it is not an object")
            return [] if schema is False else [Case()]
        if depth > MAX_DEPTH:
            raise GrammarError(TOO_DEEP)
        if id(schema) not in self._cases:  # The schema is kept, so that its id is not reused.
            self._cases[id(schema)] = schema, self._expand_keywords(schema, depth + 1)
        return self._cases[id(schema)][1]

    def _expand_keywords(self, schema: dict[str, Any], depth: int) -> list[Case]:
        part = self._enforceable_keywords(schema)
        reference, *lists = (part.pop(keyword, None) for keyword in _COMBINATORS)
        all_of, any_of, one_of = lists
        cases = [] if "not" in part else [Case((part,) if part else ())]
        if "const" in part:
            cases = self._intersect(cases, [Case(({"enum": _by_json_key([part["const"]])},))])
        if reference is not None:
            cases = self._intersect(cases, self._expand(self._resolve(schema, reference), depth))
        cases = self._intersect(cases, self.cases(all_of or (), depth))
        if any_of is not None:
            options = [case for option in any_of for case in self.cases([option], depth)]
            cases = self._intersect(cases, options)
        if one_of is not None:
            options = [
                Case(case.parts, (*case.one_of_choices, (id(one_of), index)))
                for index, option in enumerate(one_of)
                for case in self.cases([option], depth)
            ]
            cases = self._intersect(cases, options)
        return cases

    def _intersect(self, left: Sequence[Case], right: Sequence[Case]) -> list[Case]:
        cases = []
        for a in left:
            for b in right:
                parts = {id(part): part for part in a.parts + b.parts}
                cases.append(Case(tuple(parts.values()), a.one_of_choices + b.one_of_choices))
                self.count_steps(max(1, len(parts) + len(cases[-1].one_of_choices)))
        return cases

    def _enforceable_keywords(self, schema: dict[str, Any]) -> Constraints:
        part: Constraints = {}
        skipped = []
        for keyword, value in _modernize(schema).items():
            if keyword in _CAN_ENFORCE and _CAN_ENFORCE[keyword](value):
                part[keyword] = value
            elif keyword in _CAN_ENFORCE:
                self.reject_if_strict(keyword, schema.get(keyword, value))
                skipped.append(keyword)
        if skipped:  # A skipped keyword may be the one that lists a property.
            part.setdefault("additionalProperties", True)
        if schema.get("nullable") is True and "type" in part and not self.strict:  # from OpenAPI
            part["type"] = [*part["type"], "null"]
        if "enum" in part:
            part["enum"] = _by_json_key(part["enum"])
        return part

    def _index_ids(self, value: Any, base: str) -> None:
        """Record the schemas that $id and $anchor name, and each schema's base URI."""
        if isinstance(value, dict):
            if isinstance(name := value.get(self._id_keyword), str):
                uri = _join_uri(base, name)
                self._schemas_by_uri.setdefault(uri.removesuffix("#"), value)
                base = uri.partition("#")[0]
            if _is_string(anchor := value.get("$anchor")):
                self._schemas_by_uri[f"{base}#{anchor}"] = value
            self._base_uris[id(value)] = base
            value = list(value.values())
        if isinstance(value, list):
            for child in value:
                self._index_ids(child, base)

    def _resolve(self, schema: dict[str, Any], reference: str) -> Any:
        uri = _join_uri(self._base_uris[id(schema)], reference)
        if uri in self._schemas_by_uri:
            return self._schemas_by_uri[uri]
        resource, _, pointer = uri.partition("#")
        try:
            root = self._schemas_by_uri[uri if pointer[:1] not in ("", "/") else resource]
            return follow_pointer(root, pointer)
        except (LookupError, TypeError, ValueError):
            self.reject_if_strict("$ref", reference, "the schema has no such part")
            return True


def follow_pointer(target: Any, pointer: str) -> Any:
    """Return the part that a JSON pointer names, or raise LookupError, TypeError or ValueError."""
    for step in unquote(pointer).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target


def _join_uri(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin drops a base such as urn:a.
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference


def _modernize(schema: dict[str, Any]) -> dict[str, Any]:
    """Respell the keywords of older drafts and OpenAPI as in 2020-12, and make `type` a list."""
    schema = dict(schema)
    if isinstance(schema.get("required"), bool):  # Draft 3's flag, which the parent object reads.
        del schema["required"]
    if (names := _implicitly_required(schema)) and isinstance(schema.get("required", []), list):
        schema["required"] = [*schema.get("required", []), *names]
    if _is_string(schema.get("type")):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    for inclusive, exclusive in _EXCLUSIVE_BOUNDS.items():
        is_flag = isinstance(schema.get(exclusive), bool)
        if is_flag and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    return schema


def _implicitly_required(schema: dict[str, Any]) -> list[str]:
    """Return the properties that call themselves required, as in draft 3, and a union's tag.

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


def _by_json_key(values: Iterable[Any]) -> dict[Hashable, Any]:
    return {_json_key(value): value for value in values}


def _json_key(value: Any) -> Hashable:
    """Return a key that is equal for values that JSON counts as equal: 1 is 1.0, but not true."""
    if isinstance(value, list):
        return "array", *map(_json_key, value)
    if isinstance(value, dict):
        return frozenset((key, _json_key(child)) for key, child in value.items())
    return json_type(value), value
