"""Renders conversations, and tells from a chat template how its model reasons and calls tools."""

import inspect
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from jinja2 import TemplateSyntaxError

from longstride.errors import SetupError
from longstride.router.errors import ApiError, invalid, json_object
from longstride.router.vocabulary import Vocabulary
from longstride.v1.inference_pb2 import GenerateRequest, Message, Tool

THINK, END_THINK = "<think>", "</think>"


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()  # The model may open its answer with <think>.
    BEGUN = auto()  # The prompt ends with <think>.


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opener`, then {"name": ..., arguments_key: {...}}, then `closer`."""

    opener: str
    closer: str
    arguments_key: str


HERMES = ToolFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA = ToolFormat("", "", "parameters")


@dataclass(frozen=True)
class Reply:
    """What a reply may hold besides text."""

    thinking: Thinking = Thinking.NEVER
    tool_format: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        """`tokenizer` is transformers', and `variables` are the defaults for every request."""
        self._tokenizer = tokenizer
        self._variables = variables
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        source = tokenizer.chat_template
        self._source = "".join(source.values()) if isinstance(source, dict) else source
        self._tool_format = _tool_format(self._source)
        if name := self._reserved_name(variables):
            raise SetupError(f"--chat-template-kwargs may not set {name!r}")
        try:
            self.render(GenerateRequest(messages=[Message(role="user", content="Hello")]))
        except ApiError as error:  # A template may refuse this conversation and take others.
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise SetupError(f"chat template, line {cause.lineno}: {cause.message}") from cause

    def encode(
        self, request: GenerateRequest, vocabulary: Vocabulary, context: int
    ) -> tuple[list[int], Reply]:
        """The conversation's token ids, and what its reply may hold."""
        text, reply = self.render(request)
        return vocabulary.encode("prompt", text, context), reply

    def render(self, request: GenerateRequest) -> tuple[str, Reply]:
        variables = json_object("chat_template_kwargs", request.chat_template_kwargs or "{}")
        if name := self._reserved_name(variables):
            raise invalid("chat_template_kwargs", f"may not set {name!r}")
        tools = [] if request.tool_choice == "none" else [_tool(tool) for tool in request.tools]
        if tools and self._tool_format is None:
            problem = "need a chat template in the Hermes or Llama 3 format; see --chat-template"
            raise invalid("tools", problem)
        turns = [turn for message in request.messages for turn in self._turns(message)]
        try:
            text = self._tokenizer.apply_chat_template(
                turns,
                tools=tools or None,
                add_generation_prompt=True,
                tokenize=False,
                **self._variables | variables,
            )
        except Exception as error:  # A template is a program: it can raise anything.
            raise invalid("messages", f"do not fit the chat template: {error}") from error
        names = frozenset(tool.name for tool in request.tools)
        return text, Reply(self._thinking(text), self._tool_format if tools else None, names)

    def _reserved_name(self, variables: dict[str, Any]) -> str | None:
        return min(self._reserved & variables.keys(), default=None)

    def _thinking(self, prompt: str) -> Thinking:
        if THINK not in self._source and END_THINK not in self._source:
            return Thinking.NEVER
        if prompt.rstrip().endswith(THINK):
            return Thinking.BEGUN
        return Thinking.NEVER if prompt.rstrip().endswith(END_THINK) else Thinking.MAYBE

    def _turns(self, message: Message) -> list[dict[str, Any]]:
        turn = {"content": ""} | {field.name: value for field, value in message.ListFields()}
        if message.role == "developer":
            turn["role"] = "system"
        if not message.tool_calls:
            return [turn]
        if "tool_calls" not in self._source:
            raise invalid("messages", "hold tool calls, which the chat template would drop")
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call.arguments)},
            }
            for call in message.tool_calls
        ]
        # Llama's templates take one call a turn.
        groups = [[call] for call in calls] if self._tool_format is LLAMA else [calls]
        return [turn | {"tool_calls": group} for group in groups]


def _tool_format(source: str) -> ToolFormat | None:
    # Other formats put XML between the same tags.
    if HERMES.opener in source and "<function=" not in source and "<arg_key>" not in source:
        return HERMES
    return LLAMA if '"parameters"' in source and "ipython" in source else None


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": parameters(tool)}
    return {"type": "function", "function": function}


def parameters(tool: Tool) -> dict[str, Any]:
    """The JSON schema of a tool's arguments."""
    schema = json_object("tools", tool.parameters or "{}")
    return schema or {"type": "object", "properties": {}}


def _arguments(text: str) -> dict[str, Any] | str:
    """Templates want an object, but a model's broken call must be able to stay in the history."""
    try:
        return json_object("arguments", text or "{}")
    except ApiError:
        return text
