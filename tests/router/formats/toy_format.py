"""A reply format for tests, whose calls are not JSON.

A reply looks like this:

    [ponder]...[/ponder][call]weather city=Oslo days=2 [/call]
"""

import json

from longstride.router.formats.base import ReasoningMarkers, ReplyFormat
from longstride.router.structured.lark import literal

CALL_END = "[/call]"


class ToyFormat(ReplyFormat):
    name = "Toy"
    call_start = "[call]"
    call_separator = " "
    non_call_regex = r"\W"
    other_markers = (CALL_END,)
    reasoning = ReasoningMarkers("[ponder]", "[/ponder]")

    def detect(self, template_source):
        return self.call_start in template_source

    def parse_calls(self, stream, writer):
        name = yield from read_word(stream, " ")
        if name not in writer.tools or not writer.begin_call(name):
            return False
        types, separator = property_types(writer.tools[name].parameters), ""
        writer.add_arguments("{")
        while not (yield from stream.take(CALL_END)) and not stream.is_exhausted:
            key = yield from read_word(stream, "=")
            text = yield from read_word(stream, " ")
            value = int(text) if types.get(key) == "integer" and text.isdecimal() else text
            writer.add_arguments(f"{separator}{json.dumps(key)}: {json.dumps(value)}")
            separator = ", "
        writer.add_arguments("}")
        writer.end_call()
        return True

    def call_rule(self, grammar):
        alternatives = []
        for tool in grammar.calls.tools:
            symbols = [literal(f"{tool.name} ")]
            for key, kind in property_types(tool.schema).items():
                symbols += [literal(f"{key}="), "/[0-9]+ /" if kind == "integer" else r"/\w+ /"]
            alternatives.append(" ".join([*symbols, grammar.rules.marker(CALL_END)]))
        return grammar.rules.rule(*alternatives)


def read_word(stream, end_marker):
    pieces = []
    while True:
        text, marker = stream.take_until(end_marker)
        pieces.append(text)
        if marker or stream.is_complete:
            return "".join(pieces)
        yield


def property_types(schema):
    return {key: value["type"] for key, value in json.loads(schema)["properties"].items()}
