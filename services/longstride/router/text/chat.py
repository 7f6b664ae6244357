"""Renders a conversation with the model's chat template, and says what its reply may hold.

"Marked" text has a mark before each special token that the template wrote: see control_tokens.py.
"""

import inspect
from functools import cache
from typing import Any

from jinja2 import TemplateSyntaxError

from longstride.errors import SetupError
from longstride.router.errors import ApiError, invalid, json_object, refused, too_long
from longstride.router.formats import registry
from longstride.router.formats.base import ReplyLayout
from longstride.router.structured.argument_types import ArgumentTypes
from longstride.router.structured.grammars import callable_tools
from longstride.router.text.control_tokens import ControlTokens, TokenMarker, remove_marks
from longstride.router.text.final_turn import FinalTurn
from longstride.router.text.history import CALL_STYLES, CallStyle, History, ToolUse
from longstride.router.text.template import (
    MAX_RENDER_SECONDS,
    RenderBudget,
    RenderTooLarge,
    RenderTooSlow,
    Template,
)
from longstride.router.text.thinking import (
    break_markers,
    effort_variables,
    marker_end_pattern,
    nearest_efforts,
    trailing_marker,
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
        self._cached_effort = cache(self._find_effort)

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
        ids = self._control.encode(marked, vocabulary, max_model_len)
        return self._control.add_special_tokens(ids) if request.add_special_tokens else ids, layout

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
        final_turn = FinalTurn(request, self._reasoning)
        history = History(final_turn.messages, tools, self._mark_model_text)
        kwargs = request.chat_template_kwargs or "{}"
        variables = json_object("chat_template_kwargs", kwargs, history.long_numbers.add)
        if name := self._find_reserved_name(variables):
            raise refused("chat_template_kwargs", f"may not set {name!r}")
        style, dropped = self._cached_call_style(history.tool_use(), bool(tools))
        if dropped:
            problem = f"hold {dropped}, which the chat template would drop; see --chat-template"
            raise refused("messages", problem)
        if request.reasoning_effort:
            variables = self._cached_effort(request.reasoning_effort, template) | variables
        variables |= history.variables(style)
        variables["add_generation_prompt"] = final_turn.add_generation_prompt
        marked, last_marker = self._run_to_reply(template, variables, final_turn, budget)
        reasoning = self._reasoning
        may_reason = reasoning and last_marker != reasoning.end and not final_turn.continues_answer
        layout = ReplyLayout(
            reasoning=reasoning if may_reason else None,
            starts_in_reasoning=reasoning is not None and last_marker == reasoning.start,
            tool_format=self._tool_format if tools else None,
            tools={tool.name: tool for tool in callable_tools(request)},
            argument_types=self._argument_types(variables["tools"] or [], budget),
            continues_reasoning=bool(final_turn.open_reasoning),
            separates_reasoning=request.separate_reasoning
            or not request.HasField("separate_reasoning"),
        )
        return history.long_numbers.restore(marked), layout

    def _run_to_reply(
        self,
        template: Template,
        variables: dict[str, Any],
        final_turn: FinalTurn,
        budget: RenderBudget,
    ) -> tuple[str, str]:
        """Return the marked prompt, and the reasoning marker that it leaves in force, if any."""
        marked, reasoning = self._run(template, variables, budget), self._reasoning
        if final_turn.continues_answer:
            return final_turn.cut_after_answer(marked), ""
        if not reasoning:
            return marked, ""
        # The marker is the template's only if it stays when the caller's strings cannot make one.
        if last_marker := trailing_marker(marked, reasoning):
            harmless = break_markers(variables, marker_end_pattern(reasoning))
            if harmless != variables:
                last_marker = trailing_marker(self._run(template, harmless, budget), reasoning)
        if not (text := final_turn.open_reasoning):
            return marked, last_marker
        if last_marker == reasoning.end:
            raise refused("continue_final_message", "cannot continue reasoning with thinking off")
        if last_marker:
            text = text.removeprefix(reasoning.start).lstrip("\n")
        return marked + self._mark_model_text(text), reasoning.start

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
        self,
        template: Template,
        messages: list[Message],
        tools: list[Tool],
        style: CallStyle,
        **variables: Any,
    ) -> str | None:
        """Return a sample conversation's marked text, or None if the template refuses it."""
        variables |= History(messages, tools, self._mark_model_text).variables(style)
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

    def _find_effort(self, effort: str, template: Template) -> dict[str, Any]:
        """Return the variables for the level nearest to `effort` that the template takes."""
        sample = [Message(role="user", content="Hm.")]
        for variables in map(effort_variables, nearest_efforts(effort)):
            if self._render_sample(template, sample, [], CallStyle(), **variables) is not None:
                return variables
        return effort_variables(effort)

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
