import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.router.formats.parser import ReplyParser
from longstride.router.text.chat import HERMES, LLAMA, Reply, Thinking
from longstride.v1.inference_pb2 import GenerateResponse
from tests.router.harness import cuts

NAMES = frozenset("fg")
QWEN = Reply(Thinking.MAYBE, HERMES, NAMES)
BEGUN = Reply(Thinking.BEGUN)
META = Reply(Thinking.NEVER, LLAMA, NAMES)
TRICKY = r'{"a": "}\" </tool_call> \\", "b": [{"c": {}}]}'


def parse(reply, pieces):
    parser, reasoning, text, calls = ReplyParser(reply), "", "", []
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


def tag(call):
    return f"<tool_call>\n{call}\n</tool_call>"


F = '{"name": "f", "arguments": {"a": 1}}'
LLAMA_F = '{"name": "f", "parameters": {"a": 1}}'
CALL = ("f", '{"a": 1}')
OTHER = F.replace('"f"', '"other"')
QUOTED = tag('{"name": <function-name>, "arguments": <args-json-object>}')
EXACT = '{"é": 0.12345678901234567890123,"a":1e400, "a": 1.10}'


@pytest.mark.parametrize(
    ("reply", "output", "expected"),
    [
        (QWEN, "<think>\nA\n\nB\n</think>\n\n  C\n", ("A\n\nB", "  C\n", [])),
        (QWEN, "<think>\n\n</think>\n\nC", ("", "C", [])),
        (QWEN, "<think>Cut at </thi", ("Cut at </thi", "", [])),
        (QWEN, " <thin air> <think>", ("", " <thin air> <think>", [])),
        (QWEN, f"<think>A\n{tag(F)}\n</think>", ("A", "", [CALL])),
        (QWEN, f"<think>A\n{tag(F)}\n{tag(F)}", ("A", "", [CALL, CALL])),
        (QWEN, f"<think>A {tag(F)} B\n</think>\n\nC", ("A B", "C", [CALL])),
        (QWEN, f"<think>A{tag(F)}</think>\n\n{tag(F)}", ("A", "", [CALL])),
        (
            QWEN,
            f"<think>{tag(F)}</think>{tag(OTHER)}{tag(F)}",
            ("", "", [CALL, ("other", CALL[1])]),
        ),
        (QWEN, f"<think>A{tag(F)}\nDone.", ("A", "Done.", [CALL])),
        (QWEN, "<think>" + tag('{"arguments": {"a": 1}, "name": "f"}'), ("", "", [CALL])),
        (QWEN, "<think>Use <tool_call>\n</think>B", ("Use <tool_call>", "B", [])),
        (QWEN, f"<think>{QUOTED}</think>B", (QUOTED, "B", [])),
        (QWEN, f"<think>{tag(OTHER)}</think>B", (tag(OTHER), "B", [])),
        (QWEN, '<think><tool_call>{" opens it</think>B', ('<tool_call>{" opens it', "B", [])),
        (BEGUN, f"{tag(F)}</think>B", (tag(F), "B", [])),
        (BEGUN, "\n<think>\nA\n</think>B", ("A", "B", [])),
        (BEGUN, " A <think></think>B", (" A <think>", "B", [])),
        (QWEN, tag(f'{{"arguments": {EXACT}, "name": "f"}}'), ("", "", [("f", EXACT)])),
        (QWEN, tag('{"name": "f", "arguments": null}'), ("", "", [("f", "{}")])),
        (QWEN, tag('{"name": "f", "a": 1}'), ("", tag('{"name": "f", "a": 1}'), [])),
        (QWEN, tag(F[:-1] + ', "b": 2}'), ("", ', "b": 2}', [CALL])),
        (QWEN, tag(F[:-1] + ', "id": "call_1"}'), ("", "", [CALL])),
        (QWEN, '<tool_call>{"oops' + tag(F), ("", '<tool_call>{"oops', [CALL])),
        (QWEN, tag(F.replace("1", '"x\ny"')), ("", "", [("f", '{"a": "x\ny"}')])),
        (BEGUN, "A</think>B</think>", ("A", "B</think>", [])),
        (QWEN, f"<think>A</think>\n\n{tag(F)}", ("A", "", [CALL])),
        (QWEN, f"One.\n\n{tag(F)}\n{tag(F)}\nTwo.", ("", "One.Two.", [CALL, CALL])),
        (QWEN, tag(f'{{"name":"g","arguments":{TRICKY}}}'), ("", "", [("g", TRICKY)])),
        (QWEN, tag('{"arguments": {"a": 1}, "name": "f"}'), ("", "", [CALL])),
        (QWEN, tag('{"name": "f"}'), ("", "", [("f", "{}")])),
        (QWEN, tag(r'{"name": "f", "arguments": "{\"a\": 1}"}'), ("", "", [CALL])),
        (QWEN, tag(F[:-1]) + tag(F), ("", "", [CALL, CALL])),
        (QWEN, tag(F)[:-5], ("", "", [CALL])),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [("f", '{"a')])),
        (QWEN, '<tool_call>{"nam', ("", '<tool_call>{"nam', [])),
        (QWEN, "Use\n<tool_call> tags <tool", ("", "Use\n<tool_call> tags <tool", [])),
        (QWEN, tag("{oops}"), ("", tag("{oops}"), [])),
        (META, LLAMA_F, ("", "", [CALL])),
        (META, f"{LLAMA_F}; {LLAMA_F}\n{LLAMA_F}", ("", "", [CALL] * 3)),
        (META, '{"type": "function", ' + LLAMA_F[1:], ("", "", [CALL])),
        (META, ' {"name": "Ann", "pets": {}} ok', ("", ' {"name": "Ann", "pets": {}} ok', [])),
        (META, f"Send {LLAMA_F}", ("", f"Send {LLAMA_F}", [])),
    ],
)
def test_every_cut_parses_alike(reply, output, expected):
    for pieces in cuts(output):
        assert parse(reply, pieces) == expected
        assert parse(reply, [*pieces, ""]) == expected


REPLIES = [QWEN, BEGUN, META, Reply(Thinking.BEGUN, HERMES, NAMES)]
FRAGMENTS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool", F, LLAMA_F, F[:27]],
    *'{}[]"\\<; \na',
]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(REPLIES), st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_any_text_parses_alike_whole_and_by_character(reply, fragments):
    output = "".join(fragments)
    whole = parse(reply, [output])
    assert parse(reply, [*output, ""]) == whole == parse(reply, [*fragments, ""])
    reasons = reply.thinking is Thinking.BEGUN or output.lstrip().startswith("<think>")
    if not reasons and not whole[2]:
        assert whole[1] == output
