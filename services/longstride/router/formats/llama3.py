"""The Llama 3 format, in which calls are bare JSON objects at the start of the answer.

A reply looks like this:

    {"name": "weather", "parameters": {"city": "Oslo"}}; {"name": "clock", "parameters": {}}
"""

from longstride.router.formats.base import ReplyFormat
from longstride.router.formats.json_calls import NOT_AN_OBJECT, json_call_rule, parse_json_call
from longstride.router.formats.stream import Parsing, TextStream
from longstride.router.formats.writer import ReplyWriter
from longstride.router.structured.call_grammar import CallGrammar
from longstride.router.structured.containers import CLOSE_OBJECT, COLON, COMMA, OPEN_OBJECT
from longstride.router.structured.lark import ANY_TEXT
from longstride.router.structured.scalars import ANY_STRING, quoted
from longstride.router.structured.spec import ToolSpec

# The model may write this special token before its calls. The detokenizer drops it.
_PYTHON_TAG = "<|python_tag|>"


class Llama3(ReplyFormat):
    name = "Llama 3"
    tool_parser_names = ("llama3_json", "llama3")
    call_start = ""
    call_separator = "; "
    non_call_regex = NOT_AN_OBJECT

    def detect(self, template_source: str) -> bool:
        return '"parameters"' in template_source and "ipython" in template_source

    def parse_calls(self, stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
        return parse_json_call(stream, writer, ";")

    def call_rule(self, grammar: CallGrammar) -> str:
        if grammar.calls.required:
            return json_call_rule(grammar, "parameters")
        return grammar.rules.rule(*(_optional_call(grammar, tool) for tool in grammar.calls.tools))

    def calls_rule(self, grammar: CallGrammar) -> str:
        return grammar.rules.rule(self.separated_calls(grammar))

    def answer_alternatives(self, grammar: CallGrammar, calls: str) -> list[str]:
        if _PYTHON_TAG in grammar.rules.added_ids:
            calls = f"{grammar.rules.marker(_PYTHON_TAG)}? {calls}"
        if not grammar.allows_free_text:
            return [calls]
        return [f"/{self.non_call_regex}(?s:.*)/", _json_that_is_no_call(grammar), calls]


def _optional_call(grammar: CallGrammar, tool: ToolSpec) -> str:
    """Spell a call in the same terminals as an answer in JSON, which starts alike."""
    name = f"{quoted('name')} {COLON} {quoted(tool.name)}"
    arguments = f"{quoted('parameters')} {COLON} {grammar.json_arguments(tool)}"
    return f"{OPEN_OBJECT} {name} {COMMA} {arguments} {CLOSE_OBJECT}"


def _json_that_is_no_call(grammar: CallGrammar) -> str:
    """Return the symbols for an answer that opens a JSON object, but not as a call does."""

    def string_except(*texts: str) -> str:
        return grammar.rules.terminal(f"{ANY_STRING} & ~({' | '.join(map(quoted, texts))})")

    other_key = string_except("name", "parameters", "arguments")
    other_name = string_except(*(tool.name for tool in grammar.calls.tools))
    return f'{OPEN_OBJECT} ("}}" | {other_key} | {quoted("name")} {COLON} {other_name}) {ANY_TEXT}'
