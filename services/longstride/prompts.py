"""Chat prompts for measuring and training: read from a file, or built in."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstride.errors import SetupError

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_FIELDS = ("name", "tool_calls", "tool_call_id")


@dataclass(frozen=True)
class ChatPrompt:
    messages: list[dict[str, Any]]  # As OpenAI writes them. The last is the user's.
    category: str | None = None


def ask(text: str, category: str | None = None) -> ChatPrompt:
    return ChatPrompt([{"role": "user", "content": text}], category)


def read_prompts(path: Path | None) -> list[ChatPrompt]:
    """The prompts in a file, or the built-in ones for None.

    A file has one prompt a line: plain text, or JSON with `messages` or ShareGPT's `conversations`.
    """
    if path is None:
        return [ask(text, category) for category, texts in _BUILT_IN.items() for text in texts]
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text") from error
    is_json = path.suffix.lower() in (".json", ".jsonl") or re.match(r'[\s\[]*\{\s*"', text)
    prompts = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            if line:
                prompts.append(_parse(line) if is_json else ask(line))
        except ValueError as error:
            raise SetupError(f"{path}, line {number}: {error}") from error
    if not prompts:
        raise SetupError(f"{path} has no prompts")
    return prompts


def _parse(line: str) -> ChatPrompt:
    try:
        record = json.loads(line)
    except (json.JSONDecodeError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ValueError("each line must be one whole JSON object")
    turns = record.get("messages") or record.get("conversations")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError('expected a list of turns under "messages" or "conversations"')
    messages = [_message(turn) for turn in turns]
    while messages and messages[-1]["role"] != "user":  # The model gives its own answer.
        messages.pop()
    if not messages:
        raise ValueError("no turn is the user's")
    category = record.get("category")
    return ChatPrompt(messages, None if category is None else str(category))


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role = str(turn.get("role", turn.get("from"))).lower()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        raise ValueError(f"a turn's role must be one of {', '.join(_ROLES)}, not {role!r}")
    content = turn.get("content", turn.get("value"))
    if content is None and turn.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else 0 for part in content]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise ValueError(f"a {role} turn's content must be text")
    content.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
    extra = {name: turn[name] for name in _TOOL_FIELDS if turn.get(name)}
    return {"role": role, "content": content, **extra}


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
