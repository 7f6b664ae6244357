"""Keeps the system messages after the first, which agents send all the time, from being lost.

Many templates refuse such a message or drop it. Others move it to the top, which changes the
prompt's start in every turn and so defeats the prefix cache.
"""

from collections.abc import Sequence
from functools import lru_cache

from longstride.router.errors import ApiError
from longstride.router.text.chat import ChatTemplate
from longstride.v1.inference_pb2 import GenerateRequest, Message

_SYSTEM_ROLES = ("system", "developer")
_SAMPLE_ROLES = ("system", "system", "user", "assistant", "user", "system")


def fit_later_system(request: GenerateRequest, template: ChatTemplate) -> None:
    """Unless the template writes them in place, join such messages to their neighbours."""
    has_later = any(message.role in _SYSTEM_ROLES for message in request.messages[1:])
    if has_later and not _writes_in_place(template):
        joined = _join_to_neighbours(request.messages)
        del request.messages[:]
        request.messages.extend(joined)


@lru_cache(maxsize=1)
def _writes_in_place(template: ChatTemplate) -> bool:
    sample = [Message(role=role, content=f"sample_{i}") for i, role in enumerate(_SAMPLE_ROLES)]
    try:
        text, _ = template.render(GenerateRequest(messages=sample))
    except ApiError:
        return False
    positions = [text.find(message.content) for message in sample]
    return -1 not in positions and positions == sorted(positions)


def _join_to_neighbours(messages: Sequence[Message]) -> list[Message]:
    """Append each to the message before it. After the assistant's, it opens the user's turn."""
    groups = [[messages[0]]]
    turn_is_open = False  # The last group follows the assistant's, and has only system messages.
    for message in messages[1:]:
        is_system, last_group = message.role in _SYSTEM_ROLES, groups[-1]
        if is_system and last_group[0].role == "assistant":
            groups.append([Message(role="user", content=message.content)])
            turn_is_open = True
        elif is_system or (turn_is_open and message.role == "user"):
            last_group.append(message)
        else:
            groups.append([message])
        turn_is_open &= is_system
    for group in groups:
        group[0].content = "\n\n".join(message.content for message in group)
    return [group[0] for group in groups]
