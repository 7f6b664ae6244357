"""Terminals for the JSON numbers in a range. They compare digits, so nothing is rounded."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

Number = int | Decimal

_INTEGER = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_MANTISSA = rf"[1-9]{_FRACTION}"


class Bound(NamedTuple):
    value: Decimal
    exclusive: bool = False

    def negated(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.exclusive)


@dataclass(frozen=True)
class Range:
    """The multiples of `step` between two bounds. An `integer` is written without a fraction."""

    low: Bound | None
    high: Bound | None
    step: Fraction | None
    integer: bool

    def __contains__(self, value: Number | Fraction) -> bool:
        value, low, high = Fraction(value), self.low, self.high
        if low and (value < low.value or (low.exclusive and value == low.value)):
            return False
        if high and (value > high.value or (high.exclusive and value == high.value)):
            return False
        return self.step is None or value % self.step == 0

    @property
    def empty(self) -> bool:
        if not (self.low and self.high):
            return False
        low, high = Fraction(self.low.value), Fraction(self.high.value)
        if self.step is None:
            return (low + high) / 2 not in self
        first = math.ceil(low / self.step) * self.step
        return first not in self and first + self.step not in self

    @property
    def decimal(self) -> bool:
        """Whether the last digits show a multiple, which `terminal` needs."""
        return self.step is None or bool(re.fullmatch(r"10*|1/10+|1/\d{1,3}", str(self.step)))

    def without_step(self) -> "Range":
        return Range(self.low, self.high, Fraction(1) if self.integer else None, self.integer)

    def terminal(self, any_mantissa: bool) -> str:
        """Without `any_mantissa`, an exponent may follow only a number that is in the range."""
        if not (self.low or self.high or self.step):
            return f"/-?{_INTEGER}{_FRACTION}([eE][+-]?[0-9]+)?/"
        sides = []
        if self.high is None or self.high.value > 0 or 0 in self:
            sides.append(self._magnitudes(self.low, self.high, any_mantissa))
        if self.low is None or self.low.value < 0:
            low, high = self.high and self.high.negated(), self.low and self.low.negated()
            sides.append(f'"-" ({self._magnitudes(low, high, any_mantissa)})')
        return " | ".join(sides)

    def _magnitudes(self, low: Bound | None, high: Bound | None, any_mantissa: bool) -> str:
        plain, scientific = [f"/{self._syntax()}/"], [f"/{_MANTISSA}[eE][+-]?[0-9]{{1,3}}/"]
        if low and (low.value > 0 or (low.value == 0 and low.exclusive)):
            plain.append(_above(low, _plain_tests(low.value.copy_abs())))
        if low and low.value > 0:
            scientific.append(_above(low, _scientific_tests(low.value)))
        if high:
            plain.append(_below(high, _plain_tests(high.value.copy_abs())))
        if self.step or (high and high.value == 0):
            return " & ".join(plain)
        if high:
            scientific.append(_below(high, _scientific_tests(high.value)))
        if not any_mantissa:
            scientific.append(f"({' & '.join(plain)}) /[eE].+/")
        return f"{' & '.join(plain)} | {' & '.join(scientific)}"

    def _syntax(self) -> str:
        if self.step is None:
            return _INTEGER + _FRACTION
        if 1 < (parts := self.step.denominator) < 1000:  # Such as quarters.
            fractions = (_digits(Decimal(part) / parts)[1] or "0" for part in range(parts))
            return rf"{_INTEGER}(\.({'|'.join(fractions)})0*)?"
        if self.step < 1:
            return rf"{_INTEGER}(\.[0-9]{{1,{str(self.step).count('0')}}}0*)?"
        whole = f"(0|[1-9][0-9]*0{{{str(self.step).count('0')}}})"
        return whole if self.integer else rf"{whole}(\.0+)?"


def spellings(value: Number, integer: bool) -> list[str]:
    """The usual ways to write exactly `value`."""
    whole, fraction = _digits(Decimal(value))
    plain = f"{whole}.{fraction}" if fraction else whole
    if integer or isinstance(value, int):
        return [plain]
    short = repr(float(value))
    return [plain, f"{value:f}", *([short] if Decimal(short) == value else [])]


class _Tests(NamedTuple):
    """Terminals that tell which well-formed numerals are at least some number, and equal to it."""

    at_least: str
    equal: str


def _above(bound: Bound, tests: _Tests) -> str:
    return f"({tests.at_least})" + (f" & ~({tests.equal})" if bound.exclusive else "")


def _below(bound: Bound, tests: _Tests) -> str:
    return f"~({tests.at_least})" if bound.exclusive else f"(~({tests.at_least}) | {tests.equal})"


def _plain_tests(value: Decimal) -> _Tests:
    whole, fraction = _digits(value)

    def starting(prefix: str, length: int) -> str:
        """Numerals that start with `prefix`, which stands for the first `length` characters."""
        if length > len(whole):
            return f"{prefix}[0-9]*"
        return f"{prefix}[0-9]{{{len(whole) - length}}}{_FRACTION}"

    text = f"{whole}.{fraction}" if fraction else whole.rstrip("0")
    options = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}", starting(_escape(text), len(text))]
    for index, char in enumerate(text):
        if char not in ".9":
            options.append(starting(f"{_escape(text[:index])}[{int(char) + 1}-9]", index + 1))
    equal = _escape(text) + "0*" if fraction else _escape(whole) + r"(\.0+)?"
    return _Tests(f"/{'|'.join(options)}/", f"/{equal}/")


def _scientific_tests(value: Decimal) -> _Tests:
    """For numerals with one digit before the point, where the larger exponent is the larger."""
    digits, power = value.as_tuple().digits, value.adjusted()
    mantissa = _plain_tests(Decimal((0, digits, 1 - len(digits))))
    sign = "-" if power < 0 else r"\+?" if power else "[+-]?"
    same = f"/[eE]{sign}0*{abs(power)}/"
    if power >= 0:
        larger = rf"/\+?0*/ {_plain_tests(Decimal(power + 1)).at_least}"
    else:
        larger = rf'/\+?[0-9]+/ | "-" ~(/0*/ {_plain_tests(Decimal(-power)).at_least})'
    at_least = f"/{_MANTISSA}[eE]/ ({larger}) | {mantissa.at_least} {same}"
    return _Tests(at_least, f"{mantissa.equal} {same}")


def _digits(value: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{value:f}".partition(".")
    return whole, fraction.rstrip("0")


def _escape(digits: str) -> str:
    return re.sub("0{8,}", lambda run: f"0{{{len(run[0])}}}", digits).replace(".", r"\.")
