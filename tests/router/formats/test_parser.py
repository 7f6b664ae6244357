"""A reply parses the same however it is cut into pieces."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.router.formats.base import ReplyLayout
from longstride.router.formats.hermes import Hermes
from longstride.router.formats.llama3 import Llama3
from longstride.router.formats.parser import ReplyParser
from longstride.v1.inference_pb2 import GenerateResponse, Tool
from tests.router.harness import cuts

TOOLS = {name: Tool(name=name) for name in "fg"}
QWEN = ReplyLayout(Hermes.reasoning, tool_format=Hermes(), tools=TOOLS)
OPENED = ReplyLayout(Hermes.reasoning, starts_in_reasoning=True)
LLAMA = ReplyLayout(tool_format=Llama3(), tools=TOOLS)
TRICKY_ARGUMENTS = r'{"a": "}\" </tool_call> \\", "b": [{"c": {}}]}'


def parse(layout, pieces):
    """Return the reasoning, the text and each call's name and arguments."""
    parser, reasoning, text, calls = ReplyParser(layout), "", "", []
    for count, piece in enumerate(pieces, 1):
        parser.parse(piece, count == len(pieces), response := GenerateResponse())
        reasoning += response.reasoning_content
        text += response.text
        for part in response.tool_calls:
            assert part.index == len(calls) - (not part.id)
            if part.id:
                calls.append((part.name, ""))
            calls[-1] = (calls[-1][0], calls[-1][1] + part.arguments)
    return reasoning, text, calls


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


CALL_F = '{"name": "f", "arguments": {"a": 1}}'
LLAMA_F = '{"name": "f", "parameters": {"a": 1}}'
PARSED_F = ("f", '{"a": 1}')
UNKNOWN_CALL = CALL_F.replace('"f"', '"other"')
QUOTED = tagged('{"name": <function-name>, "arguments": <args-json-object>}')
EXACT_ARGUMENTS = '{"é": 0.12345678901234567890123,"a":1e400, "a": 1.10}'


@pytest.mark.parametrize(
    ("layout", "output", "expected"),
    [
        (QWEN, "<think>\nA\n\nB\n</think>\n\n  C\n", ("A\n\nB", "  C\n", [])),
        (QWEN, "<think>\n\n</think>\n\nC", ("", "C", [])),
        (QWEN, "<think>Cut at </thi", ("Cut at </thi", "", [])),
        (QWEN, " <thin air> <think>", ("", " <thin air> <think>", [])),
        (QWEN, f"<think>A\n{tagged(CALL_F)}\n</think>", ("A", "", [PARSED_F])),
        (QWEN, f"<think>A\n{tagged(CALL_F)}\n{tagged(CALL_F)}", ("A", "", [PARSED_F, PARSED_F])),
        (QWEN, f"<think>A {tagged(CALL_F)} B\n</think>\n\nC", ("A B", "C", [PARSED_F])),
        (QWEN, f"<think>A{tagged(CALL_F)}</think>\n\n{tagged(CALL_F)}", ("A", "", [PARSED_F])),
        (
            QWEN,
            f"<think>{tagged(CALL_F)}</think>{tagged(UNKNOWN_CALL)}{tagged(CALL_F)}",
            ("", "", [PARSED_F, ("other", PARSED_F[1])]),
        ),
        (QWEN, f"<think>A{tagged(CALL_F)}\nDone.", ("A", "Done.", [PARSED_F])),
        (QWEN, "<think>" + tagged('{"arguments": {"a": 1}, "name": "f"}'), ("", "", [PARSED_F])),
        (QWEN, "<think>Use <tool_call>\n</think>B", ("Use <tool_call>", "B", [])),
        (QWEN, f"<think>{QUOTED}</think>B", (QUOTED, "B", [])),
        (QWEN, f"<think>{tagged(UNKNOWN_CALL)}</think>B", (tagged(UNKNOWN_CALL), "B", [])),
        (QWEN, '<think><tool_call>{" opens it</think>B', ('<tool_call>{" opens it', "B", [])),
        (OPENED, f"{tagged(CALL_F)}</think>B", (tagged(CALL_F), "B", [])),
        (OPENED, "\n<think>\nA\n</think>B", ("A", "B", [])),
        (OPENED, " A <think></think>B", (" A <think>", "B", [])),
        (
            QWEN,
            tagged(f'{{"arguments": {EXACT_ARGUMENTS}, "name": "f"}}'),
            ("", "", [("f", EXACT_ARGUMENTS)]),
        ),
        (QWEN, tagged('{"name": "f", "arguments": null}'), ("", "", [("f", "{}")])),
        (QWEN, tagged('{"name": "f", "a": 1}'), ("", tagged('{"name": "f", "a": 1}'), [])),
        (QWEN, tagged(CALL_F[:-1] + ', "b": 2}'), ("", ', "b": 2}', [PARSED_F])),
        (QWEN, tagged(CALL_F[:-1] + ', "id": "call_1"}'), ("", "", [PARSED_F])),
        (QWEN, '<tool_call>{"oops' + tagged(CALL_F), ("", '<tool_call>{"oops', [PARSED_F])),
        (QWEN, tagged(CALL_F.replace("1", '"x\ny"')), ("", "", [("f", '{"a": "x\ny"}')])),
        (OPENED, "A</think>B</think>", ("A", "B</think>", [])),
        (QWEN, f"<think>A</think>\n\n{tagged(CALL_F)}", ("A", "", [PARSED_F])),
        (
            QWEN,
            f"One.\n\n{tagged(CALL_F)}\n{tagged(CALL_F)}\nTwo.",
            ("", "One.Two.", [PARSED_F, PARSED_F]),
        ),
        (
            QWEN,
            tagged(f'{{"name":"g","arguments":{TRICKY_ARGUMENTS}}}'),
            ("", "", [("g", TRICKY_ARGUMENTS)]),
        ),
        (QWEN, tagged('{"arguments": {"a": 1}, "name": "f"}'), ("", "", [PARSED_F])),
        (QWEN, tagged('{"name": "f"}'), ("", "", [("f", "{}")])),
        (QWEN, tagged(r'{"name": "f", "arguments": "{\"a\": 1}"}'), ("", "", [PARSED_F])),
        (QWEN, tagged(CALL_F[:-1]) + tagged(CALL_F), ("", "", [PARSED_F, PARSED_F])),
        (QWEN, tagged(CALL_F)[:-5], ("", "", [PARSED_F])),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [("f", '{"a')])),
        (QWEN, '<tool_call>{"nam', ("", '<tool_call>{"nam', [])),
        (QWEN, "Use\n<tool_call> tags <tool", ("", "Use\n<tool_call> tags <tool", [])),
        (QWEN, tagged("{oops}"), ("", tagged("{oops}"), [])),
        (LLAMA, LLAMA_F, ("", "", [PARSED_F])),
        (LLAMA, f"{LLAMA_F}; {LLAMA_F}\n{LLAMA_F}", ("", "", [PARSED_F] * 3)),
        (LLAMA, '{"type": "function", ' + LLAMA_F[1:], ("", "", [PARSED_F])),
        (LLAMA, ' {"name": "Ann", "pets": {}} ok', ("", ' {"name": "Ann", "pets": {}} ok', [])),
        (LLAMA, f"Send {LLAMA_F}", ("", f"Send {LLAMA_F}", [])),
    ],
)
def test_every_cut_parses_alike(layout, output, expected):
    for pieces in cuts(output):
        assert parse(layout, pieces) == expected
        assert parse(layout, [*pieces, ""]) == expected


LAYOUTS = [QWEN, OPENED, LLAMA, ReplyLayout(Hermes.reasoning, True, Hermes(), TOOLS)]
FRAGMENTS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool", CALL_F, LLAMA_F, CALL_F[:27]],
    *'{}[]"\\<; \na',
]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(LAYOUTS), st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_any_text_parses_alike_whole_and_by_character(layout, fragments):
    output = "".join(fragments)
    whole = parse(layout, [output])
    assert parse(layout, [*output, ""]) == whole == parse(layout, [*fragments, ""])
    reasons = layout.starts_in_reasoning or output.lstrip().startswith("<think>")
    if not reasons and not whole[2]:
        assert whole[1] == output
