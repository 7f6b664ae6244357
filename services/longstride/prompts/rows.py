"""Turns a data set's row into the messages and options of a chat request.

This only renames and rearranges. What the messages mean is read by the server's own code.
"""

import json
from decimal import Decimal
from typing import Any

from longstride.router.limits import ROLES
from longstride.rpc.conversation import FieldError, read_messages
from longstride.rpc.json_text import dumps, well_formed
from longstride.rpc.messages import build_request

# A number keeps its digits, so the only floats are NaN and the infinities.
DECODER = json.JSONDecoder(parse_float=Decimal)

_CONVERSATIONS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "turns", "input")
_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}
_CALL_ROLES = ("function_call", "tool_call")  # Such a turn's text is the JSON of its calls.


class Row:
    """`messages` is empty if the row asks nothing. Raises ValueError for a row that is wrong."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self.remarks: set[str] = set()  # on each part that is left out or changed
        self._left = well_formed(columns)
        if self._left != columns:
            self.remarks.add("half of a surrogate pair becomes U+FFFD")
        if isinstance(self._left.get("body"), dict):  # A line of OpenAI's Batch API.
            self._left |= self._left.pop("body")

        category = self._take("category")
        self.category = None if category is None else str(category)
        self.messages = self._with_system(self._conversation())
        self.options = self._options()
        build_request(self.messages, self.options)  # It refuses what the server would.
        for name in filter(self._has, self._left):
            self.remarks.add(f"the column {name!r} is not used")

    def _has(self, name: str) -> bool:
        value = self._left.get(name)  # pandas writes NaN for an empty cell.
        return value not in (None, "", [], {}) and not isinstance(value, float)

    def _take(self, *names: str) -> Any:
        """The first of these columns that is not empty."""
        return next((self._left.pop(name) for name in names if self._has(name)), None)

    def _conversation(self) -> list[dict[str, Any]]:
        if not self._left.keys() & {*_CONVERSATIONS, *_QUESTIONS}:
            raise ValueError('expected "messages" or "conversations", "instruction" or "prompt"')
        turns = _decoded(self._take(*_CONVERSATIONS), "the conversation") or self._question()
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise ValueError("the conversation must be a list of turns")
        messages = [self._message(turn) for turn in turns]
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
            self.remarks.add("the last answer is left out, since the model gives its own")
        if not messages:
            self.remarks.add("the row asks nothing, and is skipped")
        elif all(message["role"] != "user" for message in messages):
            raise ValueError("no turn is the user's")
        return messages

    def _question(self) -> Any:
        """The turns of a row that has a question in place of a conversation."""
        question = self._take(*_QUESTIONS) or []
        if isinstance(question, list):
            if not question or not isinstance(question[0], str):
                return question
            if len(question) > 1:  # MT-Bench's later turns follow answers that it lacks.
                self.remarks.add("only the first of the user's turns is used")
            question = question[0]
        texts = [question, *filter(None, [self._take("input"), self._take("context")])]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("the question, and its input or context, must be text")
        history = _decoded(self._take("history"), "history") or []
        if not isinstance(history, list) or not all(map(_is_pair, history)):
            raise ValueError("history must be a list of [question, answer] pairs")
        said = [*(text for pair in history for text in pair), "\n\n".join(texts)]
        roles = "user", "assistant"
        return [{"role": roles[index % 2], "content": text} for index, text in enumerate(said)]

    def _with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A conversation's own system turn prevails over the column."""
        if not messages or messages[0]["role"] in ("system", "developer"):
            return messages
        system = self._take("system", "system_prompt")
        return [{"role": "system", "content": system}, *messages] if system else messages

    def _message(self, turn: dict[str, Any]) -> dict[str, Any]:
        turn = {name: value for name, value in turn.items() if value is not None}
        role = str(turn.pop("role" if "role" in turn else "from", None)).lower()
        content = turn.pop("content" if "content" in turn else "value", None)
        calls = _decoded(turn.pop("tool_calls", None) or turn.pop("function_call", None), "a call")
        if role in _CALL_ROLES and not calls:
            calls, content = _decoded(content, f"a {role} turn"), ""
        role = "assistant" if role in _CALL_ROLES else _ROLE_NAMES.get(role, role)
        if role not in ROLES:
            raise ValueError(f"a turn's role must be one of {', '.join(ROLES)}, not {role!r}")
        if content is None and role != "assistant":
            raise ValueError(f'a {role} turn needs its text under "content" or "value"')
        if role == "tool" and not _is_content(content):  # A result that is stored as data.
            content = dumps(content)
        message = {"role": role, "content": "" if content is None else content}
        if calls:
            message["tool_calls"] = [*map(_as_function, _as_list(calls))]
        for name, value in turn.items():
            if _is_read(name, value):
                message[name] = value
            else:
                self.remarks.add(f"a turn's field {name!r} is not used")
        return message

    def _options(self) -> dict[str, Any]:
        """The request's other fields that shape its prompt."""
        options: dict[str, Any] = {}
        if tools := _decoded(self._take("tools", "functions"), "tools"):
            options["tools"] = [_as_function(_decoded(tool, "a tool")) for tool in _as_list(tools)]
        if self._left.get("tool_choice") in ("auto", "none"):
            options["tool_choice"] = self._take("tool_choice")
        if variables := _decoded(self._take("chat_template_kwargs"), "chat_template_kwargs"):
            if not isinstance(variables, dict):
                raise ValueError("chat_template_kwargs must be an object")
            options["chat_template_kwargs"] = variables
        return options


def _decoded(value: Any, name: str) -> Any:
    """Tables store nested data as JSON text."""
    try:
        return DECODER.decode(value) if isinstance(value, str) and value else value
    except (ValueError, ArithmeticError) as error:
        raise ValueError(f"{name} is text, but not valid JSON: {error}") from error


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_function(value: Any) -> Any:
    """Data sets often store a tool or a call without OpenAI's wrapper."""
    if not isinstance(value, dict) or "function" in value:
        return value
    wrapper = {name: value[name] for name in ("id", "type") if name in value}
    function = {name: item for name, item in value.items() if name not in wrapper}
    return {"type": "function", **wrapper, "function": function}


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _is_content(value: Any) -> bool:
    """Whether it is text, or a list of parts."""
    if isinstance(value, list) and value:
        return all(isinstance(part, dict) and {"type", "text"} <= part.keys() for part in value)
    return isinstance(value, str)


def _is_read(name: str, value: Any) -> bool:
    """Whether the server knows this field of a message. Data sets add notes of their own."""
    try:
        read_messages([{"role": "user", name: value}])
    except FieldError as error:
        return (error.path, error.rule) != (f"messages.0.{name}", "is not supported")
    return True
