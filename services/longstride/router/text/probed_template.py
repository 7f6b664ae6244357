"""Runs one of a model's chat templates, and learns from sample conversations what it needs."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from longstride.errors import SetupError
from longstride.router.errors import ApiError, invalid, refused
from longstride.router.text.control_tokens import ControlTokens, remove_marks
from longstride.router.text.history import CallStyle, History, ToolUse
from longstride.router.text.template import (
    MAX_RENDER_SECONDS,
    RenderBudget,
    RenderTooLarge,
    RenderTooSlow,
    Template,
)
from longstride.router.text.thinking import effort_variables, nearest_efforts
from longstride.v1.inference_pb2 import Message, Tool, ToolCall

_QUESTION = Message(role="user", content="Hm.")
_TOOL = Tool(name="sample", description="Hm.")
_PLAIN = CallStyle()


class ProbedTemplate:
    """A template with its default variables. Each question about it is answered only once."""

    def __init__(
        self,
        source: str,
        control: ControlTokens,
        default_variables: dict[str, Any],
        make_history: Callable[[Sequence[Message], Sequence[Tool]], History],
    ) -> None:
        self._default_variables, self._make_history = default_variables, make_history
        try:
            self._template = Template(source, control)
        except TemplateSyntaxError as error:
            raise SetupError(f"chat template, line {error.lineno}: {error.message}") from error
        # Some templates join a token from pieces, as "<|" + role + "|>". Samples show which.
        joined_tokens = set()
        for roles in ("user",), ("system", "user", "assistant", "user"):
            sample = [Message(role=role, content="Hm.") for role in roles]
            joined_tokens |= control.find_unmarked(self._render_sample(sample) or "")
        if joined_tokens:
            self._template = Template(source, control, joined_tokens)
        self.call_style = cache(self._find_call_style)
        self.effort_variables = cache(self._find_effort_variables)

    def run(self, variables: dict[str, Any], budget: RenderBudget) -> str:
        """Render to marked text, and turn the template's failures into errors for the caller."""
        try:
            return self._template.render(self._default_variables | variables, budget)
        except RenderTooLarge:
            raise
        except RenderTooSlow:
            problem = f"may take the chat template at most {MAX_RENDER_SECONDS} s of CPU time"
            raise refused("messages", problem) from None
        except Exception as error:  # A template is a program: it can raise anything.
            problem = "do not fit the chat template"
            cause = remove_marks(str(error))
            raise invalid("messages", f"{problem}: {cause}", reason=problem) from None

    @cached_property
    def ignores_tools(self) -> bool:
        with_tools = self._render_sample([_QUESTION], [_TOOL])
        return with_tools is not None and with_tools == self._render_sample([_QUESTION])

    @cached_property
    def needs_final_user_for_system(self) -> bool:
        """Whether the system message is written only if the last message is the user's."""
        system = Message(role="system", content="sample_system")
        asked = self._render_sample([system, _QUESTION])
        answered = self._render_sample([system, _QUESTION, Message(role="assistant", content="A.")])
        return bool(
            asked and answered and system.content in asked and system.content not in answered
        )

    @cached_property
    def reads_reasoning_from_content(self) -> bool:
        """Whether the reasoning before a call is shown only as a part of the message's content."""
        word, calls = "sample_reasoning", [ToolCall(name=_TOOL.name)]
        turn = Message(role="assistant", reasoning_content=word, tool_calls=calls)

        def is_shown(in_content: bool) -> bool:
            style = CallStyle(in_content=True, reasoning_in_content=in_content)
            return word in (self._render_sample([_QUESTION, turn, _QUESTION], style=style) or "")

        return is_shown(in_content=True) and not is_shown(in_content=False)

    def _find_call_style(self, use: ToolUse | None, has_tools: bool) -> tuple[CallStyle, str]:
        """Return the best style in which the template shows all of such a history.

        If there is none, the second value names what the template drops.
        """
        if use is None:
            return _PLAIN, ""
        tools = [_TOOL] if has_tools else []
        messages, call_words, result_words = use.sample_history()
        dropped = ""
        for style in self._make_history(messages, tools).call_styles():
            if (text := self._render_sample(messages, tools, style)) is None:
                continue  # A template that refuses every style gives the caller its own reason.
            if not all(word in text for word in call_words):
                dropped = dropped or "tool calls"
            elif not all(word in text for word in result_words):
                dropped = "tool results"
            else:
                return style, ""
        return _PLAIN, dropped

    def _find_effort_variables(self, effort: str) -> dict[str, Any]:
        """Return the variables for the level nearest to `effort` that the template takes."""
        for variables in map(effort_variables, nearest_efforts(effort)):
            if self._render_sample([_QUESTION], **variables) is not None:
                return variables
        return effort_variables(effort)

    def _render_sample(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        style: CallStyle = _PLAIN,
        **variables: Any,
    ) -> str | None:
        """Return a sample conversation's marked text, or None if the template refuses it."""
        variables |= self._make_history(messages, tools).variables(style)
        try:
            return self.run(variables, RenderBudget())
        except ApiError:
            return None
