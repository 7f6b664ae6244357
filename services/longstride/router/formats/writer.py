"""Writes the parsed parts of a reply into responses: reasoning, answer text and tool calls."""

from __future__ import annotations

import secrets
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longstride.router.formats.base import ReplyLayout
    from longstride.v1.inference_pb2 import GenerateResponse


class ReplyWriter:
    """Decides, for every format, what counts as a call and where text belongs.

    A format calls `begin_call`, `add_arguments` any number of times, and `end_call`.

    Models sometimes make a call before their reasoning has ended. That call counts, and starts the
    answer. If the model repeats it after the reasoning, the repeat is dropped.
    """

    response: GenerateResponse  # The parser sets this for each piece of the reply.

    def __init__(self, layout: ReplyLayout) -> None:
        self.layout, self.tools = layout, layout.tools
        self.num_calls = 0
        self.in_reasoning = layout.starts_in_reasoning  # The reasoning's end marker is still due.
        self.answer_started = layout.reasoning is None  # The answer's text or a call has begun.
        self.call_has_marker = False  # The parser sets this before the format reads a call.
        self._new_reasoning: list[str] = []
        self._new_text: list[str] = []
        # Text after a call inside the reasoning. It is reasoning if the end marker follows.
        self._undecided_text: list[str] = []
        self._call_name = ""
        self._call_arguments: list[str] = []
        self._calls_in_reasoning: set[tuple[str, str]] = set()  # as (name, arguments)

    @property
    def holds_calls(self) -> bool:
        """Whether a call is sent only once it has ended, because it may be a repeat."""
        return bool(self._calls_in_reasoning) and not self.in_reasoning

    def add_text(self, text: str) -> None:
        """Write text that is no part of a call, as reasoning or as answer."""
        if not self.layout.separates_reasoning:
            self._new_text.append(text)
        elif not self.answer_started:
            self._new_reasoning.append(text)
        else:
            (self._undecided_text if self.in_reasoning else self._new_text).append(text)

    def add_reasoning_markup(self, text: str) -> None:
        """Take a reasoning marker or the space around it, which only unseparated text keeps."""
        if not self.layout.separates_reasoning:
            self._new_text.append(text)

    def begin_call(self, name: str) -> bool:
        """Start a call, or return False if a call of `name` does not count here.

        Without a marker, or inside the reasoning, only a known name tells a call from other text.
        Under a grammar, another name means that the model has spelled the marker to evade it.
        """
        needs_known_name = self.in_reasoning or self.layout.has_grammar
        any_name_counts = self.call_has_marker and not needs_known_name
        if not (name if any_name_counts else name in self.tools):
            return False
        self._call_name, self._call_arguments = name, []
        self.answer_started = True
        if not self.holds_calls:
            self._send_call("")
        return True

    def add_arguments(self, json_text: str) -> None:
        """Append to the JSON text of the current call's arguments."""
        self._call_arguments.append(json_text)
        if json_text and not self.holds_calls:
            parts = self.response.tool_calls
            part = parts[-1] if parts else parts.add(index=self.num_calls - 1)
            part.arguments += json_text

    def end_call(self) -> None:
        arguments = "".join(self._call_arguments)
        if self.in_reasoning:
            self._calls_in_reasoning.add((self._call_name, arguments))
        elif self.holds_calls and (self._call_name, arguments) not in self._calls_in_reasoning:
            self._send_call(arguments)

    def end_reasoning(self) -> None:
        self._new_reasoning += self._undecided_text
        self._undecided_text, self.in_reasoning = [], False

    def flush(self, final: bool) -> None:
        """Move the text that has been written since the last flush into the response."""
        if final:
            self._new_text += self._undecided_text
        if self._new_reasoning:
            self.response.reasoning_content += "".join(self._new_reasoning)
            self._new_reasoning.clear()
        if self._new_text:
            self.response.text += "".join(self._new_text)
            self._new_text.clear()

    def _send_call(self, arguments: str) -> None:
        assert self.layout.tool_format
        call_id = self.layout.tool_format.convert_call_id(f"call_{secrets.token_hex(12)}")
        self.response.tool_calls.add(
            index=self.num_calls, id=call_id, name=self._call_name, arguments=arguments
        )
        self.num_calls += 1
