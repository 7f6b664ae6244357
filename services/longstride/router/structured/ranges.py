"""Writes terminals for the JSON numbers in a range. They compare digits, so nothing is rounded."""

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
class NumberRange:
    """The multiples of `step` between two bounds, written without a fraction if `is_integer`."""

    low: Bound | None
    high: Bound | None
    step: Fraction | None
    is_integer: bool

    def __contains__(self, value: Number | Fraction) -> bool:
        value, low, high = Fraction(value), self.low, self.high
        if low and (value < low.value or (low.exclusive and value == low.value)):
            return False
        if high and (value > high.value or (high.exclusive and value == high.value)):
            return False
        return self.step is None or value % self.step == 0

    @property
    def is_empty(self) -> bool:
        if not (self.low and self.high):
            return False
        low, high = Fraction(self.low.value), Fraction(self.high.value)
        if self.step is None:
            return (low + high) / 2 not in self
        first = math.ceil(low / self.step) * self.step
        return first not in self and first + self.step not in self

    @property
    def has_decimal_step(self) -> bool:
        """Whether a number's last digits show a multiple of `step`, which `terminal` needs."""
        return self.step is None or bool(re.fullmatch(r"10*|1/10+|1/\d{1,3}", str(self.step)))

    def without_step(self) -> "NumberRange":
        step = Fraction(1) if self.is_integer else None
        return NumberRange(self.low, self.high, step, self.is_integer)

    def terminal(self, any_mantissa: bool) -> str:
        """Return the body of a terminal for the numbers in the range.

        Without `any_mantissa`, an exponent may follow only a number that is in the range itself.
        """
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
        """Return a terminal for the numerals without a sign that lie between two bounds."""
        plain, scientific = [f"/{self._plain_regex()}/"], [f"/{_MANTISSA}[eE][+-]?[0-9]{{1,3}}/"]
        if low and (low.value > 0 or (low.value == 0 and low.exclusive)):
            plain.append(_above(low, _compare_plain(low.value.copy_abs())))
        if low and low.value > 0:
            scientific.append(_above(low, _compare_scientific(low.value)))
        if high:
            plain.append(_below(high, _compare_plain(high.value.copy_abs())))
        if self.step or (high and high.value == 0):
            return " & ".join(plain)
        if high:
            scientific.append(_below(high, _compare_scientific(high.value)))
        if not any_mantissa:
            scientific.append(f"({' & '.join(plain)}) /[eE].+/")
        return f"{' & '.join(plain)} | {' & '.join(scientific)}"

    def _plain_regex(self) -> str:
        if self.step is None:
            return _INTEGER + _FRACTION
        if 1 < (parts := self.step.denominator) < 1000:  # Such as quarters.
            fractions = (_split_digits(Decimal(part) / parts)[1] or "0" for part in range(parts))
            return rf"{_INTEGER}(\.({'|'.join(fractions)})0*)?"
        if self.step < 1:
            return rf"{_INTEGER}(\.[0-9]{{1,{str(self.step).count('0')}}}0*)?"
        whole = f"(0|[1-9][0-9]*0{{{str(self.step).count('0')}}})"
        return whole if self.is_integer else rf"{whole}(\.0+)?"


def spellings(value: Number, is_integer: bool) -> list[str]:
    """Return the usual ways to write exactly `value`."""
    whole, fraction = _split_digits(Decimal(value))
    plain = f"{whole}.{fraction}" if fraction else whole
    if is_integer or isinstance(value, int):
        return [plain]
    short = repr(float(value))
    return [plain, f"{value:f}", *([short] if Decimal(short) == value else [])]


class _Comparison(NamedTuple):
    """Terminals for the well-formed numerals that are at least some number, and equal to it."""

    at_least: str
    equal: str


def _above(bound: Bound, comparison: _Comparison) -> str:
    return f"({comparison.at_least})" + (f" & ~({comparison.equal})" if bound.exclusive else "")


def _below(bound: Bound, comparison: _Comparison) -> str:
    less = f"~({comparison.at_least})"
    return less if bound.exclusive else f"({less} | {comparison.equal})"


def _compare_plain(value: Decimal) -> _Comparison:
    """Compare numerals that have no exponent with `value`, which is not negative."""
    whole, fraction = _split_digits(value)

    def starting_with(prefix: str, length: int) -> str:
        """Match numerals that start with `prefix`, a regex for their first `length` characters."""
        if length > len(whole):
            return f"{prefix}[0-9]*"
        return f"{prefix}[0-9]{{{len(whole) - length}}}{_FRACTION}"

    text = f"{whole}.{fraction}" if fraction else whole.rstrip("0")
    options = [
        f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}",
        starting_with(_digits_regex(text), len(text)),
    ]
    for index, char in enumerate(text):
        if char not in ".9":
            larger_digit = f"{_digits_regex(text[:index])}[{int(char) + 1}-9]"
            options.append(starting_with(larger_digit, index + 1))
    equal = _digits_regex(text) + "0*" if fraction else _digits_regex(whole) + r"(\.0+)?"
    return _Comparison(f"/{'|'.join(options)}/", f"/{equal}/")


def _compare_scientific(value: Decimal) -> _Comparison:
    """Compare numerals with one digit before the point, so that a larger exponent decides."""
    digits, power = value.as_tuple().digits, value.adjusted()
    mantissa = _compare_plain(Decimal((0, digits, 1 - len(digits))))
    sign = "-" if power < 0 else r"\+?" if power else "[+-]?"
    same = f"/[eE]{sign}0*{abs(power)}/"
    if power >= 0:
        larger = rf"/\+?0*/ {_compare_plain(Decimal(power + 1)).at_least}"
    else:
        larger = rf'/\+?[0-9]+/ | "-" ~(/0*/ {_compare_plain(Decimal(-power)).at_least})'
    at_least = f"/{_MANTISSA}[eE]/ ({larger}) | {mantissa.at_least} {same}"
    return _Comparison(at_least, f"{mantissa.equal} {same}")


def _split_digits(value: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{value:f}".partition(".")
    return whole, fraction.rstrip("0")


def _digits_regex(digits: str) -> str:
    return re.sub("0{8,}", lambda run: f"0{{{len(run[0])}}}", digits).replace(".", r"\.")
