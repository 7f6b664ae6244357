"""The Hermes format, used by Qwen2.5, Qwen3 and SmolLM3.

A reply looks like this:

    <think>...</think>
    <tool_call>
    {"name": "weather", "arguments": {"city": "Oslo"}}
    </tool_call>
"""

from longstride.router.formats.base import ReasoningMarkers, ReplyFormat
from longstride.router.formats.json_calls import NOT_AN_OBJECT, json_call_rule, parse_json_call
from longstride.router.formats.stream import Parsing, TextStream
from longstride.router.formats.writer import ReplyWriter
from longstride.router.structured.call_grammar import CallGrammar

_CALL_END = "</tool_call>"


class Hermes(ReplyFormat):
    name = "Hermes"
    call_start = "<tool_call>"
    call_separator = "\n"
    non_call_regex = NOT_AN_OBJECT
    other_markers = (_CALL_END,)
    reasoning = ReasoningMarkers("<think>", "</think>")

    def detect(self, template_source: str) -> bool:
        # Qwen's newer templates and GLM's put XML between the same tags.
        has_xml_calls = "<function=" in template_source or "<arg_key>" in template_source
        return self.call_start in template_source and not has_xml_calls

    def parse_calls(self, stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
        return parse_json_call(stream, writer, _CALL_END)

    def call_rule(self, grammar: CallGrammar) -> str:
        call = json_call_rule(grammar, "arguments")
        return grammar.rules.rule(rf'"\n" {call} "\n" {grammar.rules.marker(_CALL_END)}')
