"""The input of APIs whose conversation is a list of blocks: Responses' items and Anthropic's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from longstride.router.api.base import HttpApi
from longstride.router.api.generate_body import GenerateBody
from longstride.router.call import CallSpec
from longstride.router.errors import ApiError
from longstride.router.text.later_system import fit_later_system
from longstride.rpc.conversation import read_content
from longstride.v1.inference_pb2 import GenerateRequest, Message, Tool, ToolCall


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""


class Turns:
    """Gathers blocks into the messages that a chat request would have.

    The blocks of one reply become one message again, so that it renders as the model wrote it.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._after_text = False  # The last block was text.

    def add_text(self, role: str, text: str, joins_text: bool = False) -> None:
        """Add a message. With `joins_text`, it extends the same role's last text.

        The assistant's pieces may part in mid-sentence, as a prefill and its continuation do.
        """
        if self._after_text and joins_text and self._turns[-1].role == role:
            self._turns[-1].texts += "" if role == "assistant" else "\n", text
        elif role == "assistant" and not self._after_text:
            self._reply().texts.append(text)
        else:
            self._turns.append(_Turn(role, [text]))
        self._after_text = True

    def add_reasoning(self, text: str) -> None:
        self._reply().reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._reply().calls.append(ToolCall(id=call_id, name=name, arguments=arguments or "{}"))

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], call_id=call_id))
        self._after_text = False

    def messages(self) -> list[Message]:
        return [
            Message(
                role=turn.role,
                content="".join(turn.texts),
                reasoning_content="".join(turn.reasoning),
                tool_calls=turn.calls,
                tool_call_id=turn.call_id,
            )
            for turn in self._turns
        ]

    def _reply(self) -> _Turn:
        """Return the assistant's turn, for a block that does not end it."""
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        self._after_text = False
        return self._turns[-1]


class TurnsBody(GenerateBody):
    """A body with a conversation, in which `max_tokens` may be more than the context has left."""

    @classmethod
    def parse_for(cls, api: HttpApi, data: bytes) -> Self:
        """Parse a body, check its model, and fit its system messages to that model's template."""
        body, files = cls.parse(data), api.router.files
        api.check_model(body.model)
        if files and files.template:
            fit_later_system(body.request(), files.template)
        return body

    def call_spec(self, **settings: Any) -> CallSpec:
        return super().call_spec(default_max_tokens=self.max_tokens, **settings)

    def _conversation_request(
        self, messages: list[Message], tools: list[Tool], **options: Any
    ) -> GenerateRequest:
        if (self.max_tokens or 0) > 0 and not self.min_tokens:
            options["max_tokens"] = None  # The request's own would have to fit.
        request = self._build_request("", **options)
        request.messages.extend(messages)
        request.tools.extend(tools)
        return request

    def _read_text(self, content: Any, path: str) -> str:
        """Read a string or a list of text parts, as chat completions do."""
        texts, _ = read_content(content, path, self._unknown)
        return "\n".join(texts)


def add_to_description(tool: Tool, text: str) -> None:
    """Show the model what an API says about a tool in a field that no chat template reads."""
    if text:
        tool.description = "\n\n".join(filter(None, (tool.description, text)))


def in_callers_terms(error: ApiError, names: Mapping[str, str]) -> ApiError:
    """Make an error about a field of GenerateRequest name the API's own field, as in `names`."""
    if (param := error.param or "") not in names or error.code == "unsupported_parameter":
        return error  # An unsupported field is the caller's own.
    message = str(error)
    if message.startswith(f"{param} "):
        message = names[param] + message.removeprefix(param)
    return ApiError(error.status, message, names[param], error.code, reason=error.reason)
