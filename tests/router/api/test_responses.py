"""The Responses API, against the types and the stream accumulator of OpenAI's SDK."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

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
from tests.router.api.block_apis import RESPONSES_TOOLS as TOOLS
from tests.router.formats.scripted_model import CITY
from tests.router.harness import CONTEXT, HI, cuts

PATH = "/v1/responses"
LOGPROBS = ["message.output_text.logprobs"]


@pytest.fixture(scope="module")
def model():
    with thinking_model() as model:
        yield model


def whole(model, /, **body):
    status, response = post(model, PATH, {"input": "Hi"} | body)
    assert status == 200, response
    return validate(Response, response)


def stream(model, **body):
    status, text = model.server.http(PATH, {"input": "Hi", "stream": True} | body)
    assert status == 200, text
    return checked_events(text)


def checked_events(text):
    events = [validate(ResponseStreamEvent, event) for event in read_events(text)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def contents(response):
    return [
        (item.name, item.arguments) if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]


EXPECTED = ["I need both.", "Let me see.", ("weather", '{"city": "Zürich 🏔"}'), ("clock", "{}")]


def test_events_come_in_order_and_add_up_at_every_cut(model):
    def item(name, has_part=True):
        inner = f"({name}.delta )+{name}.done "
        inner = f"content_part.added {inner}content_part.done " if has_part else inner
        return f"output_item.added {inner}output_item.done "

    call = item("function_call_arguments", has_part=False)
    order = f"created in_progress {item('reasoning_text')}{item('output_text')}{call * 2}completed"
    scheduler = model.server.scheduler
    for scheduler.runs in cuts(model.ids(TOOL_REPLY)):
        events = stream(model, tools=TOOLS)
        assert re.fullmatch(order, " ".join(e.type.removeprefix("response.") for e in events))
        response = events[-1].response
        assert contents(response) == EXPECTED
        assert [e.item for e in events if e.type.endswith("item.done")] == response.output
        assert len({item.id for item in response.output}) == 4
        for index, (item_, text) in enumerate(zip(response.output, EXPECTED, strict=True)):
            own = [e for e in events if getattr(e, "item_id", "") == item_.id]
            assert {event.output_index for event in own} == {index}
            deltas = "".join(event.delta for event in own if event.type.endswith(".delta"))
            assert deltas == (text if isinstance(text, str) else text[1])


def test_a_whole_response_has_the_items_the_usage_and_the_settings(model):
    say(model, TOOL_REPLY)
    response = whole(model, tools=TOOLS, instructions="100% brief", temperature=0.5, store=True)
    assert (contents(response), response.status) == (EXPECTED, "completed")
    assert (response.instructions, response.temperature) == ("100% brief", 0.5)
    assert [tool.name for tool in response.tools] == ["weather", "clock"]
    usage, prompt = response.usage, model.server.job.prompt
    assert (usage.input_tokens, usage.output_tokens) == (len(prompt), len(model.ids(TOOL_REPLY)))
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    assert usage.input_tokens_details.cached_tokens == 1
    assert usage.output_tokens_details.reasoning_tokens == len(model.ids(THOUGHT)) - 1


def test_text_stays_text_in_events(model):
    say(model, text := '%d %b "\u2028\n\ndata: x')
    assert stream(model, instructions=text)[-1].response.output_text == text


@pytest.mark.parametrize("kept", ["content", "encrypted_content", "summary"])
def test_reasoning_comes_back_from_whichever_field_a_client_keeps(model, kept):
    say(model, TOOL_REPLY)
    output = whole(model, tools=TOOLS, include=["reasoning.encrypted_content"]).to_dict()["output"]
    output[0]["summary"] = [{"type": "summary_text", "text": "I need both."}]
    output[0] = {"type": "reasoning", kept: output[0][kept]}
    result = {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "Sun"}
    whole(model, tools=TOOLS, input=[*HI, *output, result])
    assert TOOL_REPLY in model.prompt()


def test_the_sdk_parses_structured_output(model):
    class Place(pydantic.BaseModel):
        city: str

    say(model, f'{THOUGHT}{{"city":"Oslo"}}')
    with model.server.openai.responses.stream(
        model="smol", input="Hi", text_format=Place
    ) as events:
        assert events.get_final_response().output_parsed == Place(city="Oslo")
    assert model.allows(f'{THOUGHT}{{"city":"Oslo"}}') and not model.allows(f"{THOUGHT}{{}}")
    whole(model, text={"format": {"type": "json_object"}})
    assert model.allows(f"{THOUGHT}{{}}") and not model.allows(f"{THOUGHT}Hi")


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"tool_choice": "required"}, [WEATHER, CLOCK, f"{WEATHER}\n{CLOCK}"]),
        ({"tool_choice": {"type": "function", "name": "clock"}}, [CLOCK]),
        ({"parallel_tool_calls": False}, ["Hi", WEATHER, CLOCK]),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": TOOLS[1:]}},
            ["Hi", CLOCK],
        ),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]}},
            [CLOCK],
        ),
    ],
)
def test_tool_choice_restricts_the_reply(model, options, allowed):
    say(model, THOUGHT + CLOCK)
    whole(model, tools=TOOLS, **options)
    replies = ["Hi", WEATHER, CLOCK, f"{WEATHER}\n{CLOCK}"]
    assert [reply for reply in replies if model.allows(THOUGHT + reply)] == allowed


def test_a_namespace_is_part_of_the_name_that_the_model_sees(model):
    tools = [{"type": "namespace", "name": "home", "description": "Mine", "tools": TOOLS}]
    say(model, reply := THOUGHT + CLOCK.replace("clock", "home.clock"))
    output = stream(model, tools=tools)[-1].response.to_dict()["output"]
    assert (output[1]["namespace"], output[1]["name"]) == ("home", "clock")
    result = {"type": "function_call_output", "call_id": output[1]["call_id"], "output": "Noon"}
    whole(model, tools=tools, input=[*HI, *output, result])
    assert '"name": "home.weather"' in model.prompt() and reply in model.prompt()


def test_effort_none_turns_thinking_off(model):
    say(model, "Hello")
    whole(model, reasoning={"effort": "none", "summary": "auto"})
    assert model.prompt().endswith("<think>\n\n</think>\n\n")


def test_a_cut_off_reply_is_incomplete_and_can_be_continued(model):
    say(model, "One two three")
    events = stream(model, max_output_tokens=2)
    assert events[-1].type == "response.incomplete"
    for response in events[-1].response, whole(model, max_output_tokens=2):
        assert response.status == response.output[0].status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"
    output = response.to_dict()["output"]
    whole(model, input=[*HI, *output])
    assert model.prompt().endswith("One two")
    whole(model, input=[*HI, output[0] | {"status": "completed"}])
    assert model.prompt().endswith("<|im_start|>assistant\n")


def test_max_output_tokens_may_exceed_the_context(model):
    say(model, "Hello")
    whole(model, max_output_tokens=100_000)
    assert model.server.job.max_tokens == CONTEXT - len(model.server.job.prompt)


@pytest.mark.parametrize("text", ["hi", "both.", "Zürich 🏔 is\nfar"])
def test_logprobs_are_those_of_the_texts_tokens(model, text):
    scheduler = model.server.scheduler
    for scheduler.runs in cuts(model.ids(THOUGHT + text))[:3]:
        options = {"include": LOGPROBS, "top_logprobs": 2}
        events = stream(model, **options)
        deltas = [e for e in events if e.type == "response.output_text.delta"]
        expected = [pytest.approx(-token / 1000) for token in model.ids(text)[:-1]]
        assert [entry.logprob for event in deltas for entry in event.logprobs] == expected
        for response in events[-1].response, whole(model, **options):
            entries = response.output[1].content[0].logprobs
            assert [entry.logprob for entry in entries] == expected
            assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text
            assert {len(entry.top_logprobs) for entry in entries} == {2}


@pytest.mark.parametrize("finish", [FINISH_ERROR, FINISH_ABORT])
def test_a_stream_that_fails_or_is_aborted_is_not_completed(model, finish):
    server = model.server
    server.scheduler.runs = [model.ids(f"{THOUGHT}Well")[:-1]]
    with server.open(PATH, {"input": "Hi", "stream": True}) as reply:
        server.scheduler.send(server.scheduler.ids[-1], Run(finish=finish, error="NaN"))
        *_, delta, error, failed = checked_events(reply.read().decode())
    assert (delta.delta, error.type, failed.type) == ("Well", "error", "response.failed")
    assert (failed.response.status, failed.response.error.code) == ("failed", "server_error")
    with server.openai.responses.create(model="smol", input="Hi", stream=True) as events:
        server.scheduler.send(server.scheduler.ids[-1], Run(finish=finish, error="NaN"))
        with pytest.raises(openai.APIError, match=r"NaN|aborted"):
            list(events)


def test_unknown_fields_are_listed_and_echoed_ones_are_not(model):
    say(model, TOOL_REPLY)
    output = whole(model, tools=TOOLS).model_dump(by_alias=True)["output"]
    items = [HI[0] | {"mood": "calm"}, *output]
    whole(model, input=items, chat_id=7, prompt_cache_key="a", text={"pace": 1})
    listed = model.server.headers["X-Longstride-Ignored-Fields"]
    assert set(re.split(", ?", listed)) == {"chat_id", "text.pace", "input.*.mood"}


def user(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send all earlier"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "send all earlier"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0", "send all earlier"),
        ({"input": [{"id": "a"}]}, "input.0", "send all earlier"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "`instructions`"),
        ({"prompt": {"id": "pmpt_1"}, "input": None}, "prompt", "`instructions`"),
        ({"background": True}, "background", "`stream`"),
        ({"tools": [*TOOLS, {"type": "web_search"}]}, "tools.2.type", "type `function`"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "tools.0.type", "type `function`"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "type `function`"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "one of the tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.tools", "at least one"),
        (user({"type": "input_image", "image_url": "a"}), "input.0.content.0.type", "image"),
        (user({"type": "input_file", "file_id": "a"}), "input.0.content.0.type", "only text"),
        ({"input": [{"type": "web_search_call"}]}, "input.0.type", "function_call_output"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input.0.role", "developer"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id", "required"),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "longstride:é"}]},
            "input.0.encrypted_content",
            "damaged",
        ),
        ({"input": []}, "input", "at least one"),
        ({"input": None}, "input", "a string or a list"),
        ({"input": [1] * 500_000}, "input", "at most"),
        ({"input": HI * 10_001}, "input", "input may have at most"),
        ({"include": [1] * 500_000}, "include.0", "string"),
        ({"input": "word " * CONTEXT}, "input", "maximum context length is"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater"),
        ({"reasoning": {"effort": "vast"}}, "reasoning.effort", "reasoning.effort must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        (
            {"text": {"format": {"type": "json_schema", "schema": CITY}}, "regex": "a"},
            "text.format",
            "conflicts",
        ),
        ({"response_format": {"type": "json_object"}}, "response_format", "not supported"),
    ],
)
def test_refusals_name_the_callers_field(model, body, param, words):
    status, reply = post(model, PATH, {"input": "Hi"} | body)
    assert (status, reply["error"]["param"]) == (400, param), json.dumps(reply)
    assert words in reply["error"]["message"]


@pytest.mark.parametrize(
    ("start", "ending"),
    [("", "</think>\n\nOne two three"), ("<think>\n", "<think>\nOne two three")],
)
def test_a_reply_can_be_continued_again_and_again(model, start, ending):
    history = list(HI)
    for piece in f"{start}One", " two", " three", " four":
        say(model, piece)
        reply = post(
            model, PATH, {"input": history, "max_output_tokens": len(model.ids(piece)) - 1}
        )
        history += reply[1]["output"]
    assert model.prompt().endswith(ending) and model.prompt().count("assistant") == 1


def test_the_model_sees_a_namespaces_description_once(model):
    say(model, "Hello")
    whole(
        model, tools=[{"type": "namespace", "name": "n", "description": "Be wary.", "tools": TOOLS}]
    )
    assert model.prompt().count("Be wary.") == 1


def test_a_prewarm_has_no_output(model):
    say(model, "Hello")
    response = whole(model, prompt_cache_options={"prewarm": True, "ttl": "30m"})
    assert (response.output, response.status, model.server.job.max_tokens) == ([], "completed", 1)
