"""Every part of a conversation reaches the request unchanged, or is refused by name."""

import json
from decimal import Decimal

import pytest
from openai.types.chat import ParsedChatCompletionMessage

from longstride.router.api.openai_chat import ChatBody
from longstride.router.api.openai_completions import CompletionBody
from longstride.router.errors import ApiError, json_object
from longstride.rpc.conversation import FieldError
from longstride.rpc.messages import build_request

HI = [{"role": "user", "content": "Hi"}]
ANSWER = {"type": "text", "text": "Four."}
FUNCTION = {"name": "f", "arguments": "{}"}


def over_http(messages=HI, **options):
    return ChatBody.parse(json.dumps({"messages": messages, **options}).encode()).request()


def in_python(messages=HI, **options):
    return build_request(messages, options)


http_and_python = pytest.mark.parametrize("read", [over_http, in_python])


@http_and_python
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "a\nb"},
        {"reasoning": "a\nb", "reasoning_content": None},
        {"thinking": "a\nb"},
        {"provider_specific_fields": {"refusal": None, "reasoning": "a\nb"}},
        {"reasoning": {"content": "a\nb"}},
        {"reasoning_text": "a\nb", "reasoning_opaque": "x"},
        {"reasoning": "a", "thinking": "b"},
        {
            "reasoning_details": [
                {"type": "reasoning.text", "text": "a", "format": "unknown", "index": 0},
                {"type": "reasoning.encrypted", "data": "x"},
                {"type": "reasoning.summary", "summary": "b"},
            ]
        },
        {"reasoning": "a\nb", "reasoning_details": [{"text": "a\n"}, {"text": "b"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "a\nb", "signature": "x"}]},
        {"content": [{"type": "thinking", "thinking": "a\nb"}, ANSWER]},
        {"content": [{"type": "reasoning", "text": "a\nb"}, ANSWER]},
        {"content": [{"type": "thinking", "thinking": [{"text": "a"}, {"text": "b"}]}, ANSWER]},
        {"content": [{"type": "redacted_thinking", "data": "x"}, ANSWER], "reasoning": "a\nb"},
        {"content": [{"text": "a\nb", "thought": True}, ANSWER]},
        {"content": None, "refusal": "Four.", "reasoning": "a\nb"},
    ],
)
def test_reasoning_however_it_is_spelled(read, fields):
    [message] = read([{"role": "assistant", "content": "Four.", **fields}]).messages
    assert (message.reasoning_content, message.content) == ("a\nb", "Four.")


@http_and_python
def test_a_reply_can_be_sent_back_as_the_sdk_dumps_it(read):
    function = FUNCTION | {"parsed_arguments": {"a": 1}}
    call = {"id": "1", "type": "function", "index": 3, "function": function}
    reply = ParsedChatCompletionMessage(
        role="assistant", content="a", annotations=[], tool_calls=[call], parsed={"a": 1}
    )
    plain = {"role": "assistant", "content": "a", "tool_calls": [{"id": "1", **FUNCTION}]}
    assert read([reply.model_dump()]).messages == in_python([plain]).messages


def test_langchains_notes_on_a_part_are_ignored():
    part = {"type": "text", "text": "Hi", "id": "lc_1", "extras": {"signature": "a"}}
    assert in_python([{"role": "user", "content": [part]}]) == in_python(HI)


@http_and_python
@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"prefix": True}, "prefix"),
        ({"images": ["aGk="]}, "images"),
        ({"function_call": FUNCTION}, "function_call"),
        ({"reasoning": 5}, "reasoning"),
        ({"content": 5}, "content"),
        ({"content": [{"type": "image_url", "text": "a"}]}, "content.0.type"),
        ({"content": [ANSWER | {"image_url": "a"}]}, "content.0.image_url"),
        ({"tool_calls": [{"type": "custom", "function": FUNCTION}]}, "tool_calls.0.type"),
        ({"tool_calls": [{"name": "f", "args": {"a": 1}}]}, "tool_calls.0.args"),
        ({"tool_calls": [{"name": "f", "arguments": 0}]}, "tool_calls.0.arguments"),
    ],
)
def test_what_a_message_cannot_keep_is_refused_by_name(read, fields, path):
    with pytest.raises((ApiError, FieldError), match=rf"^messages\.1\.{path} "):
        read([*HI, {"role": "assistant", **fields}])


@http_and_python
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"content": [ANSWER, {"type": "image_url", "image_url": {}}]}, "content.1.type is image"),
        ({"content": [{"type": "video", "video": "a.mp4"}]}, "content.0.type is video"),
        ({"content": [{"type": "input_audio"}]}, "content.0.type is audio"),
        ({"content": [{"image": "a.png"}]}, "content.0.image is image"),
        ({"content": [ANSWER | {"video": "a.mp4"}]}, "content.0.video is video"),
        ({"content": "Hi", "audio": {"id": "a"}}, "audio is audio"),
    ],
)
def test_media_are_refused_by_name(read, role, fields, message):
    with pytest.raises((ApiError, FieldError), match=rf"^messages\.1\.{message} input"):
        read([*HI, {"role": role, **fields}])


@http_and_python
def test_a_tool_loses_no_field(read):
    tool = {"type": "function", "function": {"name": "f"}, "cache_control": {"type": "ephemeral"}}
    assert read(tools=[tool | {"strict": True}]).tools[0].strict
    for name, value in ("input_schema", {"type": "object"}), ("strict", "false"):
        with pytest.raises((ApiError, FieldError), match=rf"^tools\.0\.function\.{name} "):
            read(tools=[{"function": {"name": "f", name: value}}])


def test_the_client_refuses_an_unknown_field_since_it_has_no_header_to_list_it_in():
    with pytest.raises(FieldError, match=r"^messages\.0\.reasoning\.steps "):
        in_python([{"role": "assistant", "reasoning": {"steps": ["a"]}}])


def test_the_client_refuses_two_choices_of_tool():
    assert in_python(required_tool="f", tool_choice="required").required_tool == "f"
    with pytest.raises(ValueError, match="only one"):
        in_python(required_tool="f", tool_choice="none")


@pytest.mark.parametrize(
    "number", ["123456789012345678901234567890", "0.12345678901234567890123", "1E+400", "0.1"]
)
def test_no_digit_changes(number):
    value = {"const": "NUMBER"}
    call = {"function": {"name": "f", "arguments": value}}
    body = {
        "messages": [{"role": "assistant", "tool_calls": [call]}],
        "tools": [{"function": {"name": "f", "parameters": value}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": value}},
        "chat_template_kwargs": value,
    }
    request = ChatBody.parse(json.dumps(body).replace('"NUMBER"', number).encode()).request()
    assert {
        request.messages[0].tool_calls[0].arguments,
        request.tools[0].parameters,
        request.json_schema,
        request.chat_template_kwargs,
        in_python(json_schema={"const": Decimal(number)}).json_schema,
    } == {f'{{"const": {number}}}'}


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [True, False]},
        {"prompt": [["1", "2"]]},
        {"max_tokens": True},
        {"temperature": False},
        {"n": True},
        {"logprobs": True},
        {"stop_token_ids": [True]},
        {"logit_bias": {"1": True}},
    ],
)
def test_nothing_is_taken_for_a_number_that_is_not_one(fields):
    with pytest.raises(ApiError, match=f"^{next(iter(fields))}"):
        CompletionBody.parse(json.dumps({"prompt": "a", **fields}).encode())


def test_numbers_and_flags_may_be_written_loosely_where_the_meaning_is_plain():
    body = b'{"prompt": "a", "max_tokens": 5.0, "seed": "7", "top_p": 0.10000000000000001,'
    request = CompletionBody.parse(body + b'"logprobs": false}').request()
    assert (request.max_tokens, request.seed, request.top_p) == (5, 7, 0.1)
    assert not request.HasField("logprobs")


@http_and_python
def test_a_lone_surrogate_becomes_a_replacement_character(read):
    def request(text):
        call = {"id": text, "function": {"name": text, "arguments": {text: [text]}}}
        message = {"role": "assistant", "content": [{"text": text}], "reasoning": text}
        return read(
            [message | {"tool_calls": [call]}, {"role": "tool", "content": text, "name": text}],
            tools=[{"function": {"name": "f", "description": text, "parameters": {text: text}}}],
            chat_template_kwargs={text: text},
            **dict.fromkeys(["stop", "regex", "cache_salt"], text),
        )

    assert request("\udf89 🎉 \\ud83c \ud83c") == request("\ufffd 🎉 \\ud83c \ufffd")


def test_a_lone_surrogate_in_a_prompt_or_inside_a_string_of_json():
    assert build_request("a\ud83c", {}).prompt == "a\ufffd"
    assert json_object("arguments", r'{"a": "\ud83c\udf89\uD83C"}') == {"a": "🎉\ufffd"}
