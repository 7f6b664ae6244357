"""Turns a data set's row into the messages and options of a chat request.

This module only renames and rearranges columns. The server's own code interprets the messages.
"""

import json
from decimal import Decimal
from typing import Any

from longstride.router.limits import ROLES
from longstride.rpc.conversation import FieldError, is_media_part, read_messages
from longstride.rpc.json_text import dumps, replace_surrogates
from longstride.rpc.messages import build_request

# Fractions are parsed as Decimal to keep their digits, so the only floats are NaN and infinity.
DECODER = json.JSONDecoder(parse_float=Decimal)

_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_QUESTION_COLUMNS = ("instruction", "prompt", "question", "query", "problem", "turns", "input")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}
_CALL_ROLES = ("function_call", "tool_call")  # A turn with such a role holds its calls as JSON.


class Row:
    """One row of a data set, parsed into `messages`, `options` and `category`.

    `messages` is empty if the row has nothing to answer. A malformed row raises ValueError.
    """

    def __init__(self, columns: dict[str, Any]) -> None:
        self.warnings: set[str] = set()  # One for each part that is skipped or changed.
        self._unread = replace_surrogates(columns)
        if self._unread != columns:
            self.warnings.add("half of a surrogate pair becomes U+FFFD")
        if isinstance(self._unread.get("body"), dict):  # A line of OpenAI's Batch API.
            self._unread |= self._unread.pop("body")

        category = self._take("category")
        self.category = None if category is None else str(category)
        self.messages = self._with_system(self._read_conversation())
        self.options = self._read_options()
        build_request(self.messages, self.options)  # Raises for what the server would reject.
        for name in filter(self._has, self._unread):
            self.warnings.add(f"the column {name!r} is not used")

    def _has(self, name: str) -> bool:
        value = self._unread.get(name)  # pandas writes NaN for an empty cell.
        return value not in (None, "", [], {}) and not isinstance(value, float)

    def _take(self, *names: str) -> Any:
        """Remove and return the first of these columns that is not empty, or None."""
        return next((self._unread.pop(name) for name in names if self._has(name)), None)

    def _read_conversation(self) -> list[dict[str, Any]]:
        if not self._unread.keys() & {*_CONVERSATION_COLUMNS, *_QUESTION_COLUMNS}:
            raise ValueError('expected "messages" or "conversations", "instruction" or "prompt"')
        turns = (
            _decode(self._take(*_CONVERSATION_COLUMNS), "the conversation") or self._read_question()
        )
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise ValueError("the conversation must be a list of turns")
        messages = [self._to_message(turn) for turn in turns]
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
            self.warnings.add("the last answer is left out, since the model gives its own")
        if not messages:
            self.warnings.add("the row asks nothing, and is skipped")
        elif all(message["role"] != "user" for message in messages):
            raise ValueError("no turn is the user's")
        return messages

    def _read_question(self) -> Any:
        """Build the turns of a row that has a question in place of a conversation."""
        question = self._take(*_QUESTION_COLUMNS) or []
        if isinstance(question, list):
            if not question or not isinstance(question[0], str):
                return question
            if len(question) > 1:  # MT-Bench's later turns refer to answers that the row lacks.
                self.warnings.add("only the first of the user's turns is used")
            question = question[0]
        texts = [question, *filter(None, [self._take("input"), self._take("context")])]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("the question, and its input or context, must be text")
        history = _decode(self._take("history"), "history") or []
        if not isinstance(history, list) or not all(map(_is_pair, history)):
            raise ValueError("history must be a list of [question, answer] pairs")
        contents = [*(text for pair in history for text in pair), "\n\n".join(texts)]
        roles = "user", "assistant"
        return [{"role": roles[index % 2], "content": text} for index, text in enumerate(contents)]

    def _with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Prepend the row's system column, unless the conversation has its own system turn."""
        if not messages or messages[0]["role"] in ("system", "developer"):
            return messages
        system = self._take("system", "system_prompt")
        return [{"role": "system", "content": system}, *messages] if system else messages

    def _to_message(self, turn: dict[str, Any]) -> dict[str, Any]:
        turn = {name: value for name, value in turn.items() if value is not None}
        role = str(turn.pop("role" if "role" in turn else "from", None)).lower()
        content = turn.pop("content" if "content" in turn else "value", None)
        calls = _decode(turn.pop("tool_calls", None) or turn.pop("function_call", None), "a call")
        if role in _CALL_ROLES and not calls:
            calls, content = _decode(content, f"a {role} turn"), ""
        role = "assistant" if role in _CALL_ROLES else _ROLE_ALIASES.get(role, role)
        if role not in ROLES:
            raise ValueError(f"a turn's role must be one of {', '.join(ROLES)}, not {role!r}")
        if content is None and role != "assistant":
            raise ValueError(f'a {role} turn needs its text under "content" or "value"')
        if role == "tool" and not _is_content(content):  # A result stored as JSON, not as text.
            content = dumps(content)
        message = {"role": role, "content": "" if content is None else content}
        if calls:
            message["tool_calls"] = [*map(_as_function, _as_list(calls))]
        for name, value in turn.items():
            if _is_known_field(name, value):
                message[name] = value
            else:
                self.warnings.add(f"a turn's field {name!r} is not used")
        return message

    def _read_options(self) -> dict[str, Any]:
        """Return the other request fields that affect the prompt: tools and template variables."""
        options: dict[str, Any] = {}
        if tools := _decode(self._take("tools", "functions"), "tools"):
            options["tools"] = [_as_function(_decode(tool, "a tool")) for tool in _as_list(tools)]
        if self._unread.get("tool_choice") in ("auto", "none"):
            options["tool_choice"] = self._take("tool_choice")
        if variables := _decode(self._take("chat_template_kwargs"), "chat_template_kwargs"):
            if not isinstance(variables, dict):
                raise ValueError("chat_template_kwargs must be an object")
            options["chat_template_kwargs"] = variables
        return options


def _decode(value: Any, name: str) -> Any:
    """Parse `value` if it is a string, since tables store nested data as JSON text."""
    try:
        return DECODER.decode(value) if isinstance(value, str) and value else value
    except (ValueError, ArithmeticError) as error:
        raise ValueError(f"{name} is text, but not valid JSON: {error}") from error


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_function(value: Any) -> Any:
    """Add OpenAI's "function" wrapper to a tool or a call, which data sets often omit."""
    if not isinstance(value, dict) or "function" in value:
        return value
    wrapper = {name: value[name] for name in ("id", "type") if name in value}
    function = {name: item for name, item in value.items() if name not in wrapper}
    return {"type": "function", **wrapper, "function": function}


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _is_content(value: Any) -> bool:
    """Whether `value` is a message's content already: a string, or a list of parts."""
    if isinstance(value, list) and value:
        has_text = (isinstance(part, dict) and {"type", "text"} <= part.keys() for part in value)
        return all(has_text) or any(map(is_media_part, value))
    return isinstance(value, str)


def _is_known_field(name: str, value: Any) -> bool:
    """Whether the server knows this field of a message. Data sets add fields of their own."""
    try:
        read_messages([{"role": "user", name: value}])
    except FieldError as error:
        return (error.path, error.rule) != (f"messages.0.{name}", "is not supported")
    return True
