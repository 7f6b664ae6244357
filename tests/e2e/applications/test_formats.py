"""Structured output, tools and reasoning. `app.chat` compares with speculation off."""

import json
import re
from functools import partial
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict

from tests.e2e.applications.application import SMOL, concurrently, serving, tokens_per_round, user
from tests.support.paths import TEMPLATES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # From `openai`, for /v1/completions.

EOS_ID, CALL_ID, END_THINK_ID = 2, 3, 6


class Weather(BaseModel):
    model_config = ConfigDict(extra="forbid")
    city: Literal["Paris", "Rome", "Oslo"]


class Forecast(Weather):
    rain: bool


def schema(model):
    return {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": model.model_json_schema()},
    }


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def named_tool_choice(name):
    return {"type": "function", "function": {"name": name}}


def parsed_calls(reply):
    (choice,) = reply.choices
    assert choice.finish_reason == "tool_calls"
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


TOOLS = [tool("weather", city={"enum": ["Paris", "Rome", "Oslo"]}), tool("clock")]


def test_each_kind_of_structured_output(hermes):
    ask = partial(hermes.chat, max_tokens=32)
    question = user("Is Paris in France?")
    replies = concurrently(
        partial(ask, user('Repeat: {"a": [1, 2]}'), response_format={"type": "json_object"}),
        partial(ask, question, response_format=schema(Forecast), temperature=1, seed=3),
        partial(ask, question, {"regex": r"\d{3}-[é-ü]{2}"}),
        partial(ask, question, {"grammar": 'start: ("Yes" | "No") ", " /[0-9]/ "!"'}),
        partial(ask, question, {"grammar": 'root ::= ("Yes" | "No") ", " [0-9] "!"'}),
    )
    assert {reply.choices[0].finish_reason for reply in replies} == {"stop"}
    anything, forecast, regex, lark, gbnf = (r.choices[0].message.content for r in replies)
    assert json.loads(anything)["a"] == [1, 2]
    Forecast.model_validate_json(forecast, strict=True)
    assert re.fullmatch(r"\d{3}-[é-ü]{2}", regex)
    assert re.fullmatch(r"(Yes|No), \d!", lark) and gbnf == lark


def test_an_object_may_have_many_optional_properties(hermes):
    wide = {"type": "object", "properties": {f"p{i}": {"const": i} for i in range(600)}}
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": wide}}
    reply = hermes.chat(user("Hi"), response_format=shape, max_tokens=4)
    assert reply.choices[0].message.content.startswith("{")


def test_a_draft_that_breaks_the_grammar_does_not_affect_the_output(hermes):
    reply = hermes.complete("a b c 1 " * 4 + "a", {"regex": "( [a-z]){7}"})
    assert re.fullmatch(" b c( [a-z]){5}", reply.choices[0].text)
    assert reply.usage.speculation["drafted"] > reply.usage.speculation["accepted"] > 0


def test_a_grammar_may_spell_the_text_of_an_added_token(hermes):
    reply = hermes.complete("Hi", {"regex": r"a<\/think>"})
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a</think>", "stop")


def test_a_grammar_starts_where_reasoning_ends(hermes):
    ask = partial(
        hermes.chat,
        user("Does it rain in Paris?"),
        {"chat_template_kwargs": {"thinking": "begun"}},
        response_format=schema(Forecast),
        logit_bias={END_THINK_ID: 25},  # SmolLM2 has not learnt to stop thinking.
        max_tokens=48,
    )
    (choice,) = ask(logprobs=True).choices
    message = choice.message
    assert message.reasoning_content and "think>" not in message.reasoning_content
    Forecast.model_validate_json(message.content, strict=True)

    # With the whole reply predicted, one run holds the end of the reasoning and the JSON's start.
    predicted = "".join(entry.token for entry in choice.logprobs.content)
    again = ask(prediction={"type": "content", "content": predicted})
    assert again.choices[0].message == message
    assert tokens_per_round(again) > 4


def test_a_tool_loop_hits_the_prefix_cache(hermes):
    tool_loop(hermes, turns=3)


def test_parallel_calls(hermes):
    reply = hermes.chat(
        user("Weather in Paris, then in Rome?"),
        tools=TOOLS[:1],
        tool_choice="required",
        logit_bias={EOS_ID: -100},  # Left alone, SmolLM2 makes one call.
        max_tokens=48,
    )
    first, second, *_ = reply.choices[0].message.tool_calls
    assert first.id != second.id
    for call in (first, second):
        Weather.model_validate_json(call.function.arguments)


def test_the_model_may_choose_to_call(hermes):
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    example = [*user("Weather in Rome?"), {"role": "assistant", "tool_calls": [call]}]
    messages = example + user("Weather in Paris?")
    reply = hermes.chat(messages, tools=TOOLS[:1], logit_bias={CALL_ID: 6}, max_tokens=28)
    assert parsed_calls(reply) == [("weather", {"city": "Paris"})]


def test_llama_calls():
    with serving(SMOL, chat_template=str(TEMPLATES / "llama.jinja")) as llama:
        tool_loop(llama, turns=2)


def tool_loop(app, turns):
    """Hold a conversation of tool calls, and assert that each turn hits the prefix cache."""
    messages, previous_prompt_len = [], 0
    script = [("Paris", named_tool_choice("weather")), ("Rome", "required"), ("Oslo", "required")]
    for city, choice in script[:turns]:
        messages += user(f"What is the weather in {city}?")
        reply = app.chat(
            messages, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, temperature=0
        )
        assert parsed_calls(reply) == [("weather", {"city": city})]
        assert reply.usage.prompt_tokens_details.cached_tokens > previous_prompt_len - 16
        # The call itself may be tokenized differently in the history.
        previous_prompt_len = reply.usage.prompt_tokens
        message = reply.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny."}
        messages += [message, result]
    assert tokens_per_round(reply) > 2
