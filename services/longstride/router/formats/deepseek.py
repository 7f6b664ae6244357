"""DeepSeek's formats. V3, R1 and the models distilled from R1 write:

    <think>...</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather
    ```json
    {"city": "Oslo"}
    ```<｜tool▁call▁end｜><｜tool▁calls▁end｜>

In V3.1, a call is only:

    <｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Oslo"}<｜tool▁call▁end｜>

Either is parsed, whichever the template writes. A grammar holds the model to the template's.
"""

# ruff: noqa: RUF001, RUF002  DeepSeek's markers have full-width bars.

from longstride.router.formats.base import THINK_TAGS, CallText, ReplyFormat
from longstride.router.formats.json_calls import parse_json_arguments, take_word
from longstride.router.formats.stream import WHITESPACE, Parsing, TextStream
from longstride.router.formats.writer import ReplyWriter
from longstride.router.structured.call_grammar import CallGrammar
from longstride.router.structured.lark import literal
from longstride.router.structured.spec import ToolSpec

_CALLS, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"
_FENCE, _FENCE_END = "```json", "```"


class DeepSeekV3(ReplyFormat):
    name = "DeepSeek V3"
    tool_parser_names = ("deepseek_v3", "deepseekv3")
    reasoning_parser_names = ("deepseek_r1", "deepseek-r1", "deepseek_v3", "deepseek-v3")
    call_start = _CALLS
    call_separator = "\n"
    non_call_regex = r"\s*[^<\s]"
    other_markers = (_CALLS_END, _CALL, _CALL_END, _SEPARATOR)
    reasoning = THINK_TAGS
    call_text = CallText(
        f"{_CALL}function{_SEPARATOR}$name\n{_FENCE}\n$arguments\n{_FENCE_END}{_CALL_END}",
        before=_CALLS,
        after=_CALLS_END,
    )
    # R1's templates leave a single call's turn open, and do not open the turn of any later call.
    templates_garble_calls = True
    tools_text = (
        "## Tools\n\nYou can call these tools, whose parameters are JSON schemas:\n\n$tools\n\n"
        "To call one, write exactly this, with its name and its arguments as a JSON object:\n\n"
        "$call"
    )

    def detect(self, template_source: str) -> bool:
        return _CALLS in template_source and _FENCE in template_source

    def parse_calls(self, stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
        if not (yield from _parse_call(stream, writer)):
            return False
        while (yield from stream.attempt(_parse_call(stream, writer))):
            pass
        yield from stream.skip_end_marker(_CALLS_END)
        return True

    def call_rule(self, grammar: CallGrammar) -> str:
        rules = grammar.rules
        inside = rules.rule(*(self._inside_call(grammar, tool) for tool in grammar.calls.tools))
        return rules.rule(f"{rules.marker(_CALL)} {inside} {rules.marker(_CALL_END)}")

    def calls_rule(self, grammar: CallGrammar) -> str:
        rules = grammar.rules
        return rules.rule(f"{self.separated_calls(grammar)} {rules.marker(_CALLS_END)}")

    def _inside_call(self, grammar: CallGrammar, tool: ToolSpec) -> str:
        head, tail = literal(f"{tool.name}\n{_FENCE}\n"), literal(f"\n{_FENCE_END}")
        separator = grammar.rules.marker(_SEPARATOR)
        return f'"function" {separator} {head} {grammar.json_arguments(tool)} {tail}'


class DeepSeekV31(DeepSeekV3):
    name = "DeepSeek V3.1"
    tool_parser_names = ("deepseek_v31", "deepseekv31")
    call_separator = ""
    call_text = CallText(
        f"{_CALL}$name{_SEPARATOR}$arguments{_CALL_END}", before=_CALLS, after=_CALLS_END
    )

    def detect(self, template_source: str) -> bool:
        return _CALLS in template_source and _FENCE not in template_source

    def _inside_call(self, grammar: CallGrammar, tool: ToolSpec) -> str:
        separator = grammar.rules.marker(_SEPARATOR)
        return f"{literal(tool.name)} {separator} {grammar.json_arguments(tool)}"


def _parse_call(stream: TextStream, writer: ReplyWriter) -> Parsing[bool]:
    yield from stream.skip(WHITESPACE)
    if not (yield from stream.take(_CALL)):
        return False
    name_or_type = yield from take_word(stream)
    if not (yield from stream.take(_SEPARATOR)):
        return False
    name = (yield from take_word(stream)) or name_or_type
    if is_fenced := (yield from stream.take(_FENCE)):
        yield from stream.skip(WHITESPACE)
    if not (yield from parse_json_arguments(stream, writer, name)):
        return False
    if is_fenced:
        yield from stream.skip_end_marker(_FENCE_END)
    yield from stream.skip_end_marker(_CALL_END)
    return True
