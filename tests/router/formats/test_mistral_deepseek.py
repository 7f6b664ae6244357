"""What Mistral's and DeepSeek's models write besides their templates' own form of a call."""

# ruff: noqa: RUF001

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.router.formats.base import ReplyLayout
from longstride.router.formats.deepseek import DeepSeekV3
from longstride.router.formats.mistral import Mistral
from longstride.router.formats.parser import ReplyParser
from longstride.v1.inference_pb2 import GenerateResponse
from tests.router.formats.scripted_model import TOOLS as API_TOOLS
from tests.router.formats.scripted_model import ScriptedModel, tool_calls
from tests.router.formats.test_parser import CALL_F, PARSED_F, QWEN, TOOLS, parse
from tests.router.harness import HI, ScriptedScheduler, cuts, serving
from tests.router.text.chat_models import template_folder

MISTRAL = ReplyLayout(Mistral.reasoning, tool_format=Mistral(), tools=TOOLS)
DEEPSEEK = ReplyLayout(DeepSeekV3.reasoning, tool_format=DeepSeekV3(), tools=TOOLS)
CALLS, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
A = PARSED_F[1]
QUOTING = r'{"a": "[TOOL_CALLS]g[ARGS]{} ``` \" ' + END + '"}'


@pytest.mark.parametrize(
    ("layout", "reply", "expected"),
    [
        (MISTRAL, f"[THINK]A[/THINK]B[TOOL_CALLS]f[ARGS]{A}C", ("A", "BC", [PARSED_F])),
        (MISTRAL, f"[TOOL_CALLS] f {A}\n[TOOL_CALLS][{CALL_F}]", ("", "", [PARSED_F] * 2)),
        (MISTRAL, f"[TOOL_CALLS]f[ARGS]{QUOTING}", ("", "", [("f", QUOTING)])),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"a": "cu', ("", "", [("f", '{"a": "cu')])),
        (MISTRAL, '[TOOL_CALLS][{"arguments": {"a": 1}, "name": "f"}', ("", "", [PARSED_F])),
        (MISTRAL, f'[TOOL_CALLS][{CALL_F}, {{"b": 2}}]', ("", '{"b": 2}]', [PARSED_F])),
        (MISTRAL, "[THINK]Use [TOOL_CALLS]h{}.[/THINK]B", ("Use [TOOL_CALLS]h{}.", "B", [])),
        (MISTRAL, "[TOOL_CALLS][1] [TOOL_CALLS]f[AR", ("", "[TOOL_CALLS][1] [TOOL_CALLS]f[AR", [])),
        (DEEPSEEK, f"B{CALLS}{CALL}function{SEP}f\n{A}{END}{CALLS_END}C", ("", "BC", [PARSED_F])),
        (DEEPSEEK, f"{CALLS}{CALL}f{SEP}```json\n{A}\n``", ("", "", [PARSED_F])),
        (DEEPSEEK, f"{CALLS}{CALL}function{SEP}{A}{END}", ("", "", [("function", A)])),
        (DEEPSEEK, f"{CALLS}{CALL}f{SEP}{QUOTING}{END}", ("", "", [("f", QUOTING)])),
        (DEEPSEEK, f"{CALLS}{CALL}f{SEP}{A}{END}{CALL}g", ("", f"{CALL}g", [PARSED_F])),
        (DEEPSEEK, f"{CALLS}{CALL}f{SEP}no", ("", f"{CALLS}{CALL}f{SEP}no", [])),
        (QWEN, f"<tool_call>[{CALL_F}, {CALL_F}]</tool_call>", ("", "", [PARSED_F] * 2)),
        (QWEN, "<tool_call>[]</tool_call>", ("", "<tool_call>[]</tool_call>", [])),
    ],
    ids=range(16),
)
def test_a_reply_parses_alike_at_every_cut(layout, reply, expected):
    for pieces in cuts(reply):
        assert parse(layout, pieces) == expected


PARTS = [*'f{}[], \n"', A, CALL_F, "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
PARTS += [CALLS, CALLS_END, CALL, SEP, END, f"{CALLS}{CALL}f{SEP}", "```json", "```", "<think>"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([MISTRAL, DEEPSEEK]), st.lists(st.sampled_from(PARTS), min_size=1))
def test_any_reply_parses_alike_whole_and_by_the_character(layout, parts):
    reply = "".join(parts)
    whole = parse(layout, [reply])
    assert parse(layout, reply) == whole
    if not whole[2] and not reply.lstrip().startswith(layout.reasoning.start):
        assert whole[1] == reply


@pytest.mark.parametrize(
    ("layout", "head"), [(MISTRAL, "[TOOL_CALLS]f[ARGS]"), (DEEPSEEK, f"{CALLS}{CALL}f{SEP}")]
)
def test_arguments_stream_before_the_call_ends(layout, head):
    ReplyParser(layout).parse(head + '{"a": "b', False, response := GenerateResponse())
    assert [(each.name, each.arguments) for each in response.tool_calls] == [("f", '{"a": "b')]


def test_a_tool_loop_on_nemos_tokenizer_has_the_ids_of_mistrals_own_library(tmp_path):
    library = pytest.importorskip("mistral_common")
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tekken = str(Path(library.__file__).parent / "data/tekken_240718.json")
    template = (template_folder() / "mistral_nemo.jinja").read_text()
    tokenizer = convert_tekken_tokenizer(tekken, template)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "tekken.json").unlink(missing_ok=True)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    scheduler = ScriptedScheduler(str(tmp_path))
    scheduler.replica.vocab_size = len(tokenizer)
    tools = [{"type": "function", "function": API_TOOLS[0]["function"].copy()}]
    tools[0]["function"]["description"] = "Tells the weather"
    reply = '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcdefgh1"}]'
    with serving(tmp_path, [scheduler]) as server:
        model = ScriptedModel(server, tokenizer)
        message = model.chat(reply, tools=tools, tool_choice="required").message
        assert model.allows(reply) and not model.allows("Hello")
        assert tool_calls(message) == [("weather", {"city": "Oslo"})] and not message.content
        (made,) = message.tool_calls
        assert re.fullmatch("[a-zA-Z0-9]{9}", made.id)
        answer = {"role": "assistant", "tool_calls": [made.model_dump()]}
        messages = [*HI, answer, {"role": "tool", "tool_call_id": made.id, "content": "17"}]
        assert model.chat("Mild.", messages=messages, tools=tools).message.content == "Mild."
        request = ChatCompletionRequest.from_openai(messages, tools)
        expected = MistralTokenizer.from_file(tekken).encode_chat_completion(request).tokens
        assert server.job.prompt == expected
