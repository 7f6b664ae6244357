"""Parses and writes untrusted JSON at a bounded cost, keeping every digit of its numbers.

Python's parser holds the GIL, and the 3 bytes of `[],` become a list of 64 bytes. So the text is
checked against the limits below before it is parsed.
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
MAX_FRACTIONS = 2**16  # Decimal points and exponents.
MAX_NESTING = 200  # Levels inside the outermost.
MAX_DIGITS = 1000  # In one number.

_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
# Maps every bracket to "[" or "]", every digit to "0", and an exponent's letter to ".".
_SIMPLIFY = bytes.maketrans(b"{}123456789eE", b"[]000000000..")
_DEPTH_CHANGES = bytes.maketrans(b"[]", b"\x01\xff")  # +1 and -1, as signed bytes.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]"))
_SLICE_CHARS = 2**16


class JsonTooLarge(ValueError):
    """A JSON text exceeds a limit. The message states the limit and quotes none of the text."""


def count_values(data: bytes) -> int:
    """Estimate the number of values in `data` without parsing it. Raise TooLarge past a limit."""
    # With the escapes removed, every remaining quote starts or ends a string.
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    num_strings = data.count(b'"') // 2
    _check_objects(num_strings)
    outside_strings = b"".join(data.split(b'"')[::2]).translate(_SIMPLIFY)
    brackets = outside_strings.translate(_DEPTH_CHANGES, _NOT_BRACKETS)
    _check_objects(num_strings + len(brackets) // 2)
    if outside_strings.count(b"0.") > MAX_FRACTIONS:
        raise JsonTooLarge(f"may hold at most {MAX_FRACTIONS} decimal points and exponents")
    if max(accumulate(array("b", brackets)), default=0) > MAX_NESTING + 1:
        raise JsonTooLarge(f"may nest at most {MAX_NESTING} levels")
    if b"0" * (MAX_DIGITS + 1) in outside_strings:
        raise JsonTooLarge(f"may have at most {MAX_DIGITS} digits in a number")
    if (num_values := 1 + outside_strings.count(b",") + len(brackets) // 2) > MAX_VALUES:
        raise JsonTooLarge(f"may hold at most {MAX_VALUES} JSON values")
    return num_values


def _check_objects(count: int) -> None:
    if count > MAX_OBJECTS:
        raise JsonTooLarge(f"may hold at most {MAX_OBJECTS} strings, arrays and objects")


def loads(data: bytes, long_number: Callable[[Decimal], Any] = float) -> Any:
    """Parse JSON, or raise ValueError.

    A number that a float cannot hold digit for digit is passed to `long_number` as a Decimal.
    """

    def parse_float(text: str) -> Any:
        try:
            exact = Decimal(text)
        except ArithmeticError:
            raise ValueError("a number's exponent is out of range") from None
        return float(text) if Decimal(repr(float(text))) == exact else long_number(exact)

    count_values(data)
    value = json.loads(
        data.decode("utf-8-sig"), parse_float=parse_float, parse_constant=_refuse_constant
    )
    return replace_surrogates(value) if _SURROGATE_ESCAPE.search(data) else value


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def dumps(value: Any) -> str:
    """Serialize `value`, writing a Decimal with all its digits and a lone surrogate as U+FFFD."""
    numbers = DecimalPlaceholders()

    def convert(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, Decimal):
            return numbers.add(item)
        raise TypeError(f"JSON cannot hold a {type(item).__name__}")

    return replace_surrogates(
        numbers.restore(json.dumps(value, ensure_ascii=False, default=convert))
    )


def replace_surrogates(value: Any) -> Any:
    """Replace each lone surrogate in `value`'s strings by U+FFFD, since UTF-8 cannot encode it."""
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        # Working in slices lets other threads take the GIL in between.
        slices = (
            value[start : start + _SLICE_CHARS] for start in range(0, len(value), _SLICE_CHARS)
        )
        return "".join(_SURROGATE.sub("\ufffd", text) for text in slices)
    if isinstance(value, list):
        return [item if type(item) is int else replace_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {replace_surrogates(key): replace_surrogates(item) for key, item in value.items()}
    return value


class DecimalPlaceholders:
    """Integer placeholders for Decimals, for writers such as `json.dumps` that cannot take them."""

    def __init__(self) -> None:
        self._prefix = ""
        self._numbers: list[str] = []

    def add(self, number: Decimal) -> int:
        """Return the placeholder for `number`. It is random, so no caller can imitate it."""
        self._prefix = self._prefix or str(10**24 + secrets.randbits(76))
        self._numbers.append(str(number))
        return int(f"{self._prefix}{len(self._numbers) - 1:08}")

    def restore(self, text: str) -> str:
        """Replace each placeholder in `text` by its number."""
        if not self._numbers:
            return text
        first, *rest = text.split(self._prefix)
        return first + "".join(self._numbers[int(part[:8])] + part[8:] for part in rest)
