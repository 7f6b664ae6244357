"""Renders conversations, and tells from a chat template how its model reasons and calls tools."""

import inspect
import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any

from jinja2 import TemplateSyntaxError

from longstride.errors import SetupError
from longstride.router.errors import ApiError, invalid, json_object, refused, too_long
from longstride.router.text.control_tokens import ControlTokens, Marker, unmarked
from longstride.router.text.history import STYLES, History, Style, ToolUse
from longstride.router.text.template import RENDER_SECONDS, Budget, Template, TooLarge, TooSlow
from longstride.router.text.vocabulary import Vocabulary, check_chars, max_chars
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
# What the reply parser reads. The model gets these back as it wrote them, special or not.
MARKERS = (THINK, END_THINK, HERMES.opener, HERMES.closer)
# A bracket in a caller's string that could be the last of <think> or </think>.
_TAG_END = re.compile(r">(?:(?<=think>)|(?=\s*\Z))")
_SAMPLE_TOOL = Tool(name="sample", description="Hm.")


@dataclass(frozen=True)
class Reply:
    """What a reply may hold besides text."""

    thinking: Thinking = Thinking.NEVER
    tool_format: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        """`tokenizer` is transformers', and `variables` are the defaults for every request."""
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        if name := self._reserved_name(variables):
            raise SetupError(f"--chat-template-kwargs may not set {name!r}")
        self._control = ControlTokens(tokenizer.backend_tokenizer)
        self._mark_markers = Marker(self._control.ids.keys() & MARKERS)
        self._variables = {
            name: self._control.mark(value) if isinstance(value, str) else value
            for name, value in (tokenizer.special_tokens_map | variables).items()
        } | {"documents": None, "add_generation_prompt": True}
        named = tokenizer.chat_template
        named = named if isinstance(named, dict) else {"default": named}
        self._templates = {
            name: self._compile(named[name]) for name in named.keys() & {"default", "tool_use"}
        }
        source = "".join(named.values())
        self._tool_format = _tool_format(source)
        self._reasons = THINK in source or END_THINK in source
        self._style = cache(self._find_style)

    def encode(
        self, request: GenerateRequest, vocabulary: Vocabulary, context: int
    ) -> tuple[list[int], Reply]:
        """The conversation's token ids, and what its reply may hold."""
        most = max_chars(context)
        check_chars("prompt", _least_length(request), most, context)
        try:
            # A template may write a text more than once: in a macro, and where that is called.
            marked, reply = self._render(request, Budget(4 * most))
        except TooLarge:
            raise too_long("prompt", f"has more than {most} characters", context) from None
        return self._control.encode(marked, vocabulary, context), reply

    def render(self, request: GenerateRequest) -> tuple[str, Reply]:
        """The conversation as text, which no longer tells the template's tokens from a caller's."""
        marked, reply = self._render(request, Budget())
        return unmarked(marked), reply

    def _render(self, request: GenerateRequest, budget: Budget) -> tuple[str, Reply]:
        tools = [] if request.tool_choice == "none" else request.tools
        if tools and self._tool_format is None:
            problem = "need a chat template in the Hermes or Llama 3 format; see --chat-template"
            raise refused("tools", problem)
        template = self._template(bool(tools))
        history = History(request.messages, tools, self._mark_markers)
        kwargs = request.chat_template_kwargs or "{}"
        given = json_object("chat_template_kwargs", kwargs, history.numbers.add)
        if name := self._reserved_name(given):
            raise refused("chat_template_kwargs", f"may not set {name!r}")
        style, dropped = self._style(history.tool_use(), bool(tools))
        if dropped:
            problem = f"hold {dropped}, which the chat template would drop; see --chat-template"
            raise refused("messages", problem)
        given |= history.variables(style)
        marked = self._run(template, given, budget)
        thinking = self._thinking(marked)
        # The last tag counts only if it is still there once the caller's strings cannot end one.
        tagged = self._reasons and thinking is not Thinking.MAYBE
        if tagged and (tagless := _without_tag_ends(given)) != given:
            thinking = self._thinking(self._run(template, tagless, budget))
        names = frozenset(tool.name for tool in request.tools)
        reply = Reply(thinking, self._tool_format if tools else None, names)
        return history.numbers.restore(marked), reply

    def _template(self, with_tools: bool) -> Template:
        """Picks among a tokenizer's named templates as transformers does."""
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise refused("messages", "need a default chat template; see --chat-template")
        return self._templates[name]

    def _run(self, template: Template, given: dict[str, Any], budget: Budget) -> str:
        try:
            return template.render(self._variables | given, budget)
        except TooLarge:
            raise
        except TooSlow:
            problem = f"may take the chat template at most {RENDER_SECONDS} s of CPU time"
            raise refused("messages", problem) from None
        except Exception as error:  # A template is a program: it can raise anything.
            problem = "do not fit the chat template"
            cause = unmarked(str(error))
            raise invalid("messages", f"{problem}: {cause}", reason=problem) from None

    def _try(
        self, template: Template, messages: list[Message], tools: list[Tool], style: Style
    ) -> str | None:
        """A sample's marked text, or None if the template refuses it."""
        given = History(messages, tools, self._mark_markers).variables(style)
        try:
            return self._run(template, given, Budget())
        except ApiError:
            return None

    def _compile(self, source: str) -> Template:
        """Some templates join a token from pieces, as "<|" + role + "|>". A sample shows which."""
        try:
            template = Template(source, self._control)
        except TemplateSyntaxError as error:
            raise SetupError(f"chat template, line {error.lineno}: {error.message}") from error
        assembled = set()
        for roles in ("user",), ("system", "user", "assistant", "user"):
            sample = [Message(role=role, content="Hm.") for role in roles]
            assembled |= self._control.without_mark(self._try(template, sample, [], Style()) or "")
        return Template(source, self._control, assembled) if assembled else template

    def _find_style(self, use: ToolUse | None, with_tools: bool) -> tuple[Style, str]:
        """The plainest style in which the template shows such a history, or else what it drops."""
        if use is None:
            return Style(), ""
        template, tools = self._template(with_tools), [_SAMPLE_TOOL] if with_tools else []
        messages, calls, results = use.sample()
        dropped = ""
        for style in STYLES:
            if (text := self._try(template, messages, tools, style)) is None:
                continue  # A template that refuses every style gives the caller its own reason.
            if not all(word in text for word in calls):
                dropped = dropped or "tool calls"
            elif not all(word in text for word in results):
                dropped = "tool results"
            else:
                return style, ""
        return Style(), dropped

    def _reserved_name(self, variables: dict[str, Any]) -> str | None:
        return min(self._reserved & variables.keys(), default=None)

    def _thinking(self, prompt: str) -> Thinking:
        prompt = prompt.rstrip()
        if not self._reasons or prompt.endswith(END_THINK):
            return Thinking.NEVER
        return Thinking.BEGUN if prompt.endswith(THINK) else Thinking.MAYBE


def _least_length(request: GenerateRequest) -> int:
    """The characters that any template would write. Many drop the reasoning of past turns."""
    length, longest = len(request.chat_template_kwargs), 0
    for message in request.messages:
        if message.role == "assistant":
            longest = max(longest, len(message.content), len(message.reasoning_content))
            length += sum(len(call.name) + len(call.arguments) for call in message.tool_calls)
        else:
            length += len(message.content)
    if request.tool_choice != "none":
        length += sum(len(tool.description) + len(tool.parameters) for tool in request.tools)
    return max(length, longest)


def _without_tag_ends(value: Any) -> Any:
    if isinstance(value, dict):
        return type(value)({key: _without_tag_ends(item) for key, item in value.items()})
    if isinstance(value, list):
        return list(map(_without_tag_ends, value))
    return _TAG_END.sub(")", value) if isinstance(value, str) else value


def _tool_format(source: str) -> ToolFormat | None:
    # Other formats put XML between the same tags.
    if HERMES.opener in source and "<function=" not in source and "<arg_key>" not in source:
        return HERMES
    return LLAMA if '"parameters"' in source and "ipython" in source else None
