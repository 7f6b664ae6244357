"""OpenAI's Responses API, without stored state: `POST /v1/responses`."""

import base64
import secrets
import time
from collections import defaultdict
from typing import Any, ClassVar, Literal

from pydantic import Field

from longstride.config import MAX_LOGPROBS
from longstride.router.api.base import Json, PostRoute
from longstride.router.api.blocks import (
    Block,
    BlockWriter,
    encode_json,
    json_list,
    json_with,
    named_event,
)
from longstride.router.api.json_body import JsonObject, Number
from longstride.router.api.openai_base import OPENAI_FIELDS_WITHOUT_EFFECT, OpenAiApi
from longstride.router.api.text_logprobs import TextLogprobs
from longstride.router.api.turns import Turns, TurnsBody, add_to_description, in_callers_terms
from longstride.router.call import CallSpec
from longstride.router.errors import ApiError, refused, unsupported
from longstride.router.limits import MAX_ENTRIES, MAX_TOOL_CALLS, check_count
from longstride.rpc.conversation import Fields, read_content, read_tool
from longstride.v1.inference_pb2 import GenerateRequest, GenerateResponse, Tool

MAX_ITEMS = MAX_ENTRIES["messages"] + MAX_TOOL_CALLS

_FIELD_NAMES = {
    "messages": "input",
    "prompt": "input",
    "response_format": "text.format",
    "json_schema": "text.format.schema",
    "reasoning_effort": "reasoning.effort",
    "allowed_tools": "tool_choice.tools",
}
_SEND_HISTORY = "this server stores nothing, so send all earlier input and output items in `input`"
_SEND_FUNCTIONS = "send tools of the type `function`, and run them in the client"
# What to do instead of setting each field that needs stored state.
_STATEFUL_FIELDS = {
    "previous_response_id": _SEND_HISTORY,
    "conversation": _SEND_HISTORY,
    "prompt": "this server stores no prompts, so send the text in `instructions` and `input`",
    "background": "this server stores nothing, so wait for the response or set `stream`",
}
# Our `encrypted_content` is this and the reasoning in base64. Some clients send back only that.
_PACKED_PREFIX = "longstride:"
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# What the names of a block's `.delta` and `.done` events begin with.
_EVENT_NAMES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponsesApi(OpenAiApi):
    def routes(self) -> list[PostRoute]:
        return [PostRoute("/v1/responses", self._parse)]

    def error_body(self, error: ApiError) -> Json:
        return super().error_body(in_callers_terms(error, _FIELD_NAMES))

    def _parse(self, data: bytes) -> tuple[CallSpec, "ResponsesWriter"]:
        body = ResponsesBody.parse_for(self, data)
        return body.call_spec(), ResponsesWriter(body, self)


class _Format(JsonObject):
    fields_without_effect = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class _Text(JsonObject):
    verbosity: Literal["low", "medium", "high"] | None = None
    format: _Format = Field(default_factory=_Format)


class _Reasoning(JsonObject):
    """No summary is written, so `summary` is reported as an unknown field."""

    effort: str | None = None


class _CacheOptions(JsonObject):
    fields_without_effect = ("mode", "ttl", "comparison_response_id")

    prewarm: bool = False


class ResponsesBody(TurnsBody):
    fields_without_effect = (
        *OPENAI_FIELDS_WITHOUT_EFFECT,
        *("stream_options", "client_metadata"),
        "max_tool_calls",  # It counts only the calls of hosted tools.
    )
    neutral_values: ClassVar = {"n": (1,), "response_format": (), "moderation": ()}
    large_fields = ("input", "instructions", "tools", "tool_choice", "text")

    input: Any = None
    instructions: str | None = None
    max_output_tokens: Number[int] | None = Field(None, ge=1, lt=2**31)
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    include: list[str] = Field([], max_length=64, fail_fast=True)
    top_logprobs: Number[int] = Field(0, ge=0, le=MAX_LOGPROBS)
    prompt_cache_options: _CacheOptions = Field(default_factory=_CacheOptions)
    continue_final_message: bool = False
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    _echo: dict[str, bytes]
    _namespaced: dict[str, Json]

    @property
    def echo(self) -> dict[str, bytes]:
        """The JSON of each field that the response repeats."""
        return self._echo

    @property
    def namespaced(self) -> dict[str, Json]:
        """The `namespace` and `name` of each tool that the model knows as "namespace.name"."""
        return self._namespaced

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    def _translate(self) -> GenerateRequest:
        for name, advice in _STATEFUL_FIELDS.items():
            if getattr(self, name):
                raise unsupported(name, advice)
        self.max_tokens, self._namespaced = self.max_output_tokens or self.max_tokens, {}
        if self.prompt_cache_options.prewarm:
            self.max_tokens = 0
        turns = Turns()
        if self.instructions:
            turns.add_text("system", self.instructions)
        ends_unfinished = self._read_input(turns)
        if not (messages := turns.messages()):
            raise refused("input", "must have at least one item")
        if verbosity := self.text.verbosity:
            self.chat_template_kwargs = {"verbosity": verbosity} | (self.chat_template_kwargs or {})
        request = self._conversation_request(
            messages,
            self._read_tools(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            logprobs=self.top_logprobs if self.wants_logprobs else None,
            continue_final_message=self.continue_final_message or ends_unfinished,
            **self._read_tool_choice(),
            **self._read_format(),
        )
        names = ("instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens")
        self._echo = {
            name: encode_json(getattr(self, name)) for name in (*names, "temperature", "top_p")
        }
        return request

    def _read_input(self, turns: Turns) -> bool:
        """Add the items, and return whether the last is a reply that is to be continued."""
        items = self.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list):
            raise refused("input", "must be a string or a list of items")
        check_count("input", len(items), MAX_ITEMS)
        is_unfinished = False
        for index, item in enumerate(items):
            self._read_item(item, f"input.{index}", turns, is_unfinished)
            is_reply = item.get("role") == "assistant" or item.get("type") == "reasoning"
            is_unfinished = is_reply and item.get("status") in ("in_progress", "incomplete")
        return is_unfinished

    def _read_item(self, value: Any, path: str, turns: Turns, continues: bool) -> None:
        item = Fields(value, path, self._unknown)
        kind = item.text("type") or ("item_reference" if value.keys() == {"id"} else "message")
        if kind == "message":
            role = item.text("role", required=True)
            if role not in ("user", "assistant", "system", "developer"):
                raise refused(f"{path}.role", "must be user, assistant, system or developer", role)
            item.take("phase")
            text = self._read_text(item.take("content"), f"{path}.content")
            turns.add_text(role, text, joins_text=continues)
        elif kind == "reasoning":
            turns.add_reasoning(self._read_reasoning(item))
        elif kind == "function_call":
            call_id = item.text("call_id", required=True)
            turns.add_call(call_id, _full_name(item), item.json("arguments"))
        elif kind == "function_call_output":
            output = self._read_text(item.take("output"), f"{path}.output")
            turns.add_result(item.text("call_id", required=True), output)
        elif kind == "item_reference":
            raise unsupported(path, _SEND_HISTORY)
        else:
            advice = "send message, reasoning, function_call and function_call_output items"
            raise unsupported(f"{path}.type", advice)
        item.report_unread("tool_calls")

    def _read_reasoning(self, item: Fields) -> str:
        """Return the fullest text that a reasoning item has."""
        texts, reasoning = read_content(item.take("content"), f"{item.path}.content", self._unknown)
        summary = item.take("summary", list, "a list") or ()
        if texts or reasoning:
            return "\n".join(reasoning or texts)
        if (packed := item.text("encrypted_content")).startswith(_PACKED_PREFIX):
            try:
                return base64.b64decode(packed.removeprefix(_PACKED_PREFIX), validate=True).decode()
            except ValueError:
                raise refused(f"{item.path}.encrypted_content", "is damaged") from None
        parts = (Fields(part, f"{item.path}.summary.{i}", None) for i, part in enumerate(summary))
        return "\n".join(part.text("text") for part in parts)

    def _read_tools(self) -> list[Tool]:
        tools = []
        for index, value in enumerate(self.tools):
            fields = Fields(value, f"tools.{index}", self._unknown)
            if fields.text("type") != "namespace":
                tools.append(self._read_function(value, fields.path))
                continue
            namespace = fields.text("name", required=True)
            members = fields.take("tools", list, "a list") or ()
            about = fields.text("description")
            check_count("tools", len(tools) + len(members), MAX_ENTRIES["tools"])
            for number, member in enumerate(members):
                tool = self._read_function(member, f"{fields.path}.tools.{number}")
                names = {"namespace": namespace, "name": tool.name}
                tool.name = f"{namespace[:200]}.{tool.name}"  # Too long a name is refused later.
                self._namespaced[tool.name] = names
                if about and not number:
                    add_to_description(tool, f"About the {namespace} tools: {about}")
                tools.append(tool)
            fields.report_unread()
        return tools

    def _read_function(self, value: Any, path: str) -> Tool:
        if Fields(value, path, None).text("type") not in ("", "function"):
            raise unsupported(f"{path}.type", _SEND_FUNCTIONS)
        return read_tool(value, path, self._unknown)

    def _read_tool_choice(self) -> dict[str, Any]:
        if isinstance(self.tool_choice, str):
            return {"tool_choice": self.tool_choice}
        choice = Fields(self.tool_choice, "tool_choice", None)
        if choice.text("type") != "allowed_tools":
            return {"required_tool": _chosen_name(self.tool_choice, "tool_choice")}
        allowed = choice.take("tools", list, "a list") or ()
        check_count("tool_choice.tools", len(allowed), MAX_ENTRIES["tools"])
        if not allowed:
            raise refused("tool_choice.tools", "must name at least one tool")
        names = [_chosen_name(tool, f"tool_choice.tools.{i}") for i, tool in enumerate(allowed)]
        return {"tool_choice": choice.text("mode") or "auto", "allowed_tools": names}

    def _read_format(self) -> dict[str, Any]:
        wanted = self.text.format
        if wanted.type == "text":
            return {}
        if wanted.type == "json_object":
            return {"json_object": True}
        if wanted.schema_ is None:
            raise refused("text.format.schema", "is required")
        return {"json_schema": wanted.schema_}


def _chosen_name(value: Any, path: str) -> str:
    fields = Fields(value, path, None)
    if fields.text("type") != "function":
        raise unsupported(f"{path}.type", _SEND_FUNCTIONS)
    return _full_name(fields)


def _full_name(fields: Fields) -> str:
    """Return the name by which the model knows a function."""
    namespace, name = fields.text("namespace"), fields.text("name", required=True)
    return f"{namespace}.{name}" if namespace else name


class ResponsesWriter(BlockWriter):
    """Writes each block as an output item."""

    def __init__(self, body: ResponsesBody, api: ResponsesApi) -> None:
        super().__init__()
        self._api, self._echo, self._namespaced = api, body.echo, body.namespaced
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._only_prewarms = body.prompt_cache_options.prewarm
        self._text_logprobs = TextLogprobs() if body.wants_logprobs else None
        self._new_logprobs: list[bytes] = []  # Those of the last response's text.
        self._logprobs: dict[int, list[bytes]] = defaultdict(list)  # By block index.
        # Callers can choose the request's id, but no two items of a conversation may share theirs.
        self._item_id, self._created_at = secrets.token_hex(12), int(time.time())
        self._sequence_number = -1
        self._delta_template = b""  # The open block's delta event, made once for speed.
        self._done_items: list[bytes] = []

    def cut(self, response: GenerateResponse) -> list[tuple[Block, str, bool]]:
        parts = super().cut(response)
        if self._text_logprobs:
            self._new_logprobs = self._text_logprobs.take(response)
            for block, _, _ in parts:
                if block.kind == "text":
                    self._logprobs[block.index] += self._new_logprobs
        return parts

    def opening_events(self) -> bytes:
        response = self._response("in_progress", [])
        names = "response.created", "response.in_progress"
        return b"".join(self._event(name, {}, response=response) for name in names)

    def start_events(self, block: Block) -> bytes:
        place, item = self._place(block), self._item(block, "in_progress")
        encoded = {"sequence_number": b"%d", "delta": b"%b"}
        if block.kind == "text":
            encoded["logprobs"] = b"[%b]"
        self._delta_template = named_event(f"{_EVENT_NAMES[block.kind]}.delta", place, **encoded)
        events = self._event("response.output_item.added", {"output_index": block.index}, item=item)
        if block.kind == "call":
            return events
        part = _part(block, "", [])
        return events + self._event("response.content_part.added", place, part=part)

    def delta_event(self, block: Block, delta: str) -> bytes:
        self._sequence_number += 1
        values = self._sequence_number, encode_json(delta)
        if block.kind == "text":
            return self._delta_template % (*values, b",".join(self._new_logprobs))
        return self._delta_template % values

    def stop_events(self, block: Block) -> bytes:
        name, place, text = f"{_EVENT_NAMES[block.kind]}.done", self._place(block), block.text
        if block.kind == "call":
            events = [
                self._event(name, place | {"name": self._names(block)["name"], "arguments": text})
            ]
        else:
            logprobs = self._logprobs[block.index]
            encoded = {"logprobs": json_list(logprobs)} if block.kind == "text" else {}
            events = [
                self._event(name, place | {"text": text}, **encoded),
                self._event("response.content_part.done", place, part=_part(block, text, logprobs)),
            ]
        self._done_items.append(item := self._finished_item(block))
        done = self._event("response.output_item.done", {"output_index": block.index}, item=item)
        return b"".join([*events, done])

    def finish_events(self) -> bytes:
        response = self._finished_response(self._done_items)
        return self._event(f"response.{self._status()}", {}, response=response)

    def error_events(self, error: ApiError) -> bytes:
        """OpenAI's SDK raises for an event with an `error`. Others wait for `response.failed`."""
        details = self._api.error_body(error)["error"]
        flat = {name: details[name] for name in ("code", "message", "param")}
        code = "server_error" if error.http_status >= 500 else "invalid_prompt"
        failure = {"code": code, "message": details["message"]}
        response = self._response("failed", self._done_items, error=failure)
        events = self._event("error", flat | {"error": details})
        return events + self._event("response.failed", {}, response=response)

    def finished_json(self) -> bytes:
        return self._finished_response([self._finished_item(block) for block in self.blocks])

    def _event(self, name: str, fields: Json, **encoded: bytes) -> bytes:
        self._sequence_number += 1
        return named_event(name, {"sequence_number": self._sequence_number, **fields}, **encoded)

    def _status(self) -> str:
        is_cut_off = self.last.finish_reason == "length" and not self._only_prewarms
        return "incomplete" if is_cut_off else "completed"

    def _finished_response(self, items: list[bytes]) -> bytes:
        status, usage = self._status(), self.last.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._response(status, items, usage=counts, incomplete_details=details)

    def _response(self, status: str, items: list[bytes], **fields: Json | None) -> bytes:
        header = {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self._api.model_name,
            "status": status,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        return json_with(header | fields, output=json_list(items), **self._echo)

    def _place(self, block: Block) -> Json:
        """Return the fields by which an event says which item it is about."""
        item_id = f"{_ID_PREFIXES[block.kind]}_{self._item_id}{block.index:04x}"
        place = {"item_id": item_id, "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _names(self, block: Block) -> Json:
        return self._namespaced.get(block.name, {"name": block.name})

    def _finished_item(self, block: Block) -> bytes:
        return self._item(block, self._status() if block is self.blocks[-1] else "completed")

    def _item(self, block: Block, status: str) -> bytes:
        """Encode an item. One that is in progress has no content yet."""
        item: Json = {"id": self._place(block)["item_id"], "status": status}
        text = "" if status == "in_progress" else block.text
        if block.kind == "call":
            call = {"type": "function_call", "call_id": block.call_id, "arguments": text}
            return encode_json(item | call | self._names(block))
        if block.kind == "text":
            item |= {"type": "message", "role": "assistant"}
        else:
            item |= {"type": "reasoning", "summary": []}
            if text and self._packs_reasoning:
                item["encrypted_content"] = (
                    _PACKED_PREFIX + base64.b64encode(text.encode()).decode()
                )
        parts = [_part(block, text, self._logprobs[block.index])] if text else []
        return json_with(item, content=json_list(parts))


def _part(block: Block, text: str, logprobs: list[bytes]) -> bytes:
    if block.kind == "reasoning":
        return encode_json({"type": "reasoning_text", "text": text})
    part = {"type": "output_text", "text": text, "annotations": []}
    return json_with(part, logprobs=json_list(logprobs))
