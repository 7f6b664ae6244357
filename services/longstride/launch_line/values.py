"""Reads the value of an option, which is text on a command line and any object in `launch`.

Each reader takes the flag as the user spelled it, for its error.
"""

import json
import re
from contextlib import suppress
from dataclasses import Field
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from longstride.errors import SetupError

_SCALED = re.compile(r"(?P<number>\d+(\.\d+)?)(?P<suffix>[kKmM])")
_SUFFIXES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def field_type(spec: Field[Any]) -> Any:
    """Return the type of a field of Config, less its None."""
    if get_origin(spec.type) not in (Union, UnionType):
        return spec.type
    (kind,) = set(get_args(spec.type)) - {NoneType}
    return kind


def read_field(spec: Field[Any], flag: str, value: Any) -> Any:
    kind = field_type(spec)
    if get_origin(kind) is Literal:
        return read_text(flag, value).lower()
    return {int: read_int, float: read_float, bool: read_bool, str: read_text}[kind](flag, value)


def read_int(flag: str, value: Any) -> int:
    """Read a whole number, where 32k is 32,000 and 32K is 32,768."""
    with suppress(ValueError):
        if scaled := _SCALED.fullmatch(str(value).strip()):
            return int(Decimal(scaled["number"]) * _SUFFIXES[scaled["suffix"]])
        return int(str(value))
    raise SetupError(f"{flag} must be an integer, not {value!r:.80}")


def read_float(flag: str, value: Any) -> float:
    with suppress(ValueError):
        return float(str(value))
    raise SetupError(f"{flag} must be a number, not {value!r:.80}")


def read_bool(flag: str, value: Any) -> bool:
    if (word := str(value).lower()) in _TRUE + _FALSE:
        return word in _TRUE
    raise SetupError(f"{flag} must be true or false, not {value!r:.80}")


def read_text(flag: str, value: Any) -> str:
    """Read a string, or an object that stands for one, such as a Path. No error quotes it."""
    if isinstance(value, dict | list | tuple | int | float | bytes | None):
        raise SetupError(f"{flag} must be a string")
    return str(value)


def read_texts(flag: str, value: Any) -> list[str]:
    """Read one string or several."""
    items = value if isinstance(value, list | tuple) else [value]
    return [read_text(flag, item) for item in items]


def read_comma_separated(flag: str, value: Any) -> str:
    """Read one string, several, or a JSON list of them, into Config's form of a list."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{flag} is not a valid JSON list: {error}") from error
    return ",".join(read_texts(flag, value))


def json_or_text(value: Any) -> Any:
    """Read a value inside a JSON object, as in `--flag.key 3` or `--flag.key mtp`."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value
