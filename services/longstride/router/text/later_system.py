"""Keeps the system and user messages that agents add between turns from being lost or refused.

Many templates refuse a system message after the first, or drop it. Others move it to the top, which
changes the prompt's start in every turn and so defeats the prefix cache. Some refuse a user's
message that does not follow the assistant's.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache

from longstride.router.errors import ApiError
from longstride.router.text.chat import ChatTemplate
from longstride.v1.inference_pb2 import GenerateRequest, Message, ToolCall

_SYSTEM_ROLES = ("system", "developer")
_SAMPLE_ROLES = ("system", "system", "user", "assistant", "user", "system")
_SAMPLE_CALL = ToolCall(id="sample123", name="sample", arguments="{}")
_UP_TO = {"user": ("user",), "tool": ("user", "call", "tool")}


def fit_later_system(request: GenerateRequest, template: ChatTemplate) -> None:
    """Unless the template writes them in place, join such messages to their neighbours."""
    joins_system = any(message.role in _SYSTEM_ROLES for message in request.messages[1:]) and (
        not _writes_in_place(template, _SAMPLE_ROLES) or _fails_after(template, "tool", "system")
    )
    joins_user_to = [role for role in _UP_TO if _fails_after(template, role, "user")]
    if joins_system or joins_user_to:
        joined = _join_to_neighbours(request.messages, joins_system, joins_user_to)
        del request.messages[:]
        request.messages.extend(joined)


def _fails_after(template: ChatTemplate, before: str, role: str) -> bool:
    """Return whether the template takes a message of the role `before`, but no `role` after it."""
    roles = _UP_TO[before]
    return _writes_in_place(template, roles) and not _writes_in_place(template, (*roles, role))


@lru_cache(maxsize=8)
def _writes_in_place(template: ChatTemplate, roles: tuple[str, ...]) -> bool:
    sample = [
        Message(role="assistant", tool_calls=[_SAMPLE_CALL])
        if role == "call"
        else Message(role=role, content=f"sample_{index}")
        for index, role in enumerate(roles)
    ]
    for message in sample:
        message.tool_call_id = _SAMPLE_CALL.id if message.role == "tool" else ""
    try:
        text, _ = template.render(GenerateRequest(messages=sample))
    except ApiError:
        return False
    positions = [text.find(message.content) for message in sample if message.content]
    return -1 not in positions and positions == sorted(positions)


def _join_to_neighbours(
    messages: Sequence[Message], joins_system: bool, joins_user_to: Collection[str]
) -> list[Message]:
    """Append each to the message before it. After the assistant's, it opens the user's turn."""
    groups = [[messages[0]]]
    turn_is_open = False  # The last group follows the assistant's, and has only system messages.
    for message in messages[1:]:
        is_system, last_group = joins_system and message.role in _SYSTEM_ROLES, groups[-1]
        takes_user = turn_is_open or last_group[0].role in joins_user_to
        if is_system and last_group[0].role == "assistant":
            groups.append([Message(role="user", content=message.content)])
            turn_is_open = True
        elif is_system or (takes_user and message.role == "user"):
            last_group.append(message)
        else:
            groups.append([message])
        turn_is_open &= is_system
    for group in groups:
        group[0].content = "\n\n".join(message.content for message in group)
    return [group[0] for group in groups]
