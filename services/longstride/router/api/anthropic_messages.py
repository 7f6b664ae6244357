"""Anthropic's Messages API: `POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, ClassVar, Literal

from pydantic import Field

from longstride.router.api.base import HttpApi, Json, PostRoute, PromptWriter
from longstride.router.api.blocks import (
    Block,
    BlockWriter,
    encode_json,
    json_list,
    json_with,
    named_event,
)
from longstride.router.api.json_body import JsonObject
from longstride.router.api.turns import Turns, TurnsBody, add_to_description, in_callers_terms
from longstride.router.call import CallSpec
from longstride.router.errors import CONTEXT_EXCEEDED, ApiError, refused, unsupported
from longstride.router.jobs import PreparedPrompt
from longstride.router.limits import MAX_ENTRIES
from longstride.rpc import json_text
from longstride.rpc.conversation import Fields, as_json
from longstride.v1.inference_pb2 import GenerateRequest, Message, Tool

_FIELD_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "json_schema": "output_config.format.schema",
    "reasoning_effort": "output_config.effort",
    "continue_final_message": "the final assistant message",
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_RUN_TOOLS = "run tools in the client, and describe them in `tools`"
# What to do instead of setting each field that needs Anthropic's servers.
_HOSTED_FIELDS = {
    "thread": "this server stores nothing, so send the whole conversation in `messages`",
    "compaction": "ask the model for a summary in an ordinary message",
    "mcp_servers": _RUN_TOOLS,
    "container": _RUN_TOOLS,
}
# With these details in the refusal of a `thread`, Anthropic's SDK goes on without one.
_NO_THREADS = {"error_code": "thread_unsupported_request"}
# The role of the messages in which each kind of block but text may be.
_BLOCK_ROLES = {
    "tool_result": "user",
    **dict.fromkeys(("tool_use", "thinking", "redacted_thinking"), "assistant"),
}
# Claude Code's first system block. It differs between requests, so no prefix would be cached.
_BILLING_HEADER = "x-anthropic-billing-header:"
# Clients drop a thinking block that has no signature. Ours is never checked.
_SIGNATURE = "longstride"
_DELTA_NAMES = {
    "reasoning": (b"thinking_delta", b"thinking"),
    "text": (b"text_delta", b"text"),
    "call": (b"input_json_delta", b"partial_json"),
}
_DELTA_EVENT = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%b}}\n\n'
)


class MessagesApi(HttpApi):
    def routes(self) -> list[PostRoute]:
        return [
            PostRoute("/v1/messages", self._parse),
            PostRoute("/v1/messages/count_tokens", self._parse_count),
        ]

    def authorization(self, headers: Mapping[str, str]) -> str:
        """Prefer Bearer: with a token, clients may also send a key that is meant for Anthropic."""
        key = headers.get("x-api-key")
        return headers.get("Authorization") or (f"Bearer {key}" if key else "")

    def error_body(self, error: ApiError) -> Json:
        return {"type": "error", "error": _error_details(error)}

    def _parse(self, data: bytes) -> tuple[CallSpec, "MessagesWriter"]:
        body = MessagesBody.parse_for(self, data)
        return body.call_spec(), MessagesWriter(self.model_name, body.max_tokens)

    def _parse_count(self, data: bytes) -> tuple[CallSpec, "CountWriter"]:
        body = MessagesBody.parse_for(self, data)
        body.stream = False
        return body.call_spec(num_choices=0), CountWriter()


class _Thinking(JsonObject):
    """`budget_tokens` and `display` are not followed, so they are reported as unknown fields."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _Format(JsonObject):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputConfig(JsonObject):
    effort: str | None = None
    format: _Format | None = None


class _ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesBody(TurnsBody):
    fields_without_effect = (
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo"),
        *("anthropic_version", "anthropic_beta", "betas"),
    )
    neutral_values: ClassVar = {"n": (1,), "response_format": ()}
    large_fields = ("messages", "system", "tools", "output_config", "output_format")

    messages: list[Any] = Field(min_length=1)
    system: Any = None
    stop_sequences: list[str] = Field([], max_length=MAX_ENTRIES["stop"], fail_fast=True)
    tools: list[Any] = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # The older place of `output_config.format`.
    thread: Any = None
    compaction: Any = None
    mcp_servers: Any = None
    container: Any = None

    def _translate(self) -> GenerateRequest:
        for name, advice in _HOSTED_FIELDS.items():
            if getattr(self, name):
                raise unsupported(name, advice)
        turns = Turns()
        if system := self._read_system():
            turns.add_text("system", system)
        roles = [
            message.get("role") if isinstance(message, dict) else None for message in self.messages
        ]
        last_question = max((i for i, role in enumerate(roles) if role == "user"), default=0)
        for index, message in enumerate(self.messages):
            self._read_message(message, f"messages.{index}", turns, index < last_question)
        messages = turns.messages()
        if messages and messages[-1] == Message(role="assistant"):  # An empty prefill.
            del messages[-1]
        if not messages:
            raise refused("messages", "must have some content")
        ends_with_reply = messages[-1].role == "assistant"
        if ends_with_reply and roles[-1] == "user":  # The earlier reply would pass for a prefill.
            raise refused(f"messages.{last_question}.content", "must not be empty")
        choice, wanted = self.tool_choice, self.output_config.format or self.output_format
        return self._conversation_request(
            messages,
            [self._read_tool(tool, f"tools.{index}") for index, tool in enumerate(self.tools)],
            stop=self.stop_sequences or self.stop,
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            json_schema=wanted and wanted.schema_,
            continue_final_message=ends_with_reply and not messages[-1].tool_calls,
            reasoning_effort=self._effort(),
        )

    def _effort(self) -> str | None:
        """Without `thinking` or an effort, the template decides whether the model thinks."""
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "high"

    def _read_system(self) -> str:
        text = self._read_text(self.system, "system")
        return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text

    def _read_message(self, value: Any, path: str, turns: Turns, user_follows: bool) -> None:
        """Add a message's blocks. As at Anthropic, messages of one role in a row are one turn."""
        message = Fields(value, path, self._unknown)
        if (role := message.text("role", required=True)) not in ("user", "assistant", "system"):
            raise refused(f"{path}.role", "must be user, assistant or system", role)
        content = message.take("content", (str, list), "a string or a list of blocks")
        if role == "system":
            if message.text("clear_at") == "next_user_message" and user_follows:
                content = []
            if config := message.take("output_config"):
                effort = _OutputConfig.from_fields(config, path, "output_config").effort
                self.output_config.effort = effort or self.output_config.effort
                content = content or []
        if content is None:
            raise refused(f"{path}.content", "is required")
        if isinstance(content, str):
            turns.add_text(role, content, joins_text=True)
        else:
            for index, block in enumerate(content):
                self._read_block(block, f"{path}.content.{index}", role, turns)
        message.report_unread("tool_calls")

    def _read_block(self, value: Any, path: str, role: str, turns: Turns) -> None:
        block = Fields(value, path, self._unknown)
        block.reject_media()
        kind = block.text("type", required=True)
        if _BLOCK_ROLES.get(kind, role) != role:
            raise refused(path, f"is a {kind} block, which needs the role {_BLOCK_ROLES[kind]}")
        if kind == "text":
            turns.add_text(role, block.text("text", required=True), joins_text=True)
        elif kind == "thinking":
            turns.add_reasoning(block.text("thinking"))
        elif kind == "redacted_thinking":
            block.take("data")  # Only Anthropic can read it.
        elif kind == "tool_use":
            block.take("caller")
            call_id, name = block.text("id", required=True), block.text("name", required=True)
            turns.add_call(call_id, name, block.json("input"))
        elif kind == "tool_result":
            text = self._read_result(block.take("content"), f"{path}.content")
            if (status := block.text("status")) not in ("", "completed", "failed"):
                raise unsupported(f"{path}.status", "send a call's result once the call has ended")
            if block.take("is_error", bool, "true or false") or status == "failed":
                text = f"Error: {text}"  # No chat template has a flag for it.
            turns.add_result(block.text("tool_use_id", required=True), text)
        else:
            advice = "send text, thinking, tool_use and tool_result blocks, and documents as text"
            raise unsupported(f"{path}.type", advice)
        block.report_unread()

    def _read_result(self, content: Any, path: str) -> str:
        if isinstance(content, list):
            content = [_reference_as_text(block) for block in content]
        return self._read_text(content, path)

    def _read_tool(self, value: Any, path: str) -> Tool:
        fields = Fields(value, path, self._unknown)
        if fields.text("type") not in ("", "custom"):
            advice = "this server has no built-in tools, so send a name and an input_schema"
            raise unsupported(f"{path}.type", f"{advice}, and run the tool in the client")
        fields.take("eager_input_streaming")  # Arguments always stream.
        tool = Tool(
            name=fields.text("name", required=True),
            description=fields.take("description", str, "a string"),
            parameters=fields.json("input_schema"),
            strict=fields.take("strict", bool, "true or false"),
        )
        if examples := fields.take("input_examples", list, "a list"):
            add_to_description(tool, f"Examples of arguments: {as_json(examples)}")
        fields.report_unread("parameters")
        return tool


def _reference_as_text(block: Any) -> Any:
    """A client's tool search finds tools by reference. The prompt lists even deferred ones."""
    if isinstance(block, dict) and block.get("type") == "tool_reference":
        return {"type": "text", "text": f"The tool {block.get('tool_name')} is available."}
    return block


class MessagesWriter(BlockWriter):
    def __init__(self, model_name: str, max_tokens: int | None) -> None:
        super().__init__()
        self._model_name, self._max_tokens = model_name, max_tokens

    def opening_events(self) -> bytes:
        """The last event corrects this usage, once it is known how much was cached."""
        usage = {"input_tokens": len(self.prompt.prompt), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", {"message": self._header() | empty})

    def start_events(self, block: Block) -> bytes:
        content = _content_block(block, "", signature="")
        return named_event("content_block_start", {"index": block.index}, content_block=content)

    def delta_event(self, block: Block, delta: str) -> bytes:
        return _DELTA_EVENT % (block.index, *_DELTA_NAMES[block.kind], encode_json(delta))

    def stop_events(self, block: Block) -> bytes:
        stop = named_event("content_block_stop", {"index": block.index})
        if block.kind != "reasoning":
            return stop
        signature = encode_json(_SIGNATURE)
        return _DELTA_EVENT % (block.index, b"signature_delta", b"signature", signature) + stop

    def finish_events(self) -> bytes:
        delta = named_event("message_delta", {"delta": self._stop(), "usage": self._usage()})
        return delta + named_event("message_stop", {})

    def error_events(self, error: ApiError) -> bytes:
        return named_event("error", {"error": _error_details(error)})

    def finished_json(self) -> bytes:
        content = json_list(_content_block(block, block.text, _SIGNATURE) for block in self.blocks)
        return json_with(self._header() | self._stop() | {"usage": self._usage()}, content=content)

    def _header(self) -> Json:
        message_id = f"msg_{self.request_id}"
        return {"id": message_id, "type": "message", "role": "assistant", "model": self._model_name}

    def _stop(self) -> Json:
        last = self.last
        if last.finish_reason == "tool_calls" and not last.stop_string:  # That may cut a call off.
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if last.finish_reason != "length":
            reason = "stop_sequence" if last.stop_string else "end_turn"
        elif self._max_tokens is None or self.prompt.max_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": last.stop_string or None}

    def _usage(self) -> Json:
        usage = self.last.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


class CountWriter(PromptWriter):
    def describe(self, prompt: PreparedPrompt) -> Json:
        return {"input_tokens": len(prompt.prompt)}


def _content_block(block: Block, text: str, signature: str) -> bytes:
    if block.kind == "text":
        return encode_json({"type": "text", "text": text})
    if block.kind == "reasoning":
        return encode_json({"type": "thinking", "thinking": text, "signature": signature})
    call = {"type": "tool_use", "id": block.call_id, "name": block.name}
    return json_with(call, input=_tool_input(text or "{}"))


def _tool_input(arguments: str) -> bytes:
    """Return a JSON object, even if the model's arguments are broken or were cut off."""
    try:
        if isinstance(value := json_text.loads(arguments.encode(), Decimal), dict):
            return json_text.dumps(value).encode()
    except ValueError:
        pass
    return encode_json({"INVALID_JSON": arguments})


def _error_details(error: ApiError) -> Json:
    message = str(in_callers_terms(error, _FIELD_NAMES))
    if error.code == CONTEXT_EXCEEDED:  # These words make Claude Code shorten its conversation.
        message = f"prompt is too long. {message}"
    fields = {"type": _ERROR_TYPES.get(error.http_status, "api_error"), "message": message}
    return {**fields, "details": _NO_THREADS} if error.param == "thread" else fields
