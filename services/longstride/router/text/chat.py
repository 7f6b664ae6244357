"""Renders a conversation with the model's chat template, and says what its reply may hold.

"Marked" text has a mark before each special token that the template wrote: see control_tokens.py.
"""

import inspect
from functools import partial
from typing import Any

from longstride.errors import SetupError
from longstride.router.errors import json_object, refused, too_long
from longstride.router.formats import registry
from longstride.router.formats.base import ReplyLayout
from longstride.router.formats.registry import FormatChoice
from longstride.router.structured.argument_types import ArgumentTypes
from longstride.router.structured.grammars import callable_tools
from longstride.router.text.control_tokens import ControlTokens, TokenMarker, remove_marks
from longstride.router.text.final_turn import FinalTurn
from longstride.router.text.history import History
from longstride.router.text.probed_template import ProbedTemplate
from longstride.router.text.shipped_templates import suggest_template
from longstride.router.text.template import (
    MAX_RENDER_SECONDS,
    RenderBudget,
    RenderTooLarge,
    RenderTooSlow,
)
from longstride.router.text.thinking import (
    break_markers,
    marker_end_pattern,
    trailing_marker,
)
from longstride.router.text.vocabulary import Vocabulary, check_num_chars, max_chars
from longstride.v1.inference_pb2 import GenerateRequest

_AUTO = FormatChoice()


class ChatTemplate:
    """A model's chat templates, with the format of its replies."""

    def __init__(
        self, tokenizer: Any, default_variables: dict[str, Any], formats: FormatChoice = _AUTO
    ) -> None:
        """`tokenizer` is one of transformers'. A request may override `default_variables`."""
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_names = {"messages", *parameters}
        if name := self._find_reserved_name(default_variables):
            raise SetupError(f"--chat-template-kwargs may not set {name!r}")
        self._control = ControlTokens(tokenizer.backend_tokenizer)
        self._mark_model_text = TokenMarker(self._control.ids.keys() & registry.all_markers())
        defaults = {
            name: self._control.mark(value) if isinstance(value, str) else value
            for name, value in (tokenizer.special_tokens_map | default_variables).items()
        } | {"documents": None, "add_generation_prompt": True}
        sources = tokenizer.chat_template
        sources = sources if isinstance(sources, dict) else {"default": sources}
        source = "".join(sources.values())
        self._tool_format = formats.tool_format(source)
        self._reasoning = formats.reasoning(source)
        self._writes_tool_format = self._tool_format and self._tool_format.detect(source)
        self._make_history = partial(
            History,
            mark_model_text=self._mark_model_text,
            tool_format=self._tool_format,
            reasoning=self._reasoning,
        )
        self._templates = {
            name: ProbedTemplate(sources[name], self._control, defaults, self._make_history)
            for name in sources.keys() & {"default", "tool_use"}
        }
        self._remedy = f"start the server with {suggest_template(tokenizer.get_added_vocab())}"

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
        template = self._select_template(bool(tools))
        needs_tools_text = bool(tools) and self._needs_tools_text(template)
        final_turn = FinalTurn(request, self._reasoning)
        history = self._make_history(final_turn.messages, tools)
        kwargs = request.chat_template_kwargs or "{}"
        variables = json_object("chat_template_kwargs", kwargs, history.long_numbers.add)
        if name := self._find_reserved_name(variables):
            raise refused("chat_template_kwargs", f"may not set {name!r}")
        style, dropped = template.call_style(history.tool_use(), bool(tools))
        if dropped:
            problem = f"hold {dropped}, which the chat template would drop; {self._remedy}"
            raise refused("messages", problem)
        if request.reasoning_effort:
            variables = template.effort_variables(request.reasoning_effort) | variables
        variables |= history.variables(style)
        if style.in_content and self._needs_reasoning_in_content(template, variables, budget):
            variables |= history.variables(style._replace(reasoning_in_content=True))
        if needs_tools_text:
            history.add_tools_text(variables)
        if template.needs_final_user_for_system:
            _keep_system_message(variables["messages"])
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

    def _needs_tools_text(self, template: ProbedTemplate) -> bool:
        """Return whether the format must describe the tools, or refuse them if nothing would."""
        if self._tool_format is None:
            names = ", ".join(registry.format_names())
            problem = f"need a chat template in a known format ({names}); {self._remedy}"
            raise refused("tools", problem)
        if not template.ignores_tools:
            return False
        if not (self._tool_format.tools_text or self._writes_tool_format):
            raise refused("tools", f"would be left out by the chat template; {self._remedy}")
        return bool(self._tool_format.tools_text)

    def _needs_reasoning_in_content(
        self, template: ProbedTemplate, variables: dict[str, Any], budget: RenderBudget
    ) -> bool:
        """Return whether turns of calls would otherwise lack the reasoning that is turned on."""
        if not (self._reasoning and template.reads_reasoning_from_content):
            return False
        prompt = template.run(variables, budget)  # A system message can turn thinking off too.
        return trailing_marker(prompt, self._reasoning) != self._reasoning.end

    def _run_to_reply(
        self,
        template: ProbedTemplate,
        variables: dict[str, Any],
        final_turn: FinalTurn,
        budget: RenderBudget,
    ) -> tuple[str, str]:
        """Return the marked prompt, and the reasoning marker that it leaves in force, if any."""
        marked, reasoning = template.run(variables, budget), self._reasoning
        if final_turn.continues_answer:
            return final_turn.cut_after_answer(marked), ""
        if not reasoning:
            return marked, ""
        # The marker is the template's only if it stays when the caller's strings cannot make one.
        if last_marker := trailing_marker(marked, reasoning):
            harmless = break_markers(variables, marker_end_pattern(reasoning))
            if harmless != variables:
                last_marker = trailing_marker(template.run(harmless, budget), reasoning)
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

    def _select_template(self, has_tools: bool) -> ProbedTemplate:
        """Pick among a tokenizer's named templates as transformers does."""
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise refused("messages", "need a default chat template; see --chat-template")
        return self._templates[name]

    def _find_reserved_name(self, variables: dict[str, Any]) -> str | None:
        return min(self._reserved_names & variables.keys(), default=None)


def _keep_system_message(messages: list[dict[str, Any]]) -> None:
    """Put it before the last question, where Mistral's templates had it when that was asked."""
    questions = [message for message in messages if message["role"] == "user"]
    if questions and messages[0]["role"] == "system" and messages[-1]["role"] != "user":
        questions[-1]["content"] = f"{messages.pop(0)['content']}\n\n{questions[-1]['content']}"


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
