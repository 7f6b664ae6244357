"""Turns a JSON schema into Lark rules.

llguidance can do that too, but its rules fix the order of keys and round every number to a float.
Only strings with a pattern or a format, and some cases of multipleOf, are delegated to it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from longstride.router.structured.containers import (
    ArrayRule,
    Member,
    ObjectRule,
    Punctuation,
    UnionRule,
)
from longstride.router.structured.lark import Rules, literal, productive_rules
from longstride.router.structured.one_of import one_of_may_overlap
from longstride.router.structured.scalars import ScalarRules, count_range, quoted
from longstride.router.structured.schemas import (
    MAX_DEPTH,
    TOO_DEEP,
    Case,
    Constraints,
    Schema,
    SchemaDocument,
    json_type,
)
from longstride.router.structured.spec import GrammarError
from longstride.router.structured.validation import MATCHES_NOTHING

ANY_OBJECT, _STRING_SCHEMA = {"type": "object"}, {"type": "string"}


def answer_rule(schema: Schema, rules: Rules) -> str:
    """Return the symbol for an answer that fits `schema`, which the model has not seen."""
    document = SchemaDocument(schema, strict=True)
    compiler = SchemaCompiler(document, rules, model_sees_schema=False)
    return compiler.write(compiler.symbol(document.cases([schema])))


def arguments_rule(schema: Schema, rules: Rules, strict: bool, closed: bool) -> str:
    """Return the symbol for a tool's arguments. If `closed`, only listed properties are allowed."""
    document = SchemaDocument(schema, strict)
    compiler = SchemaCompiler(document, rules, model_sees_schema=True)
    return compiler.write(compiler.symbol(argument_cases(document, schema, closed)))


def argument_cases(document: SchemaDocument, schema: Schema, closed: bool) -> list[Case]:
    cases = document.cases([ANY_OBJECT, schema])
    if closed and len(cases) == 1 and isinstance(schema, dict) and "properties" in schema:
        (case,) = cases
        if not (case.values("additionalProperties") or case.values("patternProperties")):
            listed = dict.fromkeys(case.names("properties") | case.names("required"), True)
            cases = [Case((*case.parts, {"properties": listed, "additionalProperties": False}))]
    return cases


class MemberSyntax:
    """Gives the symbols for an object's keys and values, as JSON writes them."""

    punctuation = Punctuation()

    def __init__(self, compiler: SchemaCompiler) -> None:
        self._compiler = compiler

    def listed_key(self, name: str) -> str:
        return quoted(name)

    def unlisted_key(self, names: list[str], patterns: list[str], matching: str | None) -> str:
        """Return the symbol for the keys that are not in `names` and match only `matching`."""
        return self._compiler.scalars.key(names, patterns, matching)

    def key_that_fits(self, cases: list[Case]) -> str:
        return self._compiler.symbol(cases)

    def value(self, name: str | None, cases: list[Case]) -> str:
        """Return the symbol for the value of the property `name`, or of an unlisted one."""
        return self._compiler.symbol(cases)


class SchemaCompiler:
    """Collects a schema's arrays, objects and unions, then writes those that some value can fit.

    Unless `model_sees_schema`, the rules also lead the model to the keys and numbers that fit.
    """

    def __init__(self, document: SchemaDocument, rules: Rules, model_sees_schema: bool) -> None:
        self.document, self.rules, self._model_sees_schema = document, rules, model_sees_schema
        self.scalars = ScalarRules(document, rules, model_sees_schema)
        self._containers: dict[str, ArrayRule | ObjectRule | UnionRule] = {}
        # By the ids of the cases' parts. The cases are kept, so that the ids are not reused.
        self._symbols: dict[Hashable, tuple[list[Case], str]] = {}
        self._depth = 0

    def write(self, root: str) -> str:
        """Define the rules that have been collected for the symbol `root`, and return it."""
        satisfiable = productive_rules(
            {name: each.required_symbols() for name, each in self._containers.items()}
        )

        def is_satisfiable(symbol: str) -> bool:
            return symbol in satisfiable or symbol not in self._containers

        if not is_satisfiable(root):
            raise GrammarError(MATCHES_NOTHING)
        for name, container in self._containers.items():
            if name in satisfiable:
                container.write(name, self.rules, is_satisfiable)
        return root

    def _symbol_for_schemas(self, schemas: Iterable[Schema]) -> str:
        return self.symbol(self.document.cases(schemas))

    def add(self, container: ArrayRule | ObjectRule | UnionRule) -> str:
        """Collect a rule, and return its symbol."""
        self._containers[name := self.rules.new_name("c")] = container
        return name

    def symbol(self, cases: list[Case], values: Callable[[Case], list[str]] | None = None) -> str:
        """Return the symbol for a value that fits one of `cases`, in JSON or as `values` has it."""
        values = values or self.json_values
        key = values, *((*map(id, case.parts), case.one_of_choices) for case in cases)
        if key in self._symbols:
            return self._symbols[key][1]
        if self._depth > MAX_DEPTH:
            raise GrammarError(TOO_DEEP)
        name = self.rules.new_name("v")
        self._symbols[key] = cases, name  # Before the options, which may refer to it.
        if self.document.strict and one_of_may_overlap(self.document, cases):
            raise GrammarError('"oneOf" cannot be enforced: its options overlap; use "anyOf"')
        self._depth += 1
        options = list(dict.fromkeys(option for case in cases for option in values(case)))
        if cases and not options and not self.document.strict:
            # A tool's schema that contradicts itself allows any value, so no argument is lost.
            options = [self.symbol([Case()], values)]
        self._depth -= 1
        if options and not any(option in self._containers for option in options):
            name = options[0] if len(options) == 1 else self.rules.rule(*options)
            self._symbols[key] = cases, name
        else:
            self._containers[name] = UnionRule(options)
        return name

    def json_values(self, case: Case) -> list[str]:
        """Return the symbols for the values of each type that `case` allows."""
        types, constants = case.types(), case.constants()
        values = None if constants is None else list(constants.values())
        self.document.count_steps(len(values or ()))

        def constants_of(*names: str) -> list[Any] | None:
            return None if values is None else [v for v in values if json_type(v) in names]

        options = [
            literal(text)
            for text, value in (("null", None), ("true", True), ("false", False))
            if json_type(value) in types and (values is None or any(v is value for v in values))
        ]
        if "integer" in types:
            options += self.scalars.numbers(case, constants_of("integer", "number"))
        if "string" in types:
            options += self.scalars.strings(case, constants_of("string"))
        for name, build in ("array", self._array_rule), ("object", self.object_rule):
            if name in types:
                fixed = constants_of(name)
                cases = [case] if fixed is None else [restrict_to_value(case, v) for v in fixed]
                options += [self.add(build(each)) for each in cases]
        return options

    def _array_rule(self, case: Case) -> ArrayRule:
        def item(index: int) -> str:
            return self._symbol_for_schemas(_item_schema(part, index) for part in case.parts)

        min_count, max_count = count_range(case, "Items")
        length = max(map(len, case.values("prefixItems")), default=0)
        if max_count is not None and max_count < min_count:
            return ArrayRule([], self._symbol_for_schemas([False]), min_count, None)
        prefix = [item(index) for index in range(length)]
        return ArrayRule(prefix, item(length), min_count, max_count)

    def object_rule(self, case: Case, syntax: MemberSyntax | None = None) -> ObjectRule:
        syntax = syntax or MemberSyntax(self)
        patterns = list(case.names("patternProperties"))
        if not all(map(self.scalars.can_match_keys, patterns)):
            case, patterns = _without_patterns(case), []
        required = case.names("required")
        names = list(case.names("properties") | required)
        permitted, key_cases = self._permitted_keys(case, bool(names or patterns))
        any_key = syntax.key_that_fits(key_cases) if key_cases else ""
        rule = ObjectRule(syntax.punctuation, required_first=not self._model_sees_schema)
        for name in dict.fromkeys([*names, *(permitted or ())]):
            self.document.count_steps(len(patterns))
            is_permitted = permitted is None or name in permitted
            schemas = case.property_schemas(name) if is_permitted else [False]
            value = syntax.value(name, self.document.cases(schemas))
            if name in required:
                rule.required.append(Member(syntax.listed_key(name), value))
            elif self._containers.get(value) != UnionRule([]):
                rule.optional.append(Member(syntax.listed_key(name), value))
        for pattern in [*patterns, None] if permitted is None else ():
            self.document.count_steps(len(patterns))
            if cases := self.document.cases(_unlisted_schemas(case, pattern)):
                key = any_key or syntax.unlisted_key(names, patterns, pattern)
                rule.unlisted.append(Member(key, syntax.value(None, cases)))
        min_count, max_count = count_range(case, "Properties")
        rule.min_count = max(min_count - len(required), 0)
        rule.max_count = None if max_count is None else max_count - len(required)
        return rule

    def _permitted_keys(
        self, case: Case, has_keys: bool
    ) -> tuple[dict[str, None] | None, list[Case]]:
        """Return what propertyNames allows: a set of names, or the cases of a key, or neither."""
        if not (schemas := case.values("propertyNames")):
            return None, []
        cases = self.document.cases([_STRING_SCHEMA, *schemas])
        keywords = {keyword for each in cases for part in each.parts for keyword in part}
        if not cases or (
            keywords <= {"type", "enum", "const"} and all(c.values("enum") for c in cases)
        ):
            values = (value for each in cases for value in (each.constants() or {}).values())
            return dict.fromkeys(value for value in values if isinstance(value, str)), []
        if not has_keys:
            return None, cases
        if keywords != {"type"}:
            self.document.reject_if_strict("propertyNames", schemas[0], "other keys are listed")
        return None, []


def restrict_to_value(case: Case, value: list[Any] | dict[str, Any]) -> Case:
    """Return `case` with a further part that allows only this array or object."""
    part: Constraints
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        part = {"prefixItems": items, "items": False, "minItems": len(items)}
    else:
        properties = {name: {"const": child} for name, child in value.items()}
        part = {"properties": properties, "required": list(value), "additionalProperties": False}
    return Case((*case.parts, part))


def _without_patterns(case: Case) -> Case:
    """Drop patternProperties, and with it additionalProperties, whose meaning depends on it."""
    dropped = {"patternProperties": {}, "additionalProperties": True}
    return Case(
        tuple(part | dropped if "patternProperties" in part else part for part in case.parts)
    )


def _item_schema(part: Constraints, index: int) -> Schema:
    prefix = part.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else part.get("items", True)


def _unlisted_schemas(case: Case, pattern: str | None) -> list[Schema]:
    """Return the schemas of a property that is not listed, and matches only `pattern`."""
    return [
        part.get("patternProperties", {}).get(pattern, part.get("additionalProperties", True))
        for part in case.parts
    ]
