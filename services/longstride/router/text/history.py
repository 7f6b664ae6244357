"""Converts a request's messages and tools to the variables of a chat template, losing nothing."""

import json
from collections.abc import Callable, Sequence
from itertools import dropwhile, product
from string import Template
from typing import Any, NamedTuple

from longstride.router.errors import ApiError, json_object, refused
from longstride.router.formats.base import ReasoningMarkers, ReplyFormat
from longstride.router.text.template import AbsentText
from longstride.rpc.json_text import DecimalPlaceholders
from longstride.v1.inference_pb2 import Message, Tool, ToolCall

_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")


class CallStyle(NamedTuple):
    """How a template wants earlier tool calls to differ from transformers' documented form."""

    one_call_per_message: bool = False
    null_content: bool = False
    arguments_as_text: bool = False
    in_content: bool = False  # They are written as the model wrote them, and have no field.
    reasoning_in_content: bool = False  # So is the reasoning that led to them.


# Every style in which the template itself writes the calls, the plainest first.
_TEMPLATE_STYLES = sorted(
    (CallStyle(*flags) for flags in product((False, True), repeat=3)), key=sum
)
_SAMPLE_CALL = ToolCall(name="tool_name", arguments='{"parameter": "value"}')


class ToolUse(NamedTuple):
    """The features of a history's tool calls and results that decide what a template shows."""

    has_calls: bool
    has_parallel_calls: bool
    has_text_beside_calls: bool
    has_broken_arguments: bool
    has_results: bool
    has_later_user_message: bool

    def sample_history(self) -> tuple[list[Message], list[str], list[str]]:
        """Return a short history of this kind, and the words in its calls and in its results."""
        calls, results, call_words, result_words = [], [], [], []
        for number in range(1 + self.has_parallel_calls):
            call_id, name, value, result = (f"sample_{x}{number}" for x in ("id_", "f", "x", "y"))
            arguments = value if self.has_broken_arguments else json.dumps({"key": value})
            if self.has_calls:
                calls.append(ToolCall(id=call_id, name=name, arguments=arguments))
                call_words += [name, value]
            if self.has_results:
                results.append(Message(role="tool", tool_call_id=call_id, content=result))
                result_words.append(result)
        question, answer = (Message(role=role, content="Hm.") for role in ("user", "assistant"))
        text = answer.content if self.has_text_beside_calls or not calls else ""
        messages = [question, Message(role="assistant", content=text, tool_calls=calls), *results]
        if self.has_later_user_message:
            messages += [answer, question] if results else [question]
        return messages, call_words, result_words


class History:
    """One request's messages and tools, which can be given to a template in any call style."""

    def __init__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        mark_model_text: Callable[[str], str],
        tool_format: ReplyFormat | None,
        reasoning: ReasoningMarkers | None,
    ) -> None:
        """`mark_model_text` is applied to the text that the model itself wrote."""
        self.long_numbers = DecimalPlaceholders()  # Numbers that a float would change.
        self._messages, self._tools, self._mark_model_text = messages, tools, mark_model_text
        self._format, self._reasoning = tool_format, reasoning
        self._with_calls = [message for message in messages if message.tool_calls]
        if any(message.role != "assistant" for message in self._with_calls):
            raise refused("messages", "may hold tool calls only in assistant turns")
        texts = {call.arguments for message in self._with_calls for call in message.tool_calls}
        self._parsed_arguments = {text: self._parse_arguments(text) for text in texts}

    def tool_use(self) -> ToolUse | None:
        """Describe the history's calls and results, or return None if it has neither."""
        from_first_use = list(
            dropwhile(lambda m: not m.tool_calls and m.role != "tool", self._messages)
        )
        if not from_first_use:
            return None
        return ToolUse(
            has_calls=bool(self._with_calls),
            has_parallel_calls=any(len(message.tool_calls) > 1 for message in self._with_calls),
            has_text_beside_calls=any(message.content for message in self._with_calls),
            has_broken_arguments=any(
                isinstance(value, str) for value in self._parsed_arguments.values()
            ),
            has_results=any(message.role == "tool" for message in from_first_use),
            has_later_user_message=any(message.role == "user" for message in from_first_use),
        )

    def call_styles(self) -> list[CallStyle]:
        """Return the styles that the reply format makes possible, the best first."""
        if not (self._format and self._format.call_text):
            return _TEMPLATE_STYLES
        if self._format.templates_garble_calls:
            return [CallStyle(in_content=True), *_TEMPLATE_STYLES]
        return [*_TEMPLATE_STYLES, CallStyle(in_content=True)]

    def add_tools_text(self, variables: dict[str, Any]) -> None:
        """Describe the tools in the last system message, which some templates keep alone."""
        assert self._format
        lines = (json.dumps(tool["function"], ensure_ascii=False) for tool in variables["tools"])
        text = Template(self._format.tools_text).substitute(
            tools="\n".join(lines), call=self._write_calls("", [_SAMPLE_CALL])
        )
        messages = variables["messages"]
        if system := [message for message in messages if message["role"] == "system"]:
            system[-1]["content"] += f"\n\n{text}"
        else:
            messages.insert(0, {"role": "system", "content": text})

    def variables(self, style: CallStyle) -> dict[str, Any]:
        messages = [item for each in self._messages for item in self._message_dicts(each, style)]
        return {"messages": messages, "tools": list(map(self._tool_dict, self._tools)) or None}

    def _message_dicts(self, message: Message, style: CallStyle) -> list[dict[str, Any]]:
        """Convert one message, which becomes several if each call needs its own."""
        converted: dict[str, Any] = {"role": message.role, "content": ""}
        converted |= {field.name: value for field, value in message.ListFields()}
        reasoning = message.reasoning_content
        if message.role == "developer":
            converted["role"] = "system"
        elif message.role == "assistant":
            converted["content"] = self._mark_model_text(converted["content"])
            reasoning = self._mark_model_text(reasoning)
        elif message.role == "tool" and (call_id := self._convert_id(message.tool_call_id)):
            converted["tool_call_id"] = call_id
        if reasoning:
            converted |= dict.fromkeys(_REASONING_NAMES, reasoning)
        if not message.tool_calls:
            return [converted]
        if style.in_content:
            content = self._write_calls(converted["content"], converted.pop("tool_calls"))
            if style.reasoning_in_content:
                content = self._write_reasoning(reasoning, content)
            return [converted | {"content": content}]
        calls = [self._call_dict(call, style) for call in message.tool_calls]
        first, *others = [[call] for call in calls] if style.one_call_per_message else [calls]
        no_text = None if style.null_content else ""
        return [
            converted | {"content": converted["content"] or no_text, "tool_calls": first},
            *({"role": "assistant", "content": no_text, "tool_calls": group} for group in others),
        ]

    def _call_dict(self, call: ToolCall, style: CallStyle) -> dict[str, Any]:
        text = call.arguments
        arguments = (text or "{}") if style.arguments_as_text else self._parsed_arguments[text]
        return {
            "id": self._convert_id(call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": arguments},
        }

    def _convert_id(self, call_id: str) -> str:
        return self._format.convert_call_id(call_id) if self._format else call_id

    def _write_calls(self, content: str, calls: Sequence[ToolCall]) -> str:
        """Append calls to a message's content. Only the format's own markers are marked."""
        assert self._format and self._format.call_text
        text, mark = self._format.call_text, self._mark_model_text
        pattern = Template(mark(text.call))
        written = self._format.call_separator.join(
            pattern.substitute(name=call.name, arguments=self._arguments_text(call))
            for call in calls
        )
        if content and not content.endswith(text.after_text):
            content += text.after_text
        return content + mark(text.before) + written + mark(text.after)

    def _write_reasoning(self, reasoning: str, content: str) -> str:
        """Put the reasoning before a message's content, unless that opens with its own.

        Even an empty one is written: shown a turn without the markers, SmolLM3 garbles the next.
        """
        assert self._reasoning
        markers = self._reasoning
        start, end = map(self._mark_model_text, (markers.start, markers.end))
        if content.lstrip().startswith(start):
            return content
        padding = markers.padding
        return f"{start}{padding}{reasoning}{padding}{end}{padding * 2}{content}"

    def _arguments_text(self, call: ToolCall) -> str:
        """Escape the reasoning's end marker in the JSON, since templates cut a message there."""
        text = call.arguments or "{}"
        if markers := self._format and self._format.reasoning:
            return text.replace(markers.end, markers.end.replace("/", r"\/"))
        return text

    def _parse_arguments(self, text: str) -> dict[str, Any] | str:
        """Return an object, as most templates want, or the text of a model's broken call."""
        try:
            return json_object("arguments", text or "{}", self.long_numbers.add)
        except ApiError:
            return text

    def _tool_dict(self, tool: Tool) -> dict[str, Any]:
        fields = {
            "name": tool.name,
            "description": tool.description,
            "parameters": json_object("tools", tool.parameters or "{}", self.long_numbers.add)
            or {"type": "object", "properties": {}},
            "strict": tool.strict,
        }
        kept_if_empty = ["description"] if tool.HasField("description") else []
        function = _FunctionDict(
            {key: value for key, value in fields.items() if value or key in kept_if_empty}
        )
        return {"type": "function", "function": function}


class _FunctionDict(dict[str, Any]):
    """A tool whose missing description is not printed, but reads as an empty string."""

    def __missing__(self, key: str) -> str:
        if key != "description":
            raise KeyError(key)
        return AbsentText()
