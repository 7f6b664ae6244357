"""Decides where a prompt ends: after its last turn, at a new one's start, or inside the last."""

import secrets
from collections.abc import Sequence
from copy import copy

from longstride.router.errors import refused
from longstride.router.formats.base import ReasoningMarkers
from longstride.v1.inference_pb2 import GenerateRequest, Message

_FIELD = "continue_final_message"
# Stands for the rest of an answer. Its last character shows whether the template trims the answer.
_PLACEHOLDER = f"{secrets.token_hex(12)} "


class FinalTurn:
    """The messages that the template gets, and what the last one leaves for the model to finish.

    The template writes an unfinished answer, and is cut off there. Unfinished reasoning goes after
    the generation prompt instead, since templates close the reasoning of a message or drop it.
    """

    def __init__(self, request: GenerateRequest, markers: ReasoningMarkers | None) -> None:
        self.messages: Sequence[Message] = request.messages
        self.add_generation_prompt = request.add_generation_prompt or not request.HasField(
            "add_generation_prompt"
        )
        self.continues_answer = False
        self.open_reasoning = ""  # from its start marker on
        if request.continue_final_message:
            self._continue(request, markers)

    def cut_after_answer(self, prompt: str) -> str:
        """Drop what the template wrote after the unfinished answer, as transformers does."""
        before, found, after = prompt.rpartition(_PLACEHOLDER.rstrip())
        if not found:
            raise refused(_FIELD, "needs a chat template that writes the last message's content")
        return before if after.startswith(" ") else before.rstrip()

    def _continue(self, request: GenerateRequest, markers: ReasoningMarkers | None) -> None:
        *earlier, last = request.messages
        if request.add_generation_prompt:
            raise refused(_FIELD, "cannot be used with add_generation_prompt, which opens a turn")
        if last.role != "assistant":
            raise refused(_FIELD, "needs the last message's role to be 'assistant'", last.role)
        if last.tool_calls:
            raise refused(_FIELD, "cannot continue a message that has tool calls")
        self.messages, self.add_generation_prompt = earlier, True
        content = last.content.lstrip()
        if markers and content.startswith(markers.start) and markers.end not in content:
            self.open_reasoning = content
        elif last.content:
            unfinished = copy(last)
            unfinished.content += _PLACEHOLDER
            self.messages = [*earlier, unfinished]
            self.add_generation_prompt, self.continues_answer = False, True
        elif last.reasoning_content:
            if not markers:
                raise refused(_FIELD, "cannot continue reasoning, since this model does not reason")
            self.open_reasoning = markers.start + markers.padding + last.reasoning_content
