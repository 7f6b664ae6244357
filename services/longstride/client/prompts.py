"""Tells one prompt from a list of them, and reduces a prompt to builtins."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, SupportsIndex

from longstride.client.results import ToolCall
from longstride.rpc.messages import Prompt


def plain_prompt(prompt: Any) -> Prompt:
    """Turn arrays and their scalars into builtins, and earlier results' tool calls into dicts."""
    prompt = _array_to_list(prompt)
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return [_plain_message(message) for message in prompt]
    if isinstance(prompt, list | tuple) and not {int}.issuperset(map(type, prompt)):
        return [_array_to_list(item) for item in prompt]
    return prompt


def check_prompt(prompt: object) -> None:
    """Raise TypeError unless this is one prompt. `build_request` checks what it holds."""
    rule = "a prompt is a string, a list of chat messages or a list of token ids"
    if not isinstance(prompt, Sequence):
        raise TypeError(f"{rule}, not {type(prompt).__name__}")
    if not isinstance(prompt, str) and prompt and isinstance(_array_to_list(prompt[0]), Sequence):
        raise TypeError(f"{rule}; for a list of prompts, use generate_batch")


def list_prompts(prompts: Iterable[Prompt]) -> list[Prompt]:
    """Return a batch's prompts as builtins. Raise TypeError if `prompts` is itself one prompt."""
    if not isinstance(prompts, str | Mapping):
        listed = [plain_prompt(prompt) for prompt in prompts]
        if not (listed and isinstance(listed[0], Mapping | SupportsIndex)):
            return listed
    raise TypeError(
        "generate_batch takes a list of prompts, each a string, a list of chat messages or a list "
        "of token ids; for one prompt, use generate"
    )


def _array_to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # As in NumPy and torch.


def _plain_message(message: Any) -> Any:
    calls = message.get("tool_calls") if isinstance(message, Mapping) else None
    if not isinstance(calls, list | tuple):
        return message
    calls = [asdict(call) if isinstance(call, ToolCall) else call for call in calls]
    return {**message, "tool_calls": calls}
