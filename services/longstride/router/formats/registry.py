"""The list of reply formats, and the choice among them for a chat template."""

from collections.abc import Callable
from operator import attrgetter

from longstride.errors import SetupError
from longstride.router.formats.base import ReasoningMarkers, ReplyFormat
from longstride.router.formats.deepseek import DeepSeekV3, DeepSeekV31
from longstride.router.formats.hermes import Hermes
from longstride.router.formats.llama3 import Llama3
from longstride.router.formats.mistral import Mistral, MistralList
from longstride.router.formats.qwen_xml import QwenXml

# The first that matches a template is used.
REPLY_FORMATS: tuple[ReplyFormat, ...] = (
    Hermes(),
    QwenXml(),
    Llama3(),
    Mistral(),
    MistralList(),
    DeepSeekV3(),
    DeepSeekV31(),
)


class FormatChoice:
    """What --tool-call-parser and --reasoning-parser ask for. "auto" leaves it to the template."""

    def __init__(self, tool_call_parser: str = "auto", reasoning_parser: str = "auto") -> None:
        self._for_tools = _find_named(
            "--tool-call-parser", tool_call_parser, attrgetter("tool_parser_names")
        )
        self._for_reasoning = _find_named(
            "--reasoning-parser", reasoning_parser, attrgetter("reasoning_parser_names")
        )

    def tool_format(self, template_source: str) -> ReplyFormat | None:
        """Return the format of tool calls. The template chooses among formats of the same name."""
        detected = detect_tool_format(template_source)
        return (
            self._for_tools[0] if self._for_tools and detected not in self._for_tools else detected
        )

    def reasoning(self, template_source: str) -> ReasoningMarkers | None:
        named = self._for_reasoning
        return named[0].reasoning if named else detect_reasoning(template_source)


def _find_named(
    flag: str, name: str, names_of: Callable[[ReplyFormat], tuple[str, ...]]
) -> list[ReplyFormat]:
    found = [each for each in REPLY_FORMATS if name in names_of(each)]
    if not found and name != "auto":
        choices = sorted({choice for each in REPLY_FORMATS for choice in names_of(each)})
        raise SetupError(f"{flag} must be auto or one of {', '.join(choices)}, not {name!r}")
    return found


def detect_tool_format(template_source: str) -> ReplyFormat | None:
    return next((each for each in REPLY_FORMATS if each.detect(template_source)), None)


def detect_reasoning(template_source: str) -> ReasoningMarkers | None:
    """Return the first format's reasoning markers of which the template contains either one."""
    for markers in (each.reasoning for each in REPLY_FORMATS):
        if markers and (markers.start in template_source or markers.end in template_source):
            return markers
    return None


def format_names() -> list[str]:
    return [each.name for each in REPLY_FORMATS]


def all_markers() -> list[str]:
    """Return the markers of every format.

    Some tokenizers make these special tokens. They are still kept in a reply's text for the
    parser, and an assistant message gives them back to the model with the ids that it wrote.
    """
    markers = []
    for each in REPLY_FORMATS:
        if each.reasoning:
            markers += [each.reasoning.start, each.reasoning.end]
        markers += filter(None, (each.call_start, *each.other_markers))
    return markers
