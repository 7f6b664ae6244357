"""The ranges and sizes that a request must keep to."""

import re
from collections.abc import Collection, Iterable

from longstride.config import MAX_LOGIT_BIAS, MAX_LOGPROBS, MAX_STOP_TOKENS
from longstride.router.errors import invalid, refused
from longstride.rpc import json_text
from longstride.v1.inference_pb2 import GenerateRequest

MAX_REQUEST_BYTES = 16 * 2**20
# A request is refused if the open requests' bytes, plus HEADROOM_FACTOR times its own,
# exceed MAX_RESERVED_BYTES.
MAX_RESERVED_BYTES = 2**30
HEADROOM_FACTOR = 48
MAX_PROTOBUF_FIELDS = 2**17  # Counted at every depth.
MAX_TOKEN_IDS = json_text.MAX_VALUES
MAX_BATCH_TEXT_BYTES = 8 * 2**20
# The most tokens and alternatives that a response may repeat from its request, over all choices.
MAX_REPEATED_TOKENS = 2**22
# The most JSON values in a field's strings together. Tools get fewer, since templates indent them,
# which multiplies their size.
MAX_EMBEDDED_VALUES = 2**18
MAX_TOOL_VALUES = 2**16
MAX_TOOL_CALLS = 10_000
MAX_SCHEMA_CHARS = 256 * 2**10
MAX_GRAMMAR_CHARS = 64 * 2**10
MAX_STOP_CHARS = 256
MAX_SALT_CHARS = 1024
MAX_CHOICES = 1024
# A prompt that is only tokenized may have this many tokens, or twice the context if that is more.
MAX_COUNTED_TOKENS = 2**18
SEND_SECONDS = 60.0  # The time that a caller has to send its body.
READ_SECONDS = 600.0  # The time that it has to read what is left once its outputs have ended.

# The lowest and the highest value of each numeric field.
VALUE_RANGES = {
    "max_tokens": (0, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
# The most entries that each list or map may have.
MAX_ENTRIES = {
    "messages": 10_000,
    "stop": 64,
    "stop_token_ids": MAX_STOP_TOKENS,
    "logit_bias": MAX_LOGIT_BIAS,
    "tools": 128,
    "allowed_tools": 128,
}
ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def check_request(request: GenerateRequest, vocab_size: int, needs_prompt: bool = True) -> None:
    """Make every check that needs no tokenizer. Entries are counted before they are looked at."""
    num_prompts = sum(map(bool, (request.prompt, request.messages, request.token_ids)))
    if num_prompts > 1 or (needs_prompt and not num_prompts):
        raise refused("prompt", "must be given, and only once: as text, messages or token_ids")
    for name, limit in MAX_ENTRIES.items():
        check_count(name, len(getattr(request, name)), limit)
    for name, (low, high) in VALUE_RANGES.items():
        if (value := getattr(request, name)) or (low > 0 and request.HasField(name)):
            _check_range(name, value, low, high)
    for bias in request.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)
    check_ids("logit_bias", request.logit_bias, vocab_size)
    check_ids("stop_token_ids", request.stop_token_ids, vocab_size)
    if any(len(stop) > MAX_STOP_CHARS for stop in request.stop):
        raise refused("stop", f"strings may have at most {MAX_STOP_CHARS} characters")
    if len(request.cache_salt) > MAX_SALT_CHARS:
        raise refused("cache_salt", f"may have at most {MAX_SALT_CHARS} characters")
    if (effort := request.reasoning_effort) and effort not in REASONING_EFFORTS:
        raise refused("reasoning_effort", f"must be one of {', '.join(REASONING_EFFORTS)}", effort)
    for message in request.messages:
        if message.role not in ROLES:
            raise refused("messages", f"have the roles {', '.join(ROLES)}", message.role)
    num_calls = sum(len(message.tool_calls) for message in request.messages)
    if num_calls > MAX_TOOL_CALLS:
        raise refused("messages", f"may hold at most {MAX_TOOL_CALLS} tool calls", num_calls)
    _check_tools(request)
    _check_embedded_json(request)


def check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise refused(name, f"may have at most {limit} entries", count)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too.
        raise refused(name, f"must be from {low} to {high}", value)


def check_ids(name: str, ids: Collection[int], vocab_size: int) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            problem = f"has token id {token}, outside the vocabulary of {vocab_size}"
            raise invalid(name, problem, reason="has a token id outside the vocabulary")


def _check_tools(request: GenerateRequest) -> None:
    if request.tools and not request.messages:
        raise refused("tools", "need chat messages")
    names: set[str] = set()
    for name in (tool.name for tool in request.tools):
        if not re.fullmatch(r"[\w.:/-]{1,128}", name):
            raise refused("tools", "need names of 1 to 128 letters, digits or _.:/-", name)
        if name in names:
            raise invalid("tools", f"have the name {name!r} twice", reason="have a name twice")
        names.add(name)
    if request.tool_choice not in ("", "auto", "none", "required"):
        raise refused("tool_choice", "must be auto, none or required", request.tool_choice)
    if request.tool_choice == "required" and not names:
        raise refused("tool_choice", "requires a call, but there are no tools")
    if request.HasField("required_tool") and request.required_tool not in names:
        raise refused("tool_choice", "must name one of the tools", request.required_tool)
    for name in request.allowed_tools:
        if name not in names:
            raise refused("tool_choice", "may allow only the request's tools", name)


def _check_embedded_json(request: GenerateRequest) -> None:
    """Bound the total of the strings that hold JSON, since all are parsed and held together."""
    calls = (call for message in request.messages for call in message.tool_calls)
    _check_json_values("tools", (tool.parameters for tool in request.tools), MAX_TOOL_VALUES)
    arguments = (call.arguments for call in calls)
    _check_json_values("messages", arguments, MAX_EMBEDDED_VALUES, may_be_text=True)
    for name in ("json_schema", "chat_template_kwargs"):
        _check_json_values(name, [getattr(request, name)], MAX_EMBEDDED_VALUES)


def _check_json_values(
    name: str, texts: Iterable[str], limit: int, may_be_text: bool = False
) -> None:
    """Refuse a field whose strings hold more than `limit` JSON values in all.

    With `may_be_text`, a string that is too complex ever to be parsed passes as plain text, so that
    a model's broken tool call does not block its conversation.
    """
    num_values = 0
    for text in filter(None, texts):
        try:
            num_values += json_text.count_values(text.encode())
        except json_text.JsonTooLarge as error:
            if not may_be_text:
                raise refused(name, str(error)) from None
        if num_values > limit:
            raise refused(name, f"may hold at most {limit} JSON values")
