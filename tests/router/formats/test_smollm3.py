"""SmolLM3 reasons and calls tools through the OpenAI API, with its real tokenizer and template."""

import pytest
from transformers import AutoTokenizer

from longstride.hub import locate
from tests.router.formats.scripted_model import TOOLS, ScriptedModel, tool_calls
from tests.router.harness import HI, ScriptedScheduler, cuts, serving

MODEL = "HuggingFaceTB/SmolLM3-3B"
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
REASONING = "<think>\nI need a tool.\n</think>\n"
NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"}


@pytest.fixture(scope="module")
def model():
    tokenizer = AutoTokenizer.from_pretrained(locate(MODEL, None))
    scheduler = ScriptedScheduler(MODEL)
    scheduler.replica.vocab_size = len(tokenizer)
    with serving(MODEL, [scheduler]) as server:
        yield ScriptedModel(server, tokenizer)


def reference_prompt(model, messages, **options):
    return model.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


@pytest.mark.parametrize("thinks", [True, False])
def test_a_tool_is_called_with_thinking_on_and_off(model, thinks):
    variables, server = {"enable_thinking": thinks}, model.server
    options = {"tools": TOOLS[:1], "extra_body": {"chat_template_kwargs": variables}}
    server.scheduler.runs = cuts(model.ids(REASONING * thinks + WEATHER))[1]
    with server.openai.chat.completions.stream(model="smol", messages=HI, **options) as stream:
        choice = stream.get_final_completion().choices[0]
    assert server.job.prompt == reference_prompt(model, HI, tools=TOOLS[:1], **variables)
    assert not server.job.grammar and not choice.message.content
    reasoning = choice.message.model_extra.get("reasoning_content")
    assert reasoning == ("I need a tool." if thinks else None)
    assert tool_calls(choice.message) == [("weather", {"city": "Oslo"})]
    assert choice.finish_reason == "tool_calls"


def test_the_model_thinks_unless_the_system_message_says_not_to(model):
    message = model.chat(f"{REASONING}Hello").message
    assert (message.reasoning_content, message.content) == ("I need a tool.", "Hello")
    messages = [{"role": "system", "content": "/no_think"}, *HI]
    assert model.chat("Hello", messages=messages).message.content == "Hello"
    assert model.prompt().endswith("<think>\n\n</think>\n")


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize(
    ("tool_choice", "allowed", "refused"),
    [
        ("required", [WEATHER, f"{WEATHER}\n{CLOCK}"], ["Hello", WEATHER.replace("city", "town")]),
        ({"type": "function", "function": {"name": "weather"}}, [WEATHER], ["Hello", CLOCK]),
    ],
    ids=["required", "named"],
)
def test_a_forced_call_follows_any_reasoning(model, thinks, tool_choice, allowed, refused):
    start, options = (REASONING, {}) if thinks else ("", NO_THINKING)
    choice = model.chat(start + WEATHER, tools=TOOLS, tool_choice=tool_choice, **options)
    assert tool_calls(choice.message) == [("weather", {"city": "Oslo"})]
    assert [text for text in allowed + refused if model.allows(start + text)] == allowed
    assert model.allows(REASONING + WEATHER) == thinks


def test_a_result_reaches_the_model_after_a_call_that_is_given_as_content(model):
    messages = [*HI, {"role": "assistant", "content": WEATHER}, RESULT]
    message = model.chat("It is sunny.", messages=messages, tools=TOOLS[:1]).message
    assert model.server.job.prompt == reference_prompt(model, messages, tools=TOOLS[:1])
    assert WEATHER in model.prompt() and "Sunny" in model.prompt()
    assert message.content == "It is sunny."


@pytest.mark.parametrize(
    ("reasoning", "options"),
    [(f"{REASONING}\n", {}), ("", NO_THINKING)],
    ids=["thinking", "not thinking"],
)
def test_each_turn_of_a_tool_loop_extends_what_the_model_has_read_and_written(
    model, reasoning, options
):
    messages, seen = [*HI], []
    for answer in f"{WEATHER}\n{CLOCK}", f"And now:\n{WEATHER}", "It is sunny.":
        reply = reasoning + answer
        message = model.chat(reply, messages=messages, tools=TOOLS, **options).message
        assert model.server.job.prompt[: len(seen)] == seen
        seen = [*model.server.job.prompt, *model.ids(reply)]
        results = [RESULT | {"tool_call_id": each.id} for each in message.tool_calls or ()]
        messages += [message, *results]
    assert model.prompt().count("Sunny") == 3 and message.content == "It is sunny."


@pytest.mark.parametrize(
    ("system", "fields", "expected"),
    [
        ("/think", {}, "<think>\n\n</think>\n\n"),
        ("/think", {"content": REASONING}, REASONING),
        ("/no_think", {"reasoning_content": "I need a tool."}, "<think>\n\n</think>\n"),
    ],
    ids=["dropped by the client", "in the content", "turned off since"],
)
def test_an_earlier_call_follows_exactly_one_reasoning(model, system, fields, expected):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    calls = [{"id": "call_1", "type": "function", "function": function}]
    turn = {"role": "assistant", "tool_calls": calls, **fields}
    messages = [{"role": "system", "content": system}, *HI, turn, RESULT]
    model.chat("It is sunny.", messages=messages, tools=TOOLS)
    assert f"<|im_start|>assistant\n{expected}{WEATHER}<|im_end|>" in model.prompt()


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_only_allowed_tools_can_be_called_though_the_prompt_lists_all(model, tool_choice):
    model.server.scheduler.runs = [model.ids(CLOCK)]
    options = {"tools": TOOLS, "tool_choice": tool_choice, "allowed_tools": ["clock"]}
    model.server.client.generate(HI, **options)
    assert "weather" in model.prompt()
    assert model.allows(CLOCK) and not model.allows(WEATHER)
    assert model.allows("Hello") == (tool_choice == "auto")
