"""Reads and writes callers' JSON at a bounded cost, and without changing a digit.

The parser holds the GIL, and 3 bytes of `[],` become 64 of list. So text is measured first.
"""

import json
import re
import secrets
from array import array
from collections.abc import Callable, Mapping
from decimal import Decimal
from itertools import accumulate
from typing import Any

MAX_VALUES = 2**21
MAX_OBJECTS = 2**18  # Strings, arrays and objects.
MAX_FRACTIONS = 2**16
MAX_NESTING = 200  # Levels inside the outermost.
MAX_DIGITS = 1000

_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
# Leaves one kind of bracket, one digit, and one mark of a fraction.
_SIMPLIFY = bytes.maketrans(b"{}123456789eE", b"[]000000000..")
_STEPS = bytes.maketrans(b"[]", b"\x01\xff")  # +1 and -1, as signed bytes.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]"))
_SLICE = 2**16


class TooLarge(ValueError):
    """Its message states the limit, and quotes nothing."""


def count_values(data: bytes) -> int:
    """About how many values `data` holds, without parsing it. Raises TooLarge past a limit."""
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")  # Each quote left bounds a string.
    strings = data.count(b'"') // 2
    _check_objects(strings)
    outside = b"".join(data.split(b'"')[::2]).translate(_SIMPLIFY)
    brackets = outside.translate(_STEPS, _NOT_BRACKETS)
    _check_objects(strings + len(brackets) // 2)
    if outside.count(b"0.") > MAX_FRACTIONS:
        raise TooLarge(f"may hold at most {MAX_FRACTIONS} decimal points and exponents")
    if max(accumulate(array("b", brackets)), default=0) > MAX_NESTING + 1:
        raise TooLarge(f"may nest at most {MAX_NESTING} levels")
    if b"0" * (MAX_DIGITS + 1) in outside:
        raise TooLarge(f"may have at most {MAX_DIGITS} digits in a number")
    if (values := 1 + outside.count(b",") + len(brackets) // 2) > MAX_VALUES:
        raise TooLarge(f"may hold at most {MAX_VALUES} JSON values")
    return values


def _check_objects(count: int) -> None:
    if count > MAX_OBJECTS:
        raise TooLarge(f"may hold at most {MAX_OBJECTS} strings, arrays and objects")


def loads(data: bytes, long_number: Callable[[Decimal], Any] = float) -> Any:
    """`long_number` converts each number that a float would change. Raises ValueError."""

    def fraction(text: str) -> Any:
        try:
            exact = Decimal(text)
        except ArithmeticError:
            raise ValueError("a number's exponent is out of range") from None
        return float(text) if Decimal(repr(float(text))) == exact else long_number(exact)

    count_values(data)
    value = json.loads(
        data.decode("utf-8-sig"), parse_float=fraction, parse_constant=_refuse_constant
    )
    return well_formed(value) if _SURROGATE_ESCAPE.search(data) else value


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def dumps(value: Any) -> str:
    """Writes a Decimal as a number, and a lone surrogate as U+FFFD."""
    numbers = StandIns()

    def convert(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, Decimal):
            return numbers.add(item)
        raise TypeError(f"JSON cannot hold a {type(item).__name__}")

    return well_formed(numbers.restore(json.dumps(value, ensure_ascii=False, default=convert)))


def well_formed(value: Any) -> Any:
    """`value` with U+FFFD for each lone surrogate in its strings: UTF-8 cannot hold them."""
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        slices = (value[start : start + _SLICE] for start in range(0, len(value), _SLICE))
        return "".join(_SURROGATE.sub("\ufffd", text) for text in slices)  # Each yields the GIL.
    if isinstance(value, list):
        return [item if type(item) is int else well_formed(item) for item in value]
    if isinstance(value, dict):
        return {well_formed(key): well_formed(item) for key, item in value.items()}
    return value


class StandIns:
    """Takes Decimals through code that writes only floats and integers, such as `json.dumps`."""

    def __init__(self) -> None:
        self._prefix = ""
        self._numbers: list[str] = []

    def add(self, number: Decimal) -> int:
        """An integer that no caller can guess, to be written in place of `number`."""
        self._prefix = self._prefix or str(10**24 + secrets.randbits(76))
        self._numbers.append(str(number))
        return int(f"{self._prefix}{len(self._numbers) - 1:08}")

    def restore(self, text: str) -> str:
        """Puts each number back where its integer was written."""
        if not self._numbers:
            return text
        first, *rest = text.split(self._prefix)
        return first + "".join(self._numbers[int(part[:8])] + part[8:] for part in rest)
