"""Tells a template how much the model should reason, and reads from a prompt whether it will."""

import re
from functools import cache
from typing import Any

from longstride.router.formats.base import ReasoningMarkers
from longstride.router.limits import REASONING_EFFORTS

# Qwen and SmolLM3 read the first, and DeepSeek the second.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


def effort_variables(effort: str) -> dict[str, Any]:
    return {"reasoning_effort": effort} | dict.fromkeys(_THINKING_SWITCHES, effort != "none")


def nearest_efforts(effort: str) -> list[str]:
    """Return `effort`, then the levels that could stand for it: the nearest, and higher, first."""
    wanted = REASONING_EFFORTS.index(effort)
    others = (level for level in reversed(REASONING_EFFORTS) if level not in (effort, "none"))
    return [effort, *sorted(others, key=lambda level: abs(REASONING_EFFORTS.index(level) - wanted))]


def trailing_marker(prompt: str, markers: ReasoningMarkers) -> str:
    """Return the reasoning marker with which the prompt ends, or an empty string."""
    return next(filter(prompt.rstrip().endswith, (markers.end, markers.start)), "")


@cache
def marker_end_pattern(markers: ReasoningMarkers) -> re.Pattern[str]:
    """Match a character that could close a marker, such as the bracket of "<word>".

    That is one after the marker's word, or one at the end of a string, which a template may join
    to another.
    """
    tails = {re.findall(r"\w*\W+", marker)[-1] for marker in (markers.start, markers.end)}
    options = (rf"{re.escape(tail[-1])}(?:(?<={re.escape(tail)})|(?=\s*\Z))" for tail in tails)
    return re.compile("|".join(options))


def break_markers(value: Any, marker_end: re.Pattern[str]) -> Any:
    """Return a copy of `value` in which no string can complete a reasoning marker."""
    if isinstance(value, dict):
        return type(value)({key: break_markers(item, marker_end) for key, item in value.items()})
    if isinstance(value, list):
        return [break_markers(item, marker_end) for item in value]
    return marker_end.sub(")", value) if isinstance(value, str) else value
