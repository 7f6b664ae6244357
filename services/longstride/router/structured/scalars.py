"""The symbols for JSON strings, numbers and keys."""

import json
import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from llguidance import regex_to_lark

from longstride.router.structured.lark import ANY_TEXT, Rules, literal
from longstride.router.structured.ranges import Bound, Number, Range, spellings
from longstride.router.structured.schemas import Case, Document
from longstride.router.structured.trial import MATCHES_NOTHING, grammar_problem

# More characters, items or members than any reply holds. Lark counts in 32 bits.
UNBOUNDED = 2**30
_HEX = "[0-9a-fA-F]"
_PLAIN = r'[^"\\\x00-\x1F]'
_CHARACTER = (
    rf'({_PLAIN}|\\["\\\/bfnrt]|\\u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)
ANY_STRING = f'/"{_CHARACTER}*"/'
# Under a pattern, llguidance would let \u00 go on only to a control character.
_OPTIONS = {"whitespace_flexible": False, "json_allowed_escapes": 'nrbtf"\\'}


def count_range(case: Case, noun: str) -> tuple[int, int | None]:
    """The least and most that minItems and maxItems, or their kin, allow."""
    least = min(max(case.all(f"min{noun}"), default=0), UNBOUNDED)
    most = min(case.all(f"max{noun}"), default=UNBOUNDED)
    return int(least), int(most) if most < UNBOUNDED else None


def quoted(text: str) -> str:
    """A terminal for `text` as a JSON string, with its other characters escaped or not."""
    forms = dict.fromkeys(json.dumps(text, ensure_ascii=escaped) for escaped in (False, True))
    return f"({' | '.join(map(literal, forms))})" if len(forms) > 1 else literal(*forms)


class Scalars:
    """Each method gives the alternatives that fit a case, which are none if nothing does."""

    def __init__(self, document: Document, rules: Rules, schema_is_shown: bool) -> None:
        self._document, self._rules, self._schema_is_shown = document, rules, schema_is_shown

    def strings(self, case: Case, constants: list[str] | None) -> list[str]:
        least, most = count_range(case, "Length")
        longest = math.inf if most is None else most
        if constants is not None:
            constants = [text for text in constants if least <= len(text) <= longest]
        if longest < least or constants == []:
            return []
        if case.all("pattern") or case.all("format"):
            schema: dict[str, Any] = {"type": "string", "minLength": least}
            schema |= {} if most is None else {"maxLength": most}
            schema |= {"enum": constants} if constants else {}
            if (options := self._patterned(case, schema)) is not None:
                return options
        if constants:
            return [self._rules.terminal(*map(quoted, constants))]
        counts = f"{{{least},{'' if most is None else most}}}"
        return [self._rules.terminal(f'/"{_CHARACTER}{counts}"/')]

    def numbers(self, case: Case, constants: list[Number] | None) -> list[str]:
        allowed = _number_range(case)
        if constants is not None:
            fit = [value for value in constants if value in allowed]
            texts = [text for value in fit for text in spellings(value, allowed.integer)]
            return [self._rules.terminal(*map(literal, dict.fromkeys(texts)))] if fit else []
        if allowed.empty:
            return []
        if not allowed.decimal:
            if schema := self._multiples(case, allowed):
                return [self._rules.rule(_delegated(schema))]
            allowed = allowed.without_step()
        # A model that doesn't know the range would be led from a number beyond it to an exponent.
        return [self._rules.terminal(allowed.terminal(any_mantissa=self._schema_is_shown))]

    def key(self, names: list[str], patterns: list[str], matching: str | None) -> str:
        """A terminal for the keys that are none of `names`, and match only `matching`."""
        if not (names or patterns):
            return self._rules.terminal(ANY_STRING)
        if patterns:
            tests = [f"{'' if each == matching else '~'}({_search(each)})" for each in patterns]
            key = f'"\\"" (/{_PLAIN}*/ & {" & ".join(tests)}) "\\""'
        else:  # An escaped letter would get a name past its own schema.
            key = rf"{ANY_STRING} & ~/(?s:.*)\\u00[2-7](?s:.*)/"
        if names:
            key += f" & ~{self._rules.terminal(*map(quoted, names))}"
        return self._rules.terminal(key)

    def can_match_keys(self, pattern: str) -> bool:
        self._rules.note_regex(pattern)
        try:
            re.compile(pattern, re.ASCII)
            problem = grammar_problem(f"start: KEY\nKEY: {_search(pattern)}")
        except (re.error, OverflowError) as error:
            problem = str(error)
        if problem:
            self._document.cannot_enforce("patternProperties", pattern, problem)
        return not problem

    def _patterned(self, case: Case, schema: dict[str, Any]) -> list[str] | None:
        """Holds `schema` to the case's patterns and formats. None if that cannot be done."""
        checks = [
            {keyword: value} for keyword in ("pattern", "format") for value in case.all(keyword)
        ]
        for pattern in case.all("pattern"):
            self._rules.note_regex(pattern)
        problem = _problem(schema | {"allOf": checks})
        if problem not in ("", MATCHES_NOTHING):
            checks = [check for check in checks if self._can_check(case, check)]
            if not checks:
                return None
            problem = _problem(schema | {"allOf": checks})
        if not problem:
            return [self._rules.rule(_delegated(schema | {"allOf": checks}))]
        if problem == MATCHES_NOTHING:
            return []
        self._document.cannot_enforce("allOf", checks, problem)
        return None

    def _can_check(self, case: Case, check: dict[str, str]) -> bool:
        ((keyword, value),) = check.items()
        problem = _problem({"type": "string"} | check)
        # zod gives many of its patterns a name as their format.
        if problem and (keyword == "pattern" or not case.all("pattern")):
            self._document.cannot_enforce(keyword, value, problem)
        return not problem

    def _multiples(self, case: Case, allowed: Range) -> dict[str, Any] | None:
        """A schema for llguidance, which can divide, but reads each number as a float."""
        assert allowed.step
        exact: dict[str, Decimal | Fraction] = {"multipleOf": allowed.step}
        for side, bound in ("Minimum", allowed.low), ("Maximum", allowed.high):
            if bound:
                exact[f"exclusive{side}" if bound.exclusive else side.lower()] = bound.value
        schema: dict[str, Any] = {"type": "integer" if allowed.integer else "number"}
        for keyword, value in exact.items():
            # Its cast of the float back to an integer saturates at exactly this.
            largest = (keyword, value, allowed.integer) == ("maximum", 2**63 - 1, True)
            if not (largest or survives_float(value)):
                number = value if isinstance(value, Decimal) else case.all(keyword)[0]
                self._document.cannot_enforce(keyword, number, "multipleOf needs shorter numbers")
                return None
            schema[keyword] = float(value)
        if _problem(schema):
            self._document.cannot_enforce("multipleOf", case.all("multipleOf")[0])
            return None
        return schema


def survives_float(value: Number | Fraction) -> bool:
    return -(2**53) <= value <= 2**53 and Fraction(repr(float(value))) == Fraction(value)


def _number_range(case: Case) -> Range:
    lows = [Bound(Decimal(value)) for value in case.all("minimum")]
    lows += [Bound(Decimal(value), True) for value in case.all("exclusiveMinimum")]
    highs = [Bound(Decimal(value)) for value in case.all("maximum")]
    highs += [Bound(Decimal(value), True) for value in case.all("exclusiveMaximum")]
    high = min(highs, key=lambda bound: (bound.value, not bound.exclusive), default=None)
    integer = "number" not in case.types()
    steps = [Fraction(step) for step in [*case.all("multipleOf"), *([1] if integer else [])]]
    numerators, denominators = [s.numerator for s in steps], [s.denominator for s in steps]
    step = Fraction(math.lcm(*numerators), math.gcd(*denominators)) if steps else None
    return Range(max(lows, default=None), high, step, integer)


def _search(pattern: str) -> str:
    """A terminal for texts that hold a match. llguidance's own patterns match a whole text."""
    bare = re.sub(r"\\.|\[\^", "", pattern)
    before, after = ("" if anchor in bare else ANY_TEXT for anchor in "^$")
    return f"{before} /({regex_to_lark(pattern, 'dw')})/ {after}"


def _delegated(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS})}"


def _problem(schema: dict[str, Any]) -> str:
    return grammar_problem(f"start: {_delegated(schema)}", opening='"')
