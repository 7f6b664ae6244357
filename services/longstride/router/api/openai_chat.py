"""OpenAI's chat completions: `POST /v1/chat/completions`."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from longstride.config import MAX_LOGPROBS
from longstride.router.api.base import Json, PostRoute
from longstride.router.api.json_body import JsonObject, Number
from longstride.router.api.openai_base import (
    LogprobLists,
    OpenAiApi,
    OpenAiBody,
    OpenAiWriter,
    token_text,
)
from longstride.router.call import CallSpec
from longstride.router.errors import refused, unsupported
from longstride.router.jobs import PreparedPrompt
from longstride.router.limits import MAX_ENTRIES
from longstride.rpc.conversation import read_messages, read_tool, read_tools
from longstride.v1.inference_pb2 import GenerateRequest, GenerateResponse, Logprob, ToolCall


class ChatApi(OpenAiApi):
    def routes(self) -> list[PostRoute]:
        return [PostRoute("/v1/chat/completions", self._parse)]

    def _parse(self, data: bytes) -> tuple[CallSpec, "ChatWriter"]:
        body = ChatBody.parse(data)
        self.check_model(body.model)
        return body.call_spec(num_choices=body.n), ChatWriter(body, self.model_name)


class _AllowedTools(JsonObject):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Any] = Field(min_length=1, max_length=MAX_ENTRIES["allowed_tools"])


class _Reasoning(JsonObject):
    """Another spelling of `reasoning_effort`, which clients of gateways send."""

    effort: str | None = None
    enabled: bool | None = None

    def as_effort(self) -> str | None:
        if self.enabled is None:
            return self.effort
        return (self.effort or "medium") if self.enabled else "none"


class ChatBody(OpenAiBody):
    messages: list[Any] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Number[int] = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    separate_reasoning: bool | None = None
    include_reasoning: bool = True
    verbosity: Literal["low", "medium", "high"] | None = None

    def _translate(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise refused("top_logprobs", "needs logprobs to be true")
        if self.echo:
            raise unsupported("echo")
        if self.verbosity:
            self.chat_template_kwargs = {"verbosity": self.verbosity} | (
                self.chat_template_kwargs or {}
            )
        request = self._build_request(
            "",
            logprobs=self.top_logprobs if self.logprobs else None,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort or self.reasoning.as_effort(),
            separate_reasoning=self.separate_reasoning,
            **self._read_tool_choice(),
        )
        request.tools.extend(read_tools(self.tools, "tools", self._unknown))
        request.messages.extend(read_messages(self.messages, self._unknown))
        return request

    def _read_tool_choice(self) -> dict[str, Any]:
        """Return the options of GenerateRequest that `tool_choice` stands for."""
        choice = self.tool_choice
        if isinstance(choice, str):
            return {"tool_choice": choice}
        if not (isinstance(choice, dict) and choice.get("type") == "allowed_tools"):
            return {"required_tool": read_tool(choice, "tool_choice", self._unknown).name}
        path = "tool_choice.allowed_tools"
        allowed = _AllowedTools.from_fields(choice.get("allowed_tools"), path)
        tools = read_tools(allowed.tools, f"{path}.tools", self._unknown)
        return {"tool_choice": allowed.mode, "allowed_tools": [tool.name for tool in tools]}


class ChatWriter(OpenAiWriter):
    prompt_in_choices = False

    def __init__(self, body: ChatBody, model_name: str) -> None:
        object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, model_name, "chatcmpl", object_name)
        self._body = body

    async def make_choices(self, prompts: Sequence[PreparedPrompt]) -> list["ChatChoice"]:
        return [ChatChoice(self._body) for _ in range(self._body.n)]

    def opening_events(self) -> bytes:
        """Open each choice with an empty delta, in order, as OpenAI's client needs."""
        return b"".join(self.events(index, GenerateResponse()) for index in range(self._body.n))


class ChatChoice:
    """Writes one choice of a chat completion, as one message or as a stream of deltas."""

    def __init__(self, body: ChatBody) -> None:
        self._body = body
        self._role_sent = False

    def content(self, response: GenerateResponse) -> Json:
        message: Json = {"content": response.text}
        if not self._role_sent:
            message["role"], self._role_sent = "assistant", True
        if response.reasoning_content and self._body.include_reasoning:
            message["reasoning_content"] = response.reasoning_content
        if response.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in response.tool_calls]
        if not response.text and (response.tool_calls or response.reasoning_content):
            message["content"] = None
        return {"delta" if self._body.stream else "message": message}

    def logprobs(self, response: GenerateResponse) -> LogprobLists | None:
        if not self._body.logprobs:
            return None
        return {"content": [_logprob_with_top(entry) for entry in response.logprobs]}

    def _tool_call(self, call: ToolCall) -> Json:
        part: Json = {"index": call.index} if self._body.stream else {}
        part["function"] = {"arguments": call.arguments}
        if call.id:  # Only a call's first part has its id and name.
            part |= {"id": call.id, "type": "function"}
            part["function"]["name"] = call.name
        return part


def _logprob(entry: Logprob) -> Json:
    return {"token": token_text(entry), "logprob": entry.logprob, "bytes": list(entry.token)}


def _logprob_with_top(entry: Logprob) -> Json:
    return _logprob(entry) | {"top_logprobs": [_logprob(top) for top in entry.top]}
