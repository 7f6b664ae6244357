"""The Messages API, against the types and the stream accumulator of Anthropic's SDK."""

import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from longstride.v1.job_pb2 import FINISH_ABORT, FINISH_ERROR, Run
from tests.router.api.block_apis import (
    CLOCK,
    THOUGHT,
    TOOL_REPLY,
    WEATHER,
    post,
    read_events,
    say,
    thinking_model,
    validate,
)
from tests.router.api.block_apis import MESSAGES_TOOLS as TOOLS
from tests.router.harness import CONTEXT, HI, bare_model, cuts, serving, wait_for

PATH = "/v1/messages"
BASE = {"model": "smol", "max_tokens": 200, "messages": HI}
EXPECTED = ["I need both.", "Let me see.", ("weather", {"city": "Zürich 🏔"}), ("clock", {})]


@pytest.fixture(scope="module")
def model():
    with thinking_model() as model:
        yield model


def whole(model, /, **body):
    status, message = post(model, PATH, BASE | body)
    assert status == 200, message
    return validate(Message, message)


def streamed(model, **body):
    with model.server.anthropic.messages.stream(**BASE | body) as stream:
        return stream.get_final_message()


def contents(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)
        for block in message.content
    ]


def test_events_come_in_order_at_every_cut(model):
    deltas = "(thinking_delta0 )+signature_delta0 ", "(text_delta1 )+", "(input_json_delta2 )+"
    blocks = "".join(
        f"content_block_start{index} {inner}content_block_stop{index} "
        for index, inner in enumerate([*deltas, "(input_json_delta3 )+"])
    )
    scheduler = model.server.scheduler
    for scheduler.runs in cuts(model.ids(TOOL_REPLY)):
        events = read_events(model.server.http(PATH, BASE | {"tools": TOOLS, "stream": True})[1])
        for event in events:
            validate(RawMessageStreamEvent, event)
        names = (f"{e.get('delta', e).get('type', e['type'])}{e.get('index', '')}" for e in events)
        assert re.fullmatch(f"message_start {blocks}message_delta message_stop", " ".join(names))
        assert contents(streamed(model, tools=TOOLS)) == EXPECTED


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_message_has_its_blocks_and_usage(model, ask):
    say(model, TOOL_REPLY)
    message = ask(model, tools=TOOLS)
    assert (contents(message), message.stop_reason) == (EXPECTED, "tool_use")
    assert message.content[0].signature
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (
        len(model.server.job.prompt) - 1,
        1,
    )
    assert usage.output_tokens == len(model.ids(TOOL_REPLY))
    assert usage.output_tokens_details.thinking_tokens == len(model.ids(THOUGHT)) - 1


@pytest.mark.parametrize("ask", [whole, streamed])
def test_stop_reasons(model, ask):
    def ending(**body):
        message = ask(model, **body)
        return *contents(message), message.stop_reason, message.stop_sequence

    say(model, "One two three")
    assert ending() == ("One two three", "end_turn", None)
    assert ending(stop_sequences=["x", " two"]) == ("One", "stop_sequence", " two")
    assert ending(max_tokens=2) == ("One two", "max_tokens", None)
    assert ending(max_tokens=0) == ("max_tokens", None)
    model.server.scheduler.runs = [model.ids("a")[:1] * CONTEXT]
    assert ending(max_tokens=64_000)[1] == "model_context_window_exceeded"


def test_a_calls_input_is_an_object_with_every_digit(model):
    say(model, WEATHER.replace('"Zürich 🏔"', "0.12345678901234567890123"))
    assert "0.12345678901234567890123}" in model.server.http(PATH, BASE | {"tools": TOOLS})[1]
    message = whole(model, tools=TOOLS, max_tokens=len(model.ids(WEATHER)) - 8)
    assert message.stop_reason == "max_tokens"
    assert message.content[0].input["INVALID_JSON"].startswith('{"city":')


def test_a_final_assistant_message_is_continued(model):
    say(model, " is Oslo.")
    message = whole(model, messages=[*HI, {"role": "assistant", "content": "The city"}])
    assert model.prompt().endswith("The city") and contents(message) == [" is Oslo."]
    whole(model, messages=[*HI, {"role": "assistant", "content": ""}])
    assert model.prompt().endswith("Hi<|im_end|>\n<|im_start|>assistant\n")


def test_results_come_in_blocks_and_may_be_errors(model):
    say(model, "Hello")
    calls = [{"type": "tool_use", "id": id, "name": "clock", "input": {}} for id in "ab"]
    lines = [{"type": "text", "text": text} for text in ("It is", "noon")]
    lines.append({"type": "tool_reference", "tool_name": "clock"})
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": lines},
        {"type": "tool_result", "tool_use_id": "b", "content": "Broken", "is_error": True},
        {"type": "text", "text": "Thanks"},
    ]
    turns = [{"role": "assistant", "content": [call]} for call in calls]
    whole(model, tools=TOOLS, messages=[*HI, *turns, {"role": "user", "content": results}])
    assert f"{CLOCK}\n{CLOCK}" in model.prompt()
    assert re.search(
        r"(?s)>\nIt is\nnoon\nThe tool clock is available.\n<.*>\nError: Broken\n<.*user\nThanks<",
        model.prompt(),
    )


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ({"type": "any"}, [WEATHER, CLOCK, f"{WEATHER}\n{CLOCK}"]),
        ({"type": "tool", "name": "clock"}, [CLOCK]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["Hi", WEATHER, CLOCK]),
    ],
)
def test_tool_choice_restricts_the_reply(model, choice, allowed):
    say(model, THOUGHT + CLOCK)
    whole(model, tools=TOOLS, tool_choice=choice)
    replies = ["Hi", WEATHER, CLOCK, f"{WEATHER}\n{CLOCK}"]
    assert [reply for reply in replies if model.allows(THOUGHT + reply)] == allowed


def test_the_sdk_parses_structured_output(model):
    class Place(pydantic.BaseModel):
        city: str

    say(model, reply := f'{THOUGHT}{{"city":"Oslo"}}')
    assert streamed(model, output_format=Place).parsed_output == Place(city="Oslo")
    assert model.allows(reply) and not model.allows(f"{THOUGHT}{{}}")
    whole(model, output_format={"type": "json_schema", "schema": {"type": "integer"}})
    assert model.allows(f"{THOUGHT}7") and not model.allows(reply)


def test_thinking_overrides_the_servers_default():
    with thinking_model(chat_template_kwargs='{"enable_thinking": false}') as model:

        def thinks(**body):
            whole(model, **body)
            return not model.prompt().endswith("</think>\n\n")

        say(model, "Hello")
        assert not thinks()
        assert thinks(thinking={"type": "enabled", "budget_tokens": 1024})
        assert thinks(thinking={"type": "adaptive"}, output_config={"effort": "high"})
        assert not thinks(thinking={"type": "disabled"}, output_config={"effort": "high"})


def test_a_request_in_claude_codes_shape_keeps_its_prefix(model):
    say(model, "Hello")
    cached = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    whole(model, system="Be brief.")
    plain = model.prompt()
    model.server.anthropic.beta.messages.create(
        **BASE | {"max_tokens": 128_000},
        system=[{"type": "text", "text": "x-anthropic-billing-header: cch=1f;"}, cached],
        metadata={"user_id": "me"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        betas=["context-management-2025-06-27"],
    )
    assert model.prompt() == plain


def test_tokens_are_counted_even_beyond_the_context(model):
    say(model, "Hello")
    body = {"model": "smol", "messages": HI, "system": "Be brief.", "tools": TOOLS}
    count = model.server.anthropic.messages.count_tokens
    whole(model, **body)
    num_jobs = len(model.server.scheduler.jobs)
    assert count(**body).input_tokens == len(model.server.job.prompt)
    assert count(**body | {"system": "word " * CONTEXT}).input_tokens > CONTEXT
    assert len(model.server.scheduler.jobs) == num_jobs


@pytest.mark.parametrize(
    ("finish", "kind"), [(FINISH_ERROR, "api_error"), (FINISH_ABORT, "overloaded_error")]
)
def test_a_stream_that_fails_or_is_aborted_ends_with_an_error(model, finish, kind):
    server = model.server
    server.scheduler.runs = [model.ids("Well")[:-1]]
    with server.anthropic.messages.stream(**BASE) as stream:
        server.scheduler.send(server.scheduler.ids[-1], Run(finish=finish, error="NaN"))
        with pytest.raises(anthropic.APIStatusError) as caught:
            stream.until_done()
    assert validate(ErrorResponse, caught.value.body).error.type == kind


def test_keys_come_in_either_header(tmp_path):
    (tmp_path / "keys").write_text("secret")
    with serving(**bare_model(tmp_path), api_key_file=str(tmp_path / "keys")) as server:

        def refusal(**headers):
            return server.http(PATH, BASE | {"model": "other"}, headers)

        for headers in (
            {"x-api-key": "secret"},
            {"Authorization": "Bearer secret", "x-api-key": "a"},
        ):
            status, text = refusal(**headers)
            assert status == 404 and "not_found_error" in text
        for headers in {"x-api-key": "wrong"}, {}:
            status, text = refusal(**headers)
            assert status == 401 and "authentication_error" in text


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "data": "AA=="}}


@pytest.mark.parametrize(
    ("body", "start"),
    [
        (user(IMAGE), "messages.0.content.0.type is image input"),
        (
            user({"type": "tool_result", "content": [IMAGE]}),
            "messages.0.content.0.content.0.type is image",
        ),
        (user({"type": "document"}), "messages.0.content.0.type is not supported: send text"),
        (user({"type": "tool_use"}), "messages.0.content.0 is a tool_use block"),
        (user({"type": "text", "text": 1}), "messages.0.content.0.text must be a string"),
        (user(*[1] * 500_000), "messages.0.content.0 must be an object"),
        (user(), "messages must have some content"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role must be"),
        ({"messages": [{"role": "user"}]}, "messages.0.content is required"),
        ({"messages": HI * 10_001}, "messages may have at most"),
        ({"system": 7}, "system must be"),
        ({"system": "word " * CONTEXT}, "prompt is too long"),
        (
            {"tools": [{"type": "web_search_20250305"}]},
            "tools.0.type is not supported: this server",
        ),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported: run tools in the client"),
        ({"thread": {"type": "continue"}}, "thread is not supported: this server stores nothing"),
        ({"compaction": {"type": "summarize"}}, "compaction is not supported: ask the model"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice must name one"),
        ({"stop_sequences": [1] * 500_000}, "stop_sequences.0 is not valid"),
        ({"stop_sequences": ["a" * 300]}, "stop_sequences strings may"),
        ({"max_tokens": -1}, "max_tokens must be"),
        ({"output_config": {"effort": "vast"}}, "output_config.effort must be"),
    ],
)
def test_refusals_name_the_callers_field(model, body, start):
    status, reply = post(model, PATH, BASE | body)
    error = validate(ErrorResponse, reply).error
    assert (status, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(start)


def test_an_aborted_request_is_no_whole_message(model):
    scheduler = model.server.scheduler
    scheduler.runs, num_jobs = [], len(scheduler.jobs)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, model, PATH, BASE)
        wait_for(lambda: len(scheduler.jobs) > num_jobs)
        scheduler.send(scheduler.ids[-1], Run(token_ids=[7], finish=FINISH_ABORT))
        status, body = reply.result()
    assert (status, body["error"]["type"]) == (503, "overloaded_error")


def test_a_prefill_and_its_continuation_are_one_text(model):
    say(model, "Hello")
    pieces = [{"role": "assistant", "content": text} for text in ("The ci", "ty is")]
    whole(model, messages=[*HI, *pieces])
    assert model.prompt().endswith("The city is")
    status, reply = post(model, PATH, BASE | {"messages": [*HI, *pieces, *user()["messages"]]})
    assert (status, reply["error"]["message"]) == (400, "messages.3.content must not be empty")


def test_a_stop_sequence_inside_a_call_is_no_tool_use(model):
    say(model, WEATHER)
    message = whole(model, tools=TOOLS, stop_sequences=["rich"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "rich")


def test_the_model_sees_a_failed_status_and_a_tools_examples(model):
    say(model, "Hello")
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Broken", "status": "failed"}
    whole(model, tools=[TOOLS[0] | {"input_examples": [{"city": "Bergen"}]}], **user(result))
    assert "Error: Broken" in model.prompt() and "Bergen" in model.prompt()
    assert post(model, PATH, BASE | user(result | {"status": "running"}))[0] == 400


def test_a_system_message_can_expire_and_set_the_effort(model):
    say(model, "Hello")
    reminder = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    whole(model, messages=[*HI, reminder])
    assert "Hurry." in model.prompt()
    whole(model, messages=[*HI, reminder, {"role": "assistant", "content": "Yes"}, *HI])
    assert "Hurry." not in model.prompt()
    whole(model, messages=[*HI, {"role": "system", "output_config": {"effort": "none"}}])
    assert model.prompt().endswith("</think>\n\n")
