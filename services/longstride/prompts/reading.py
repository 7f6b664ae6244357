"""Reads chat prompts from a file of JSON, JSON Lines or plain text."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longstride.errors import SetupError
from longstride.prompts.built_in import BUILT_IN_PROMPTS
from longstride.prompts.rows import DECODER, Row

log = logging.getLogger(__name__)

_WHITESPACE = re.compile(r"[\s\ufeff]*")  # Concatenated files can have a BOM in the middle.
_LINE = re.compile(".*")
_JSON_START = re.compile(r"""\[\s*"|(\[\s*){0,2}\{\s*["']""")
_MAX_LOGGED_WARNINGS = 20


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation for the model to answer."""

    messages: list[dict[str, Any]]  # In OpenAI's format. The last is never the assistant's.
    category: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # Tools and template variables.
    location: str = field(default="", compare=False)  # Where it is in its file, such as "line 3".


class PromptWarnings:
    """Collects warnings about skipped or changed prompts, to log each once with its count."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_locations: dict[str, str] = {}

    def add(self, warning: str, location: str) -> None:
        self._counts[warning] += 1
        self._first_locations.setdefault(warning, location)

    def log(self) -> None:
        for warning, count in self._counts.most_common(_MAX_LOGGED_WARNINGS):
            rows = "1 row" if count == 1 else f"{count} rows, such as"
            log.warning("%s: %s at %s", warning, rows, self._first_locations[warning])
        if len(self._counts) > _MAX_LOGGED_WARNINGS:
            log.warning(
                "and %d rarer warnings about rows", len(self._counts) - _MAX_LOGGED_WARNINGS
            )


def user_prompt(text: str, category: str | None = None) -> ChatPrompt:
    """Build a prompt that consists of one user message."""
    return ChatPrompt([{"role": "user", "content": text}], category)


def read_prompts(path: Path | None) -> list[ChatPrompt]:
    """Return the prompts in a file, or the built-in ones for None. Log whatever is skipped."""
    if path is None:
        return [
            user_prompt(text, category)
            for category, texts in BUILT_IN_PROMPTS.items()
            for text in texts
        ]
    prompts, warnings = [], PromptWarnings()
    for location, value in _read_rows(path):
        try:
            row = Row(_as_columns(value))
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path}, {location}: {error}") from error
        if row.messages:
            prompts.append(ChatPrompt(row.messages, row.category, row.options, location))
        for warning in sorted(row.warnings):
            warnings.add(warning, location)
    warnings.log()
    if not prompts:
        raise SetupError(f"{path} has no prompts")
    return prompts


def _read_text(path: Path) -> str:
    remedy = "save it as JSON, JSON Lines or one prompt a line, in UTF-8"
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow"):
        raise SetupError(f"{path} is a table; {remedy}")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text; {remedy}") from error
    if "\0" in text:
        raise SetupError(f"{path} is not UTF-8 text; {remedy}")
    return text


def _read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield (location, value) for each plain line, JSON value or item of a JSON array.

    A JSON value may span several lines.
    """
    text, line, previous = _read_text(path), 1, 0
    expects_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    start = _skip(_WHITESPACE, text, 0)
    while start < len(text):
        line += text.count("\n", previous, start)
        # Once a file has held JSON, any other line is more likely to be damage than a prompt.
        expects_json = expects_json or bool(_JSON_START.match(text, start))
        if expects_json:
            try:
                value, end = DECODER.raw_decode(text, start)
            except (ValueError, ArithmeticError, RecursionError) as error:
                problem = f"expected one whole JSON object or array ({error})"
                remedy = "in a file with JSON, write plain text as a JSON string"
                raise SetupError(f"{path}, line {line}: {problem}; {remedy}") from error
        else:
            end = _skip(_LINE, text, start)
            value = text[start:end].strip()
        if isinstance(value, list) and not _is_conversation(value):
            for number, item in enumerate(value, 1):
                yield f"item {number} of the array on line {line}", item
        else:
            yield f"line {line}", value
        previous, start = start, _skip(_WHITESPACE, text, end)


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    """Return the position after whatever `pattern` matches at `start`."""
    match = pattern.match(text, start)
    return match.end() if match else start


def _is_conversation(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and bool(items[0].keys() & {"role", "from"})


def _as_columns(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, list):
        return {"messages": value}
    if not isinstance(value, dict):
        raise ValueError("expected one whole JSON object, a list of turns or a string")
    return value
