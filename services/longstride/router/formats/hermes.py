"""The Hermes format, used by Qwen2.5, Qwen3 and SmolLM3.

A reply looks like this:

    <think>...</think>
    <tool_call>
    {"name": "weather", "arguments": {"city": "Oslo"}}
    </tool_call>
"""

from longstride.router.formats.base import THINK_TAGS, CallText, ReplyFormat
from longstride.router.formats.json_calls import json_call_rule, parse_json_call, parse_json_list
from longstride.router.formats.stream import WHITESPACE, Parsing, TextStream
from longstride.router.formats.writer import ReplyWriter
from longstride.router.structured.call_grammar import CallGrammar

_CALL_END = "</tool_call>"


class Hermes(ReplyFormat):
    name = "Hermes"
    tool_parser_names = ("hermes", "qwen", "qwen25")
    reasoning_parser_names = ("qwen3", "qwen3-thinking")
    call_start = "<tool_call>"
    call_separator = "\n"
    non_call_regex = r"\s*[^{\[\s]"
    other_markers = (_CALL_END,)
    reasoning = THINK_TAGS
    call_text = CallText(
        f'{call_start}\n{{"name": "$name", "arguments": $arguments}}\n{_CALL_END}', after_text="\n"
    )

    def detect(self, template_source: str) -> bool:
        # Qwen's newer templates and GLM's put XML between the same tags.
        has_xml_calls = "<function=" in template_source or "<arg_key>" in template_source
        return self.call_start in template_source and not has_xml_calls

    def parse_calls(self, stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
        yield from stream.skip(WHITESPACE)
        if not (yield from stream.starts_with("[")):
            return (yield from parse_json_call(stream, writer, _CALL_END))
        # SmolLM2 was trained to put a list of calls between the tags.
        if has_calls := (yield from parse_json_list(stream, writer)):
            yield from stream.skip_end_marker(_CALL_END)
        return has_calls

    def call_rule(self, grammar: CallGrammar) -> str:
        call = json_call_rule(grammar, "arguments")
        return grammar.rules.rule(rf'"\n" {call} "\n" {grammar.rules.marker(_CALL_END)}')
