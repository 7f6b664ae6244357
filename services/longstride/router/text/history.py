"""A request's messages and tools as a chat template takes them, with nothing left out."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from itertools import dropwhile, product
from typing import Any, NamedTuple

from longstride.router.errors import ApiError, json_object, refused
from longstride.rpc.json_text import StandIns
from longstride.v1.inference_pb2 import Message, Tool, ToolCall

_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")


class Style(NamedTuple):
    """The ways in which templates want past calls other than as transformers describes them."""

    one_call_a_turn: bool = False
    null_content: bool = False
    arguments_as_text: bool = False
    nine_character_ids: bool = False


STYLES = sorted((Style(*flags) for flags in product((False, True), repeat=4)), key=sum)


class ToolUse(NamedTuple):
    """What a history holds that a template might drop."""

    calls: bool
    parallel_calls: bool
    text_beside_calls: bool
    broken_arguments: bool
    results: bool
    later_question: bool

    def sample(self) -> tuple[list[Message], list[str], list[str]]:
        """A short history of this kind, and the words of its calls and of its results."""
        calls, results, call_words, result_words = [], [], [], []
        for number in range(1 + self.parallel_calls):
            call_id, name, value, result = (f"sample_{x}{number}" for x in ("id_", "f", "x", "y"))
            arguments = value if self.broken_arguments else json.dumps({"key": value})
            if self.calls:
                calls.append(ToolCall(id=call_id, name=name, arguments=arguments))
                call_words += [name, value]
            if self.results:
                results.append(Message(role="tool", tool_call_id=call_id, content=result))
                result_words.append(result)
        question, answer = (Message(role=role, content="Hm.") for role in ("user", "assistant"))
        text = answer.content if self.text_beside_calls or not calls else ""
        messages = [question, Message(role="assistant", content=text, tool_calls=calls), *results]
        if self.later_question:
            messages += [answer, question] if results else [question]
        return messages, call_words, result_words


class History:
    def __init__(
        self, messages: Sequence[Message], tools: Sequence[Tool], mark: Callable[[str], str]
    ) -> None:
        """`mark` is applied to the text that the model itself wrote."""
        self.numbers = StandIns()  # For those that a float would change.
        self._messages, self._tools, self._mark = messages, tools, mark
        self._callers = [message for message in messages if message.tool_calls]
        if any(message.role != "assistant" for message in self._callers):
            raise refused("messages", "may hold tool calls only in assistant turns")
        texts = {call.arguments for message in self._callers for call in message.tool_calls}
        self._arguments = {text: self._parse_arguments(text) for text in texts}

    def tool_use(self) -> ToolUse | None:
        """None for a history without calls or results."""
        since = list(dropwhile(lambda m: not m.tool_calls and m.role != "tool", self._messages))
        if not since:
            return None
        return ToolUse(
            calls=bool(self._callers),
            parallel_calls=any(len(message.tool_calls) > 1 for message in self._callers),
            text_beside_calls=any(message.content for message in self._callers),
            broken_arguments=any(isinstance(value, str) for value in self._arguments.values()),
            results=any(message.role == "tool" for message in since),
            later_question=any(message.role == "user" for message in since),
        )

    def variables(self, style: Style) -> dict[str, Any]:
        return {
            "messages": [turn for each in self._messages for turn in self._turns(each, style)],
            "tools": list(map(self._tool, self._tools)) or None,
        }

    def _turns(self, message: Message, style: Style) -> list[dict[str, Any]]:
        turn: dict[str, Any] = {"role": message.role, "content": ""}
        turn |= {field.name: value for field, value in message.ListFields()}
        reasoning = message.reasoning_content
        if message.role == "developer":
            turn["role"] = "system"
        elif message.role == "assistant":
            turn["content"], reasoning = self._mark(turn["content"]), self._mark(reasoning)
        elif message.role == "tool" and style.nine_character_ids:
            turn["tool_call_id"] = _nine_characters(message.tool_call_id)
        if reasoning:
            turn |= dict.fromkeys(_REASONING_NAMES, reasoning)
        if not message.tool_calls:
            return [turn]
        calls = [self._call(call, style) for call in message.tool_calls]
        first, *others = [[call] for call in calls] if style.one_call_a_turn else [calls]
        no_text = None if style.null_content else ""
        return [
            turn | {"content": turn["content"] or no_text, "tool_calls": first},
            *({"role": "assistant", "content": no_text, "tool_calls": group} for group in others),
        ]

    def _call(self, call: ToolCall, style: Style) -> dict[str, Any]:
        text = call.arguments
        arguments = (text or "{}") if style.arguments_as_text else self._arguments[text]
        return {
            "id": _nine_characters(call.id) if style.nine_character_ids else call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments},
        }

    def _parse_arguments(self, text: str) -> dict[str, Any] | str:
        """Most templates want an object, but a model's broken call must be able to stay."""
        try:
            return json_object("arguments", text or "{}", self.numbers.add)
        except ApiError:
            return text

    def _tool(self, tool: Tool) -> dict[str, Any]:
        fields = {
            "name": tool.name,
            "description": tool.description,
            "parameters": json_object("tools", tool.parameters or "{}", self.numbers.add)
            or {"type": "object", "properties": {}},
            "strict": tool.strict,
        }
        described = ["description"] if tool.HasField("description") else []
        given = _Function(
            {key: value for key, value in fields.items() if value or key in described}
        )
        return {"type": "function", "function": given}


def _nine_characters(call_id: str) -> str:
    """The same id for a call and its result, and on every turn, so that the prefix cache hits."""
    if _MISTRAL_ID.fullmatch(call_id):
        return call_id
    return base64.b32encode(hashlib.sha256(call_id.encode()).digest())[:9].decode()


class _Function(dict[str, Any]):
    """Printed without a description that the caller did not give, but a template may ask for it."""

    def __missing__(self, key: str) -> str:
        if key != "description":
            raise KeyError(key)
        return ""
