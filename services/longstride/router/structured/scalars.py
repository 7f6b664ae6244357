"""Writes the symbols for JSON strings, numbers and keys."""

import json
import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from llguidance import regex_to_lark

from longstride.router.structured.lark import ANY_TEXT, Rules, literal
from longstride.router.structured.ranges import Bound, Number, NumberRange, spellings
from longstride.router.structured.schemas import Case, SchemaDocument
from longstride.router.structured.validation import MATCHES_NOTHING, grammar_problem

# More characters, items or members than any reply holds. Lark counts in 32 bits.
UNBOUNDED = 2**30
_HEX = "[0-9a-fA-F]"
_UNESCAPED = r'[^"\\\x00-\x1F]'
_CHARACTER = (
    rf'({_UNESCAPED}|\\["\\\/bfnrt]|\\u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)
ANY_STRING = f'/"{_CHARACTER}*"/'
# Under a pattern, llguidance would let \u00 go on only to a control character.
_LLGUIDANCE_OPTIONS = {"whitespace_flexible": False, "json_allowed_escapes": 'nrbtf"\\'}


def count_range(case: Case, noun: str) -> tuple[int, int | None]:
    """Return the bounds of a count: those of minItems and maxItems if `noun` is "Items"."""
    min_count = min(max(case.values(f"min{noun}"), default=0), UNBOUNDED)
    max_count = min(case.values(f"max{noun}"), default=UNBOUNDED)
    return int(min_count), int(max_count) if max_count < UNBOUNDED else None


def quoted(text: str) -> str:
    """Return a terminal for `text` as a JSON string, with non-ASCII characters escaped or not."""
    forms = dict.fromkeys(json.dumps(text, ensure_ascii=escaped) for escaped in (False, True))
    return f"({' | '.join(map(literal, forms))})" if len(forms) > 1 else literal(*forms)


class ScalarRules:
    """Gives the symbols for the scalars that fit a case. The list is empty if none fits."""

    def __init__(self, document: SchemaDocument, rules: Rules, model_sees_schema: bool) -> None:
        self._document, self._rules, self._model_sees_schema = document, rules, model_sees_schema

    def strings(self, case: Case, constants: list[str] | None) -> list[str]:
        min_count, max_count = count_range(case, "Length")
        max_length = math.inf if max_count is None else max_count
        if constants is not None:
            constants = [text for text in constants if min_count <= len(text) <= max_length]
        if max_length < min_count or constants == []:
            return []
        if case.values("pattern") or case.values("format"):
            schema: dict[str, Any] = {"type": "string", "minLength": min_count}
            schema |= {} if max_count is None else {"maxLength": max_count}
            schema |= {"enum": constants} if constants else {}
            if (options := self._delegate_patterns(case, schema)) is not None:
                return options
        if constants:
            return [self._rules.terminal(*map(quoted, constants))]
        counts = f"{{{min_count},{'' if max_count is None else max_count}}}"
        return [self._rules.terminal(f'/"{_CHARACTER}{counts}"/')]

    def numbers(self, case: Case, constants: list[Number] | None) -> list[str]:
        allowed = _number_range(case)
        if constants is not None:
            fit = [value for value in constants if value in allowed]
            texts = [text for value in fit for text in spellings(value, allowed.is_integer)]
            return [self._rules.terminal(*map(literal, dict.fromkeys(texts)))] if fit else []
        if allowed.is_empty:
            return []
        if not allowed.has_decimal_step:
            if schema := self._multiple_of_schema(case, allowed):
                return [self._rules.rule(_delegate(schema))]
            allowed = allowed.without_step()
        # A model that doesn't know the range would be led from a number beyond it to an exponent.
        return [self._rules.terminal(allowed.terminal(any_mantissa=self._model_sees_schema))]

    def key(self, names: list[str], patterns: list[str], matching: str | None) -> str:
        """Return a terminal for the keys that are not in `names` and match only `matching`."""
        if not (names or patterns):
            return self._rules.terminal(ANY_STRING)
        if patterns:
            tests = key_tests(patterns, matching)
            key = f'"\\"" (/{_UNESCAPED}*/ & {" & ".join(tests)}) "\\""'
        else:  # An escaped letter would get a name past its own schema.
            key = rf"{ANY_STRING} & ~/(?s:.*)\\u00[2-7](?s:.*)/"
        if names:
            key += f" & ~{self._rules.terminal(*map(quoted, names))}"
        return self._rules.terminal(key)

    def can_match_keys(self, pattern: str) -> bool:
        """Return whether a pattern of patternProperties can be enforced."""
        self._rules.limit_forcing(pattern)
        try:
            re.compile(pattern, re.ASCII)
            problem = grammar_problem(f"start: KEY\nKEY: {search_terminal(pattern)}")
        except (re.error, OverflowError) as error:
            problem = str(error)
        if problem:
            self._document.reject_if_strict("patternProperties", pattern, problem)
        return not problem

    def _delegate_patterns(self, case: Case, schema: dict[str, Any]) -> list[str] | None:
        """Have llguidance enforce `schema` with the case's patterns and formats, or return None."""
        checks = [
            {keyword: value} for keyword in ("pattern", "format") for value in case.values(keyword)
        ]
        for pattern in case.values("pattern"):
            self._rules.limit_forcing(pattern)
        problem = _delegation_problem(schema | {"allOf": checks})
        if problem not in ("", MATCHES_NOTHING):
            checks = [check for check in checks if self._can_enforce(case, check)]
            if not checks:
                return None
            problem = _delegation_problem(schema | {"allOf": checks})
        if not problem:
            return [self._rules.rule(_delegate(schema | {"allOf": checks}))]
        if problem == MATCHES_NOTHING:
            return []
        self._document.reject_if_strict("allOf", checks, problem)
        return None

    def _can_enforce(self, case: Case, check: dict[str, str]) -> bool:
        ((keyword, value),) = check.items()
        problem = _delegation_problem({"type": "string"} | check)
        # zod gives many of its patterns a name as their format.
        if problem and (keyword == "pattern" or not case.values("pattern")):
            self._document.reject_if_strict(keyword, value, problem)
        return not problem

    def _multiple_of_schema(self, case: Case, allowed: NumberRange) -> dict[str, Any] | None:
        """Return a schema for llguidance, which can divide, or None if its floats would round."""
        assert allowed.step
        exact: dict[str, Decimal | Fraction] = {"multipleOf": allowed.step}
        for side, bound in ("Minimum", allowed.low), ("Maximum", allowed.high):
            if bound:
                exact[f"exclusive{side}" if bound.exclusive else side.lower()] = bound.value
        schema: dict[str, Any] = {"type": "integer" if allowed.is_integer else "number"}
        for keyword, value in exact.items():
            # llguidance's cast of the float back to an integer saturates at exactly this.
            is_int64_max = (keyword, value, allowed.is_integer) == ("maximum", 2**63 - 1, True)
            if not (is_int64_max or is_exact_as_float(value)):
                number = value if isinstance(value, Decimal) else case.values(keyword)[0]
                self._document.reject_if_strict(keyword, number, "multipleOf needs shorter numbers")
                return None
            schema[keyword] = float(value)
        if _delegation_problem(schema):
            self._document.reject_if_strict("multipleOf", case.values("multipleOf")[0])
            return None
        return schema


def is_exact_as_float(value: Number | Fraction) -> bool:
    return -(2**53) <= value <= 2**53 and Fraction(repr(float(value))) == Fraction(value)


def _number_range(case: Case) -> NumberRange:
    lows = [Bound(Decimal(value)) for value in case.values("minimum")]
    lows += [Bound(Decimal(value), True) for value in case.values("exclusiveMinimum")]
    highs = [Bound(Decimal(value)) for value in case.values("maximum")]
    highs += [Bound(Decimal(value), True) for value in case.values("exclusiveMaximum")]
    high = min(highs, key=lambda bound: (bound.value, not bound.exclusive), default=None)
    integer = "number" not in case.types()
    steps = [Fraction(step) for step in [*case.values("multipleOf"), *([1] if integer else [])]]
    numerators, denominators = [s.numerator for s in steps], [s.denominator for s in steps]
    step = Fraction(math.lcm(*numerators), math.gcd(*denominators)) if steps else None
    return NumberRange(max(lows, default=None), high, step, integer)


def key_tests(patterns: list[str], matching: str | None) -> list[str]:
    """Return the terminals to intersect for keys that match only `matching` of `patterns`."""
    return [f"{'' if each == matching else '~'}({search_terminal(each)})" for each in patterns]


def search_terminal(pattern: str) -> str:
    """Return a terminal for texts that hold a match. llguidance's patterns match a whole text."""
    bare = re.sub(r"\\.|\[(\\.|[^\]\\])*+", "", pattern)  # without escapes and classes
    before, after = ("" if anchor in bare else ANY_TEXT for anchor in "^$")
    return f"{before} /({regex_to_lark(pattern, 'dw')})/ {after}"


def _delegate(schema: dict[str, Any]) -> str:
    """Return the directive that has llguidance compile `schema` itself."""
    return f"%json {json.dumps(schema | {'x-guidance': _LLGUIDANCE_OPTIONS})}"


def _delegation_problem(schema: dict[str, Any]) -> str:
    return grammar_problem(f"start: {_delegate(schema)}", prefix='"')
