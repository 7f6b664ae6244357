"""The ranges and sizes that a request must keep to."""

import re
from collections.abc import Iterable

from longstride.config import MAX_LOGIT_BIAS, MAX_LOGPROBS, MAX_STOP_TOKENS
from longstride.router.errors import invalid
from longstride.v1.inference_pb2 import GenerateRequest

MAX_REQUEST_BYTES = 16 * 2**20
MAX_SCHEMA_CHARS = 256 * 2**10
MAX_GRAMMAR_CHARS = 64 * 2**10
MAX_STOP_CHARS = 256
MAX_SALT_CHARS = 1024
MAX_CHOICES = 1024
# For a caller to send its body, and to read what is left once its output has ended.
SEND_SECONDS = 60.0
READ_SECONDS = 600.0

RANGES = {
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
COUNTS = {
    "messages": 10_000,
    "stop": 64,
    "stop_token_ids": MAX_STOP_TOKENS,
    "logit_bias": MAX_LOGIT_BIAS,
    "tools": 128,
}
ROLES = ("system", "developer", "user", "assistant", "tool")


def check_request(request: GenerateRequest, vocab_size: int) -> None:
    """Makes every check that needs no tokenizer."""
    if sum(map(bool, (request.prompt, request.messages, request.token_ids))) != 1:
        raise invalid("prompt", "must be given, and only once: as text, messages or token_ids")
    for field, value in request.ListFields():
        if field.name in RANGES:
            _check_range(field.name, value, *RANGES[field.name])
    for name, most in COUNTS.items():
        if (count := len(getattr(request, name))) > most:
            raise invalid(name, f"may have at most {most} entries, not {count}")
    for bias in request.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)
    check_ids("logit_bias", request.logit_bias, vocab_size)
    check_ids("stop_token_ids", request.stop_token_ids, vocab_size)
    if any(len(stop) > MAX_STOP_CHARS for stop in request.stop):
        raise invalid("stop", f"strings may have at most {MAX_STOP_CHARS} characters")
    if len(request.cache_salt) > MAX_SALT_CHARS:
        raise invalid("cache_salt", f"may have at most {MAX_SALT_CHARS} characters")
    for message in request.messages:
        if message.role not in ROLES:
            raise invalid("messages", f"have the roles {', '.join(ROLES)}, not {message.role!r}")
    _check_tools(request)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too.
        raise invalid(name, f"must be from {low} to {high}, not {value}")


def check_ids(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise invalid(name, f"has token id {token}, outside the vocabulary of {vocab_size}")


def _check_tools(request: GenerateRequest) -> None:
    names = [tool.name for tool in request.tools]
    if names and not request.messages:
        raise invalid("tools", "need chat messages")
    for name in names:
        if not re.fullmatch(r"[\w.:/-]{1,128}", name):
            raise invalid("tools", f"need names of 1 to 128 letters, digits or _.:/-, not {name!r}")
        if names.count(name) > 1:
            raise invalid("tools", f"have the name {name!r} twice")
    if request.tool_choice not in ("", "auto", "none", "required"):
        raise invalid("tool_choice", f"must be auto, none or required, not {request.tool_choice!r}")
    if request.tool_choice == "required" and not names:
        raise invalid("tool_choice", "requires a call, but there are no tools")
    if request.HasField("required_tool") and request.required_tool not in names:
        raise invalid("tool_choice", f"names {request.required_tool!r}, which is not in tools")
