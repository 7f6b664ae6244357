"""Builds a GenerateRequest from a prompt and keyword options."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from longstride.rpc.conversation import as_json, read_messages, read_tool
from longstride.rpc.json_text import replace_surrogates
from longstride.v1 import inference_pb2 as pb

# Text, chat messages in OpenAI's format, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Options(TypedDict, total=False):
    """The keyword options of a request. None selects the default.

    All are fields of GenerateRequest, except `timeout` (in seconds) and `request_id`.
    """

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    min_tokens: int | None
    speculation: bool | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_object: bool | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    required_tool: str | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    prediction: str | None
    cache_salt: str | None
    n: int | None
    priority: int | None
    allowed_tools: Sequence[str] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    reasoning_effort: str | None
    separate_reasoning: bool | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    return_prompt_token_ids: bool | None
    timeout: float | None
    request_id: str | None


def build_request(prompt: Prompt, options: Mapping[str, Any]) -> pb.GenerateRequest:
    """Build the request. Raise TypeError for an unknown option, and ValueError for a bad one."""
    fields = {name: value for name, value in options.items() if value is not None}
    for name in ("timeout", "request_id"):  # These go on the gRPC call, not in the message.
        fields.pop(name, None)
    if unknown := fields.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    if not fields.get("json_object"):
        fields.pop("json_object", None)
    formats = sorted(fields.keys() & {"json_object", "json_schema", "regex", "grammar"})
    if len(formats) > 1:  # Protobuf would silently keep the last.
        raise ValueError(f"set only one of {', '.join(formats)}")
    if "required_tool" in fields and fields.pop("tool_choice", "auto") not in ("auto", "required"):
        raise ValueError("set only one of required_tool, tool_choice")
    if "stop" in fields:
        stop = fields["stop"]
        fields["stop"] = replace_surrogates([stop] if isinstance(stop, str) else list(stop))
    fields |= {
        name: replace_surrogates(text) for name, text in fields.items() if isinstance(text, str)
    }
    for name in fields.keys() & {"json_schema", "chat_template_kwargs"}:
        fields[name] = as_json(fields[name])
    fields["tools"] = [
        read_tool(tool, f"tools.{i}") for i, tool in enumerate(fields.get("tools", ()))
    ]
    if isinstance(prompt, str):
        fields["prompt"] = replace_surrogates(prompt)
    elif len(prompt) and isinstance(prompt[0], Mapping):
        fields["messages"] = read_messages(prompt)
    else:
        fields["token_ids"] = prompt
    return pb.GenerateRequest(**fields)
