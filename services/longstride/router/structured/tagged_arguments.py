"""Writes the grammar of a tool's arguments for formats that put each between tags.

A string is written bare, as whole lines up to the closing tag. Any other value is JSON. A string
may not look like another type that its argument allows, since it would be read as that type.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from longstride.router.structured.argument_types import (
    FIRST_CHARACTERS,
    ValueType,
    read_argument_types,
)
from longstride.router.structured.containers import Punctuation, UnionRule
from longstride.router.structured.json_grammar import (
    MemberSyntax,
    SchemaCompiler,
    argument_cases,
    restrict_to_value,
)
from longstride.router.structured.lark import ANY_TEXT, Rules, literal
from longstride.router.structured.scalars import count_range, key_tests, search_terminal
from longstride.router.structured.schemas import Case, Schema, SchemaDocument
from longstride.router.structured.spec import GrammarError
from longstride.router.structured.string_formats import STRING_FORMATS
from longstride.router.structured.validation import MATCHES_NOTHING, grammar_problem

KEY_CHARACTER, MAX_KEY_CHARS = r"[^<>\n]", 256
_KEY = f"{KEY_CHARACTER}{{0,{MAX_KEY_CHARS}}}"
_INTEGER = "-?(0|[1-9][0-9]*)"
# How a scalar is written, in JSON or as a template prints Python's.
SCALAR_SPELLINGS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_PYTHON_SPELLINGS = {'"null"': '"None"', '"true"': '"True"', '"false"': '"False"'}
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format", "enum")


@dataclass(frozen=True)
class Tags:
    """The text around a key, the line that ends a value, and the text after the last argument."""

    before_key: str
    after_key: str
    closing_line: str
    end: str

    def arguments_rule(self, schema: Schema, rules: Rules, strict: bool, closed: bool) -> str:
        """Return the symbol for a tool's arguments, as `json_grammar.arguments_rule` does."""
        document = SchemaDocument(schema, strict)
        compiler = SchemaCompiler(document, rules, model_sees_schema=True)
        syntax = _TaggedMembers(self, compiler, schema)
        cases = argument_cases(document, schema, closed)
        return compiler.write(compiler.symbol(cases, syntax.objects))


class _TaggedMembers(MemberSyntax):
    def __init__(self, tags: Tags, compiler: SchemaCompiler, schema: Schema) -> None:
        super().__init__(compiler)
        end = literal(tags.end)
        self.punctuation = Punctuation(open="", colon="", comma="", close=end, close_empty=end)
        self._tags, self._types = tags, read_argument_types(schema)
        self._document, self._rules = compiler.document, compiler.rules
        self._closing_line = literal(tags.closing_line)
        # With one terminal a line, llguidance allows most tokens without trying each of them.
        self._line = rf"(/[^\n]*\n/ & ~{self._closing_line})"
        self._value_writers: dict[ValueType, Callable[[Case], list[str]]] = {}

    def objects(self, case: Case) -> list[str]:
        """Return the symbols for the arguments that `case` allows."""
        if "object" not in case.types():
            return []
        has_schema = any(isinstance(each, dict) for each in case.values("additionalProperties"))
        if has_schema or case.values("patternProperties"):
            # A key that only another case lists is still read with the type that it has there.
            case = Case((*case.parts, {"properties": dict.fromkeys(self._types.listed, True)}))
        constants = case.constants()
        objects = (value for value in (constants or {}).values() if isinstance(value, dict))
        cases = [case] if constants is None else [restrict_to_value(case, each) for each in objects]
        return [self._compiler.add(self._compiler.object_rule(each, self)) for each in cases]

    def listed_key(self, name: str) -> str:
        if not re.fullmatch(_KEY, name):
            raise GrammarError(f"a tag cannot hold the property name {name!r:.200}")
        return literal(self._tags.before_key + name + self._tags.after_key)

    def unlisted_key(self, names: list[str], patterns: list[str], matching: str | None) -> str:
        tests = key_tests(patterns, matching)
        return self._key(*tests, *([f"~({' | '.join(map(literal, names))})"] if names else []))

    def key_that_fits(self, cases: list[Case]) -> str:
        bodies = [body for case in cases if (body := self._string_body(case))]
        return self._key(f"({' | '.join(bodies)})") if bodies else self._compiler.symbol([])

    def value(self, name: str | None, cases: list[Case]) -> str:
        value_type = self._types.unlisted if name is None else self._types[name]
        writer = self._value_writers.setdefault(value_type, partial(self._values, value_type))
        return self._compiler.symbol(cases, writer)

    def _key(self, *tests: str) -> str:
        key = " & ".join([f"/{_KEY}/", *tests])
        before, after = literal(self._tags.before_key), literal(self._tags.after_key)
        return self._rules.terminal(f"{before} ({key}) {after}")

    def _values(self, value_type: ValueType, case: Case) -> list[str]:
        """Return the symbols for the values that `case` allows, each with its closing line.

        The parser would misread a type that `value_type` lacks, so those are left out.
        """
        if not case.parts:  # However the text is read, it fits.
            return [self._rules.rule(f"{self._rules.terminal(self._line)}* {self._closing_line}")]
        other_types = {"type": sorted(value_type.names - {"string"})}
        others = self._compiler.json_values(Case((*case.parts, other_types)))
        others += [_PYTHON_SPELLINGS[each] for each in others if each in _PYTHON_SPELLINGS]
        end = literal(f"\n{self._tags.closing_line}")
        options = [self._compiler.add(UnionRule(others, suffix=end))] if others else []
        if "string" in case.types() and "string" in value_type.names:
            options += self._strings(case, value_type)
        return options

    def _strings(self, case: Case, value_type: ValueType) -> list[str]:
        rules, end = self._rules, self._closing_line
        lookalikes = _lookalikes(value_type)
        if not any(map(case.values, _STRING_KEYWORDS)):
            line = rules.terminal(self._line)
            first = rules.terminal(f"{line} & ~({lookalikes})") if lookalikes else line
            return [rules.rule(f"({first} {line}*)? {end}")]
        if not (body := self._string_body(case)):
            return []
        tests = [f'(({body}) "\\n")', f"{self._line}+"]
        if lookalikes:
            listed = (literal(f"{text}\n") for text in value_type.strings)
            tests.append(f"({' | '.join([f'~({lookalikes})', *listed])})")
        terminal = f"({' & '.join(tests)}) {end}"
        if (problem := _terminal_problem(terminal)) == MATCHES_NOTHING:
            return []
        if problem:
            self._document.reject_if_strict("type", "string", problem)
            return self._strings(Case(), value_type)
        return [rules.terminal(terminal)]

    def _string_body(self, case: Case) -> str:
        """Return the body of a terminal for the case's strings, or nothing if it has none."""
        min_count, max_count = count_range(case, "Length")
        if max_count is not None and max_count < min_count:
            return ""
        tests = [f"/(?s:.){{{min_count},{'' if max_count is None else max_count}}}/"]
        if (constants := case.constants()) is not None:
            self._document.count_steps(len(constants))
            texts = [value for value in constants.values() if isinstance(value, str)]
            listed = " | ".join(map(literal, texts))
            if not listed:
                return ""
            tests.append(f"({listed})")
        for pattern in case.values("pattern"):
            self._rules.limit_forcing(pattern)
            problem = _terminal_problem(search_terminal(pattern))
            if problem:
                self._document.reject_if_strict("pattern", pattern, problem)
            else:
                tests.append(f"({search_terminal(pattern)})")
        for name in case.values("format"):
            if name in STRING_FORMATS:
                tests.append(f"/{STRING_FORMATS[name]}/")
            elif not case.values("pattern"):  # zod gives many of its patterns a name as a format.
                self._document.reject_if_strict("format", name, "it is not a known format")
        return " & ".join(tests)


def _lookalikes(value_type: ValueType) -> str:
    """Return a terminal's body for the lines that start like a value of another allowed type.

    The lexer never backs up, so not even a longer string may start like that.
    """
    starts = [
        rf'/{SCALAR_SPELLINGS[name]}/ "\n"'
        if name in SCALAR_SPELLINGS
        else literal(FIRST_CHARACTERS[name])
        for name in sorted(value_type.names - {"string"})
    ]
    return f"({' | '.join(starts)}) {ANY_TEXT}" if starts else ""


def _terminal_problem(body: str) -> str:
    return grammar_problem(f"start: TEXT\nTEXT: {body}")
