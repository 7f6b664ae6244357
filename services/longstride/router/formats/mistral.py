"""Mistral's formats. Up to version 7 of its tokenizer, as in 7B v0.3 and Nemo, calls are a list:

    [TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1B2c3D4e"}]

From version 11 each call has its own marker, and from version 13 it has no id:

    [THINK]...[/THINK][TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"city": "Oslo"}

Either is parsed, whichever the template writes. A grammar holds the model to the template's.
"""

import base64
import hashlib
import re

from longstride.router.formats.base import ReasoningMarkers, ReplyFormat
from longstride.router.formats.json_calls import (
    json_call_rule,
    parse_json_arguments,
    parse_json_list,
    take_word,
)
from longstride.router.formats.stream import WHITESPACE, Parsing, TextStream
from longstride.router.formats.writer import ReplyWriter
from longstride.router.structured.call_grammar import CallGrammar
from longstride.router.structured.lark import literal

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "[a-zA-Z0-9]{9}"


class Mistral(ReplyFormat):
    name = "Mistral"
    tool_parser_names = reasoning_parser_names = ("mistral",)
    call_start = _CALLS
    call_separator = ""
    non_call_regex = r"\s*[^\w\s.:\/\[-]"
    other_markers = (_CALL_ID, _ARGS)
    reasoning = ReasoningMarkers("[THINK]", "[/THINK]", padding="")

    def detect(self, template_source: str) -> bool:
        return _CALLS in template_source and _ARGS in template_source

    def convert_call_id(self, call_id: str) -> str:
        if re.fullmatch(_ID, call_id):
            return call_id
        return base64.b32encode(hashlib.sha256(call_id.encode()).digest())[:9].decode()

    def parse_calls(self, stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
        if not (name := (yield from take_word(stream))):
            return (yield from parse_json_list(stream, writer))
        if (yield from stream.take(_CALL_ID)):
            yield from take_word(stream)  # Models repeat their ids, so a call gets a new one.
        yield from stream.take(_ARGS)
        yield from stream.skip(WHITESPACE)
        return (yield from parse_json_arguments(stream, writer, name))

    def call_rule(self, grammar: CallGrammar) -> str:
        rules = grammar.rules
        middle = f"({rules.marker(_CALL_ID)} /{_ID}/)? {rules.marker(_ARGS)}"
        return rules.rule(
            *(
                f"{literal(tool.name)} {middle} {grammar.json_arguments(tool)}"
                for tool in grammar.calls.tools
            )
        )


class MistralList(Mistral):
    name = "Mistral list"
    call_separator = ", "

    def detect(self, template_source: str) -> bool:
        return _CALLS in template_source and _ARGS not in template_source

    def call_rule(self, grammar: CallGrammar) -> str:
        return json_call_rule(grammar, "arguments", more_members=f'/, "id": "{_ID}"/?')

    def calls_rule(self, grammar: CallGrammar) -> str:
        # The space is SentencePiece's.
        return grammar.rules.rule(f'" "? "[" {self.separated_calls(grammar)} "]"')
