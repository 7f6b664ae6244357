"""Chat prompts for measuring and training: read from a file, or built in."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longstride.errors import SetupError
from longstride.prompts.rows import DECODER, Row

log = logging.getLogger(__name__)

_GAP = re.compile(r"[\s\ufeff]*")  # Files that were joined have a BOM in the middle.
_LINE = re.compile(".*")
_JSON_START = re.compile(r"""\[\s*"|(\[\s*){0,2}\{\s*["']""")
_MOST_REMARKS = 20


@dataclass(frozen=True)
class ChatPrompt:
    messages: list[dict[str, Any]]  # As OpenAI writes them. The last is not the assistant's.
    category: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # tools, and template variables
    place: str = field(default="", compare=False)  # in its file, such as "line 3"


class Remarks:
    """Counts the prompts that were left out or changed, for each reason."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, remark: str, place: str) -> None:
        self._counts[remark] += 1
        self._first.setdefault(remark, place)

    def log(self) -> None:
        for remark, count in self._counts.most_common(_MOST_REMARKS):
            rows = "1 row" if count == 1 else f"{count} rows, such as"
            log.warning("%s: %s at %s", remark, rows, self._first[remark])
        if len(self._counts) > _MOST_REMARKS:
            log.warning("and %d rarer remarks on rows", len(self._counts) - _MOST_REMARKS)


def ask(text: str, category: str | None = None) -> ChatPrompt:
    return ChatPrompt([{"role": "user", "content": text}], category)


def read_prompts(path: Path | None) -> list[ChatPrompt]:
    """The prompts in a file, or the built-in ones for None. Logs what it leaves out."""
    if path is None:
        return [ask(text, category) for category, texts in _BUILT_IN.items() for text in texts]
    prompts, remarks = [], Remarks()
    for place, value in _rows(path):
        try:
            row = Row(_columns(value))
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path}, {place}: {error}") from error
        if row.messages:
            prompts.append(ChatPrompt(row.messages, row.category, row.options, place))
        for remark in sorted(row.remarks):
            remarks.add(remark, place)
    remarks.log()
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


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each plain line, JSON value or item of a JSON array, and its place. JSON may span lines."""
    text, line, previous = _read_text(path), 1, 0
    only_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    start = _after(_GAP, text, 0)
    while start < len(text):
        line += text.count("\n", previous, start)
        # After JSON, a line that is anything else is more likely damaged than a prompt.
        only_json = only_json or bool(_JSON_START.match(text, start))
        if only_json:
            try:
                value, end = DECODER.raw_decode(text, start)
            except (ValueError, ArithmeticError, RecursionError) as error:
                problem = f"expected one whole JSON object or array ({error})"
                remedy = "in a file with JSON, write plain text as a JSON string"
                raise SetupError(f"{path}, line {line}: {problem}; {remedy}") from error
        else:
            end = _after(_LINE, text, start)
            value = text[start:end].strip()
        if isinstance(value, list) and not _is_conversation(value):
            for number, item in enumerate(value, 1):
                yield f"item {number} of the array on line {line}", item
        else:
            yield f"line {line}", value
        previous, start = start, _after(_GAP, text, end)


def _after(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _is_conversation(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and bool(items[0].keys() & {"role", "from"})


def _columns(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, list):
        return {"messages": value}
    if not isinstance(value, dict):
        raise ValueError("expected one whole JSON object, a list of turns or a string")
    return value


_BUILT_IN = {
    "chat": [
        "I have a free Saturday, a bicycle and very little money. Help me plan the day.",
        "My sourdough comes out flat and dense every time. What should I check first?",
        "How do I tell a colleague, kindly, that their meetings run too long?",
        "I am forty and want to learn the piano. What should my first month look like?",
    ],
    "explanation": [
        "Why does the Moon always show the same face to the Earth?",
        "Explain how a vaccine trains the immune system, for a twelve-year-old.",
        "Compare TCP and UDP, and say when each is the better choice.",
        "What changed in Europe after the printing press arrived?",
    ],
    "writing": [
        "Write a short story about a lighthouse keeper who receives a letter meant for a whale.",
        "Write an email asking my landlord to repair the heating before the weekend.",
        "Write a poem of three stanzas about the last train of the night.",
        "Write a product description for a waterproof notebook.",
    ],
    "code": [
        "Write a Python function that merges overlapping intervals, with a docstring and tests.",
        "Write an SQL query for the three customers who spent the most in each month.",
        "Implement a least-recently-used cache in JavaScript and explain its complexity.",
        "Write a shell script that lists the ten largest files under a folder.",
    ],
    "maths": [
        "A tank holds 240 litres. One pipe adds 12 litres a minute and a leak loses 4. "
        "How long does the empty tank take to fill? Show your steps.",
        "A coat costs 90 after a discount of 25%. What did it cost before? Show your steps.",
        "Two dice are rolled. How likely is a sum of at least 10? Explain.",
        "Prove that the sum of the first n odd numbers is n squared.",
    ],
    "editing": [
        "Add type annotations to this code and reply with all of it.\n\n"
        "def word_counts(lines, ignore):\n    counts = {}\n    for line in lines:\n"
        "        for word in line.lower().split():\n            if word not in ignore:\n"
        "                counts[word] = counts.get(word, 0) + 1\n    return counts",
        "Correct the spelling and change nothing else.\n\nThe comittee met on Wensday to discuss "
        "the new libary. Most members beleive that the building should open in the autum, but "
        "the treasurer warned that a seperate budget will be neccessary for the furniture.",
        "Turn this into a JSON array of objects.\n\nname,colour,price\nkettle,red,24.50\n"
        "toaster,silver,31.00\nblender,black,45.90\nscales,white,12.75",
        "Translate into French.\n\nThe museum opens at nine and closes at six. Tickets are free "
        "for children. Please leave large bags at the entrance, and do not touch the paintings.",
    ],
}
