"""Renders a conversation with the model's chat template, and says what its reply may hold.

"Marked" text has a mark before each special token that the template wrote: see control_tokens.py.
"""

import inspect
import re
from functools import cache
from typing import Any

from jinja2 import TemplateSyntaxError

from longstride.errors import SetupError
from longstride.router.errors import ApiError, invalid, json_object, refused, too_long
from longstride.router.formats import registry
from longstride.router.formats.base import ReasoningMarkers, ReplyLayout
from longstride.router.structured.argument_types import ArgumentTypes
from longstride.router.text.control_tokens import ControlTokens, TokenMarker, remove_marks
from longstride.router.text.history import CALL_STYLES, CallStyle, History, ToolUse
from longstride.router.text.template import (
    MAX_RENDER_SECONDS,
    RenderBudget,
    RenderTooLarge,
    RenderTooSlow,
    Template,
)
from longstride.router.text.vocabulary import Vocabulary, check_num_chars, max_chars
from longstride.v1.inference_pb2 import GenerateRequest, Message, Tool

_SAMPLE_TOOL = Tool(name="sample", description="Hm.")


class ChatTemplate:
    """A model's chat templates, with the reply format that is detected from their source."""

    def __init__(self, tokenizer: Any, default_variables: dict[str, Any]) -> None:
        """`tokenizer` is one of transformers'. A request may override `default_variables`."""
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_names = {"messages", *parameters}
        if name := self._find_reserved_name(default_variables):
            raise SetupError(f"--chat-template-kwargs may not set {name!r}")
        self._control = ControlTokens(tokenizer.backend_tokenizer)
        self._mark_model_text = TokenMarker(self._control.ids.keys() & registry.all_markers())
        self._default_variables = {
            name: self._control.mark(value) if isinstance(value, str) else value
            for name, value in (tokenizer.special_tokens_map | default_variables).items()
        } | {"documents": None, "add_generation_prompt": True}
        sources = tokenizer.chat_template
        sources = sources if isinstance(sources, dict) else {"default": sources}
        self._templates = {
            name: self._compile(sources[name]) for name in sources.keys() & {"default", "tool_use"}
        }
        source = "".join(sources.values())
        self._tool_format = registry.detect_tool_format(source)
        self._reasoning = registry.detect_reasoning(source)
        self._cached_call_style = cache(self._find_call_style)

    def encode(
        self, request: GenerateRequest, vocabulary: Vocabulary, max_model_len: int
    ) -> tuple[list[int], ReplyLayout]:
        """Return the conversation's token ids, and what its reply may hold."""
        limit = max_chars(max_model_len)
        check_num_chars("prompt", _min_rendered_chars(request), limit, max_model_len)
        try:
            # A template may write a text more than once: in a macro, and where that is called.
            marked, layout = self._render_marked(request, RenderBudget(4 * limit))
        except RenderTooLarge:
            raise too_long("prompt", f"has more than {limit} characters", max_model_len) from None
        return self._control.encode(marked, vocabulary, max_model_len), layout

    def render(self, request: GenerateRequest) -> tuple[str, ReplyLayout]:
        """Return the conversation as text, where a caller's special tokens look like real ones."""
        marked, layout = self._render_marked(request, RenderBudget())
        return remove_marks(marked), layout

    def _render_marked(
        self, request: GenerateRequest, budget: RenderBudget
    ) -> tuple[str, ReplyLayout]:
        tools = [] if request.tool_choice == "none" else request.tools
        if tools and self._tool_format is None:
            names = ", ".join(registry.format_names())
            problem = f"need a chat template in a known format ({names}); see --chat-template"
            raise refused("tools", problem)
        template = self._select_template(bool(tools))
        history = History(request.messages, tools, self._mark_model_text)
        kwargs = request.chat_template_kwargs or "{}"
        variables = json_object("chat_template_kwargs", kwargs, history.long_numbers.add)
        if name := self._find_reserved_name(variables):
            raise refused("chat_template_kwargs", f"may not set {name!r}")
        style, dropped = self._cached_call_style(history.tool_use(), bool(tools))
        if dropped:
            problem = f"hold {dropped}, which the chat template would drop; see --chat-template"
            raise refused("messages", problem)
        variables |= history.variables(style)
        marked = self._run(template, variables, budget)
        reasoning = self._reasoning
        last_marker = _trailing_marker(marked, reasoning) if reasoning else ""
        # The marker is the template's only if it stays when the caller's strings cannot make one.
        if reasoning and last_marker:
            harmless = _break_markers(variables, _marker_end_pattern(reasoning))
            if harmless != variables:
                last_marker = _trailing_marker(self._run(template, harmless, budget), reasoning)
        layout = ReplyLayout(
            reasoning=None if reasoning and last_marker == reasoning.end else reasoning,
            starts_in_reasoning=reasoning is not None and last_marker == reasoning.start,
            tool_format=self._tool_format if tools else None,
            tools={tool.name: tool for tool in tools},
            argument_types=self._argument_types(variables["tools"] or [], budget),
        )
        return history.long_numbers.restore(marked), layout

    def _argument_types(
        self, tools: list[dict[str, Any]], budget: RenderBudget
    ) -> dict[str, ArgumentTypes | None]:
        if not self._tool_format:
            return {}
        read, functions = self._tool_format.argument_types, (tool["function"] for tool in tools)
        try:
            return {each["name"]: read(each["parameters"], budget.check_time) for each in functions}
        except RenderTooSlow:
            problem = f"may take at most {MAX_RENDER_SECONDS} s of CPU time to read"
            raise refused("tools", problem) from None

    def _select_template(self, has_tools: bool) -> Template:
        """Pick among a tokenizer's named templates as transformers does."""
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise refused("messages", "need a default chat template; see --chat-template")
        return self._templates[name]

    def _run(self, template: Template, variables: dict[str, Any], budget: RenderBudget) -> str:
        """Render to marked text, and turn the template's failures into errors for the caller."""
        try:
            return template.render(self._default_variables | variables, budget)
        except RenderTooLarge:
            raise
        except RenderTooSlow:
            problem = f"may take the chat template at most {MAX_RENDER_SECONDS} s of CPU time"
            raise refused("messages", problem) from None
        except Exception as error:  # A template is a program: it can raise anything.
            problem = "do not fit the chat template"
            cause = remove_marks(str(error))
            raise invalid("messages", f"{problem}: {cause}", reason=problem) from None

    def _render_sample(
        self, template: Template, messages: list[Message], tools: list[Tool], style: CallStyle
    ) -> str | None:
        """Return a sample conversation's marked text, or None if the template refuses it."""
        variables = History(messages, tools, self._mark_model_text).variables(style)
        try:
            return self._run(template, variables, RenderBudget())
        except ApiError:
            return None

    def _compile(self, source: str) -> Template:
        try:
            template = Template(source, self._control)
        except TemplateSyntaxError as error:
            raise SetupError(f"chat template, line {error.lineno}: {error.message}") from error
        # Some templates join a token from pieces, as "<|" + role + "|>". Samples show which.
        joined_tokens = set()
        for roles in ("user",), ("system", "user", "assistant", "user"):
            sample = [Message(role=role, content="Hm.") for role in roles]
            marked = self._render_sample(template, sample, [], CallStyle()) or ""
            joined_tokens |= self._control.find_unmarked(marked)
        return Template(source, self._control, joined_tokens) if joined_tokens else template

    def _find_call_style(self, use: ToolUse | None, has_tools: bool) -> tuple[CallStyle, str]:
        """Return the plainest style in which the template shows all of such a history.

        If there is none, the second value names what the template drops.
        """
        if use is None:
            return CallStyle(), ""
        template, tools = self._select_template(has_tools), [_SAMPLE_TOOL] if has_tools else []
        messages, call_words, result_words = use.sample_history()
        dropped = ""
        for style in CALL_STYLES:
            if (text := self._render_sample(template, messages, tools, style)) is None:
                continue  # A template that refuses every style gives the caller its own reason.
            if not all(word in text for word in call_words):
                dropped = dropped or "tool calls"
            elif not all(word in text for word in result_words):
                dropped = "tool results"
            else:
                return style, ""
        return CallStyle(), dropped

    def _find_reserved_name(self, variables: dict[str, Any]) -> str | None:
        return min(self._reserved_names & variables.keys(), default=None)


def _min_rendered_chars(request: GenerateRequest) -> int:
    """Count the characters that any template would write. Many drop earlier reasoning."""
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


def _trailing_marker(prompt: str, markers: ReasoningMarkers) -> str:
    """Return the reasoning marker with which the prompt ends, or an empty string."""
    return next(filter(prompt.rstrip().endswith, (markers.end, markers.start)), "")


@cache
def _marker_end_pattern(markers: ReasoningMarkers) -> re.Pattern[str]:
    """Match a character that could close a marker, such as the bracket of "<word>".

    That is one after the marker's word, or one at the end of a string, which a template may join
    to another.
    """
    tails = {re.findall(r"\w*\W+", marker)[-1] for marker in (markers.start, markers.end)}
    options = (rf"{re.escape(tail[-1])}(?:(?<={re.escape(tail)})|(?=\s*\Z))" for tail in tails)
    return re.compile("|".join(options))


def _break_markers(value: Any, marker_end: re.Pattern[str]) -> Any:
    """Return a copy of `value` in which no string can complete a reasoning marker."""
    if isinstance(value, dict):
        return type(value)({key: _break_markers(item, marker_end) for key, item in value.items()})
    if isinstance(value, list):
        return [_break_markers(item, marker_end) for item in value]
    return marker_end.sub(")", value) if isinstance(value, str) else value
