"""The list of reply formats, and the choice among them for a chat template."""

from longstride.router.formats.base import ReasoningMarkers, ReplyFormat
from longstride.router.formats.hermes import Hermes
from longstride.router.formats.llama3 import Llama3
from longstride.router.formats.qwen_xml import QwenXml

# The first that matches a template is used.
REPLY_FORMATS: tuple[ReplyFormat, ...] = (Hermes(), QwenXml(), Llama3())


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
