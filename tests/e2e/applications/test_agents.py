"""Agent libraries finish a tool loop, and its later turns hit the prefix cache."""

from itertools import pairwise

import anthropic
import pytest

from tests.e2e.applications.agent_loops import EXPECTED_CALLS, LOOPS, Tools
from tests.e2e.applications.application import user
from tests.router.api.block_apis import say, thinking_model

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # From LiteLLM.

ANSWER = "It snows in Oslo, at -4 °C."
REPLIES = [
    "<think>\nWhere is she?\n</think>\n\nLet me look.\n"
    '<tool_call>\n{"name": "locate", "arguments": {"person": "Maria"}}\n</tool_call>',
    "<think>\nNow the weather.\n</think>\n\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
    f"<think>\nThat is all.\n</think>\n\n{ANSWER}",
]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
PAGE_SIZE = 16


@pytest.fixture(scope="module")
def model():
    with thinking_model() as model:
        yield model


@pytest.mark.parametrize("name", LOOPS)
def test_a_library_finishes_a_streamed_tool_loop(model, name, monkeypatch):
    monkeypatch.delattr("longstride.router.http.server.send_whole")  # Only streams can succeed.
    replies, jobs = iter(REPLIES), model.server.scheduler.jobs
    say(model, next(replies))
    tools = Tools(on_call=lambda: say(model, next(replies)))
    jobs.clear()
    assert LOOPS[name](model.server.url, "smol", tools) == ANSWER
    assert tools.calls == EXPECTED_CALLS

    # Each prompt has the last one and its reply, reasoning included, so both could be cached.
    prompts = [model.tokenizer.decode(list(job.prompt)) for job in jobs]
    for (before, after), reply in zip(pairwise(prompts), REPLIES[:-1], strict=True):
        assert after.startswith(before + reply)
    assert "Snow, -4 °C" in prompts[-1]


def responses_turn(app, history):
    """Force a call, and return what a client adds to `history`, and the (prompt, cached) tokens."""
    response = app.openai.responses.create(
        model="smol",
        input=history,
        tools=[{"type": "function", "name": "weather", "parameters": CITY}],
        tool_choice={"type": "function", "name": "weather"},
        extra_body={"cache_salt": "responses"},
    )
    (call,), usage = response.output, response.usage
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny."}
    return [call, result], (usage.input_tokens, usage.input_tokens_details.cached_tokens)


def messages_turn(app, history):
    with anthropic.Anthropic(base_url=f"http://{app.server.http_address}", api_key="-") as client:
        message = client.messages.create(
            model="smol",
            max_tokens=64,
            messages=history,
            tools=[{"name": "weather", "input_schema": CITY}],
            tool_choice={"type": "tool", "name": "weather"},
            extra_body={"cache_salt": "messages"},
        )
    (call,), cached = message.content, message.usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny."}
    turns = [{"role": "assistant", "content": message.content}, *user([result])]
    return turns, (message.usage.input_tokens + cached, cached)


def grpc_turn(app, history):
    tools = [{"name": "weather", "parameters": CITY}]
    reply = app.server.generate(history, tools=tools, required_tool="weather", cache_salt="grpc")
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Sunny."}
    turns = [{"role": "assistant", "tool_calls": reply.tool_calls}, result]
    return turns, (reply.usage.prompt_tokens, reply.usage.cached_tokens)


@pytest.mark.parametrize("take_turn", [responses_turn, messages_turn, grpc_turn])
def test_the_second_turn_hits_the_prefix_cache(hermes, take_turn):
    """test_formats.py does the same for chat completions."""
    question = user("What is the weather in Paris?")
    added, (first_prompt, first_cached) = take_turn(hermes, question)
    _, (second_prompt, second_cached) = take_turn(hermes, question + added)
    assert first_cached == 0
    assert first_prompt - PAGE_SIZE < second_cached < second_prompt
