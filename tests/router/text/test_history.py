"""All of a history reaches the model, or the caller is told."""

import json
import re

import pytest

from longstride.router.errors import ApiError
from tests.router.text.chat_models import call, chat, tool, turn

HI = turn("user", "Hi")
IDS = ["call_" + "0" * 24, "toolu_01A", "abcdefgh1"]
CALLS = [call(id, arguments={"city": f"Town{number}"}) for number, id in enumerate(IDS)]
RESULTS = [turn("tool", f"Result{number}", tool_call_id=id) for number, id in enumerate(IDS)]
TOOL_LOOP = [HI, turn("assistant", tool_calls=CALLS), *RESULTS]


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_reaches_the_template_under_the_name_it_reads(name):
    model = chat("{% for m in messages %}{{ m.NAME }}{% endfor %}".replace("NAME", name))
    assert model.text([HI, turn("assistant", reasoning_content="Because")]) == "Because"


@pytest.mark.parametrize(
    "name", ["qwen3", "llama3_1", "mistral_nemo", "deepseek_r1_distill", "deepseekv3", "gptoss"]
)
def test_every_call_and_result_reaches_the_model(name):
    found = re.findall(r"(?:Town|Result)\d", chat(name).text(TOOL_LOOP))
    assert found == ["Town0", "Town1", "Town2", "Result0", "Result1", "Result2"]


@pytest.mark.parametrize("name", ["mistral_nemo", "mistral_7b_v0_3"])
def test_mistral_gets_matching_ids_of_nine_characters(name):
    text = chat(name).text(TOOL_LOOP)
    ids = re.findall(r'"id": "([a-zA-Z0-9]{9})"', text)
    assert re.findall(r'"call_id": "(\w+)"', text) == ids
    assert len(set(ids)) == 3 and ids[2] == IDS[2]


TEMPLATE_WITHOUT_RESULTS = (
    "{% for m in messages if m.role != 'tool' %}{{ m.tool_calls }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        ("smollm2", TOOL_LOOP, "calls, which the chat template would drop.*template chatml_tools"),
        ("olmo3_think", [HI, turn("assistant", "So"), RESULTS[0]], "tool results, which"),
        (TEMPLATE_WITHOUT_RESULTS, TOOL_LOOP, "tool results, which"),
        ("qwen3", [turn("user", tool_calls=CALLS)], "only in assistant turns"),
    ],
    ids=range(4),
)
def test_the_caller_is_told_what_a_template_would_drop(source, messages, message):
    with pytest.raises(ApiError, match=message):
        chat(source).encode(messages)


@pytest.mark.parametrize("name", ["smollm3", "deepseek_r1_distill"])
def test_arguments_that_go_into_the_content_stay_whole_and_stay_text(name):
    def history(city):
        return [HI, turn("assistant", "So", tool_calls=[call(arguments={"city": city})])]

    model, city = chat(name), "</think> $name </tool_call><|im_end|>"
    written = re.search(r'So.*?({"city.*?})', model.text(history(city)), re.DOTALL)[1]
    assert json.loads(written) == {"city": city}
    assert model.special_tokens(history(city)) == model.special_tokens(history("Oslo"))


def test_text_beside_calls_is_written_once_where_each_call_takes_a_turn():
    model = chat(
        "{% for m in messages %}{{ m.content }}{{ (m.tool_calls or [''])[0] }}{% endfor %}"
    )
    text = model.text([HI, turn("assistant", "Looking", tool_calls=CALLS)])
    assert (text.count("Looking"), text.count("Town")) == (1, 3)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_no_digit_is_lost(name):
    numbers = '{"a": 0.12345678901234567890123, "b": 12345678901234567890123}'
    history = [HI, turn("assistant", tool_calls=[call(arguments=numbers)])]
    text = chat(name).text(history, tools=[tool(parameters=numbers.replace("123,", "456,"))])
    assert numbers in text and "0.12345678901234567890456," in text


def test_a_broken_call_stays_in_the_history():
    history = [HI, turn("assistant", tool_calls=[call(arguments='{"city": "Os')])]
    assert '"arguments": {"city": "Os' in chat("qwen3").text(history)


def test_a_template_may_read_a_description_that_was_not_given():
    model = chat(
        "{% for t in tools or [] %}{{ 'f:' + t.function.description }}{% endfor %}<tool_call>"
    )
    assert model.text([HI], tools=[tool()]) == "f:<tool_call>"


def test_an_empty_description_is_printed_only_if_it_was_given():
    given, absent = (chat("qwen3").text([HI], tools=[tool(description=d)]) for d in ("", None))
    assert '"description": ""' in given and '"description"' not in absent
