"""Turns a JSON schema into rules.

llguidance can do that too, but its rules fix the order of keys and round every number to a float.
It is left only the strings that have a pattern or a format, and multiples.
"""

from collections.abc import Hashable, Iterable
from typing import Any

from longstride.router.structured.containers import Array, Member, Object, Union
from longstride.router.structured.lark import Rules, literal, productive
from longstride.router.structured.one_of import may_overlap
from longstride.router.structured.scalars import Scalars, count_range, quoted
from longstride.router.structured.schemas import (
    MAX_DEPTH,
    TOO_DEEP,
    Case,
    Document,
    Part,
    Schema,
    type_of,
)
from longstride.router.structured.spec import GrammarError
from longstride.router.structured.trial import MATCHES_NOTHING

ANY_OBJECT, _STRING = {"type": "object"}, {"type": "string"}


def text_rule(schema: Schema, rules: Rules) -> str:
    """The symbol for a reply that fits `schema`, which the model has not seen."""
    document = Document(schema, strict=True)
    return _Compiler(document, rules, schema_is_shown=False).write(document.cases([schema]))


def arguments_rule(schema: Schema, rules: Rules, strict: bool, closed: bool) -> str:
    """The symbol for a tool's arguments. If `closed`, they have only the listed properties."""
    document = Document(schema, strict)
    cases = document.cases([ANY_OBJECT, schema])
    if closed and len(cases) == 1 and isinstance(schema, dict) and "properties" in schema:
        (case,) = cases
        if not (case.all("additionalProperties") or case.all("patternProperties")):
            listed = dict.fromkeys(case.names("properties") | case.names("required"), True)
            cases = [Case((*case.parts, {"properties": listed, "additionalProperties": False}))]
    return _Compiler(document, rules, schema_is_shown=True).write(cases)


class _Compiler:
    """Collects a schema's containers, then writes the rules of those that some value can fit."""

    def __init__(self, document: Document, rules: Rules, schema_is_shown: bool) -> None:
        self._document, self._rules, self._schema_is_shown = document, rules, schema_is_shown
        self._scalars = Scalars(document, rules, schema_is_shown)
        self._containers: dict[str, Array | Object | Union] = {}
        # By the ids of the cases' parts. The cases are kept, so that the ids stay theirs.
        self._symbols: dict[Hashable, tuple[list[Case], str]] = {}
        self._depth = 0

    def write(self, cases: list[Case]) -> str:
        root = self._symbol(cases)
        ending = productive({name: each.needs() for name, each in self._containers.items()})

        def possible(symbol: str) -> bool:
            return symbol in ending or symbol not in self._containers

        if not possible(root):
            raise GrammarError(MATCHES_NOTHING)
        for name, container in self._containers.items():
            if name in ending:
                container.write(name, self._rules, possible)
        return root

    def _value(self, schemas: Iterable[Schema]) -> str:
        return self._symbol(self._document.cases(schemas))

    def _symbol(self, cases: list[Case]) -> str:
        key = tuple((*map(id, case.parts), case.choices) for case in cases)
        if key in self._symbols:
            return self._symbols[key][1]
        if self._depth > MAX_DEPTH:
            raise GrammarError(TOO_DEEP)
        name = self._rules.new_name("v")
        self._symbols[key] = cases, name  # Before the options, which may refer to it.
        if self._document.strict and may_overlap(self._document, cases):
            raise GrammarError('"oneOf" cannot be enforced: its options overlap; use "anyOf"')
        self._depth += 1
        options = list(dict.fromkeys(option for case in cases for option in self._options(case)))
        if cases and not options and not self._document.strict:
            options = [self._value([])]  # A contradiction must not cost the model its argument.
        self._depth -= 1
        if options and not any(option in self._containers for option in options):
            name = options[0] if len(options) == 1 else self._rules.rule(*options)
            self._symbols[key] = cases, name
        else:
            self._containers[name] = Union(options)
        return name

    def _options(self, case: Case) -> list[str]:
        types, constants = case.types(), case.constants()
        values = None if constants is None else list(constants.values())
        self._document.spend(len(values or ()))

        def of(*names: str) -> list[Any] | None:
            return None if values is None else [v for v in values if type_of(v) in names]

        options = [
            literal(text)
            for text, value in (("null", None), ("true", True), ("false", False))
            if type_of(value) in types and (values is None or any(v is value for v in values))
        ]
        if "integer" in types:
            options += self._scalars.numbers(case, of("integer", "number"))
        if "string" in types:
            options += self._scalars.strings(case, of("string"))
        for name, build in ("array", self._array), ("object", self._object):
            if name in types:
                fixed = of(name)
                for each in [case] if fixed is None else [_with_value(case, v) for v in fixed]:
                    self._containers[symbol := self._rules.new_name(name)] = build(each)
                    options.append(symbol)
        return options

    def _array(self, case: Case) -> Array:
        def item(index: int) -> str:
            return self._value(_item_schema(part, index) for part in case.parts)

        least, most = count_range(case, "Items")
        length = max(map(len, case.all("prefixItems")), default=0)
        if most is not None and most < least:
            return Array([], self._value([False]), least, None)
        return Array([item(index) for index in range(length)], item(length), least, most)

    def _object(self, case: Case) -> Object:
        patterns = list(case.names("patternProperties"))
        if not all(map(self._scalars.can_match_keys, patterns)):
            case, patterns = _without_patterns(case), []
        required = case.names("required")
        names = list(case.names("properties") | required)
        permitted, free_key = self._property_names(case, bool(names or patterns))
        shape = Object(leads=not self._schema_is_shown)
        for name in dict.fromkeys([*names, *(permitted or ())]):
            self._document.spend(len(patterns))
            fits = permitted is None or name in permitted
            value = self._value(case.property_schemas(name) if fits else [False])
            if name in required:
                shape.required.append(Member(quoted(name), value))
            elif self._containers.get(value) != Union([]):
                shape.optional.append(Member(quoted(name), value))
        for pattern in [*patterns, None] if permitted is None else ():
            self._document.spend(len(patterns))
            if cases := self._document.cases(_unnamed_schemas(case, pattern)):
                key = free_key or self._scalars.key(names, patterns, pattern)
                shape.unnamed.append(Member(key, self._symbol(cases)))
        least, most = count_range(case, "Properties")
        shape.least = max(least - len(required), 0)
        shape.most = None if most is None else most - len(required)
        return shape

    def _property_names(self, case: Case, has_keys: bool) -> tuple[dict[str, None] | None, str]:
        """What propertyNames allows: these names only, or else any key of this symbol."""
        if not (schemas := case.all("propertyNames")):
            return None, ""
        cases = self._document.cases([_STRING, *schemas])
        keywords = {keyword for each in cases for part in each.parts for keyword in part}
        if not cases or (
            keywords <= {"type", "enum", "const"} and all(c.all("enum") for c in cases)
        ):
            values = (value for each in cases for value in (each.constants() or {}).values())
            return dict.fromkeys(value for value in values if isinstance(value, str)), ""
        if not has_keys:
            return None, self._symbol(cases)
        if keywords != {"type"}:
            self._document.cannot_enforce("propertyNames", schemas[0], "other keys are listed")
        return None, ""


def _with_value(case: Case, value: list[Any] | dict[str, Any]) -> Case:
    """`case`, held to one array or object."""
    part: Part
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        part = {"prefixItems": items, "items": False, "minItems": len(items)}
    else:
        properties = {name: {"const": child} for name, child in value.items()}
        part = {"properties": properties, "required": list(value), "additionalProperties": False}
    return Case((*case.parts, part))


def _without_patterns(case: Case) -> Case:
    """Without its patterns, a part can no longer tell which properties are additional."""
    dropped = {"patternProperties": {}, "additionalProperties": True}
    return Case(
        tuple(part | dropped if "patternProperties" in part else part for part in case.parts)
    )


def _item_schema(part: Part, index: int) -> Schema:
    prefix = part.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else part.get("items", True)


def _unnamed_schemas(case: Case, pattern: str | None) -> list[Schema]:
    """The schemas of a property that is not listed, and matches only `pattern`."""
    return [
        part.get("patternProperties", {}).get(pattern, part.get("additionalProperties", True))
        for part in case.parts
    ]
