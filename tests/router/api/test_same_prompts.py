"""A conversation has the same prompt in every API, and each turn's prompt extends the last's."""

import pytest

from longstride.router.text.later_system import fit_later_system
from longstride.rpc.messages import build_request
from tests.router.api.block_apis import (
    CLOCK,
    MESSAGES_TOOLS,
    RESPONSES_TOOLS,
    THOUGHT,
    TOOL_REPLY,
    post,
    say,
    thinking_model,
)
from tests.router.formats.scripted_model import TOOLS
from tests.router.harness import HI
from tests.router.text.chat_models import call, chat, turn

SYSTEM = "Be brief."


def chat_turn(model, history):
    """Ask the model, and return what a client then adds to `history`."""
    body = {"messages": [turn("system", SYSTEM), *history], "tools": TOOLS}
    message = post(model, "/v1/chat/completions", body)[1]["choices"][0]["message"]
    ids = [call["id"] for call in message["tool_calls"]]
    return [message, *(turn("tool", "Done", tool_call_id=id) for id in ids)]


def responses_turn(model, history):
    body = {"instructions": SYSTEM, "input": history, "tools": RESPONSES_TOOLS}
    items = post(model, "/v1/responses", body)[1]["output"]
    ids = [item["call_id"] for item in items if "call_id" in item]
    return items + [{"type": "function_call_output", "call_id": id, "output": "Done"} for id in ids]


def messages_turn(model, history):
    body = {"system": SYSTEM, "messages": history, "tools": MESSAGES_TOOLS}
    blocks = post(model, "/v1/messages", body)[1]["content"]
    ids = [block["id"] for block in blocks if "id" in block]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "Done"} for id in ids]
    return [turn("assistant", blocks), turn("user", results)]


def loop_prompts(model, take_turn, replies, reminders=()):
    """Run a tool loop, check that the prefix cache could serve it, and return its prompts."""
    history, prompts, cached = list(HI), [], []
    for reply in replies:
        say(model, reply)
        history += [*take_turn(model, history), *reminders]
        prompts.append(prompt := list(model.server.job.prompt))
        assert prompt[: len(cached)] == cached
        cached = prompt + model.ids(reply)
    return prompts


def test_a_tool_loop_has_the_same_prompts_in_every_api():
    replies = [TOOL_REPLY, THOUGHT + CLOCK, TOOL_REPLY]
    with thinking_model() as model:
        expected = loop_prompts(model, chat_turn, replies)
        assert loop_prompts(model, responses_turn, replies) == expected
        assert loop_prompts(model, messages_turn, replies) == expected


def test_later_system_messages_reach_a_template_that_refuses_them():
    call = "<tool_call>\n<function=clock>\n</function>\n</tool_call>"
    replies, reminders = [f"Hm.\n</think>\n\n{call}"] * 3, [turn("system", "Hurry.")]
    with thinking_model("qwen3_5_think") as model:
        expected = loop_prompts(model, responses_turn, replies, reminders)
        assert loop_prompts(model, messages_turn, replies, reminders) == expected
        assert model.prompt().count("Done\n\nHurry.") == 2


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3", None),
        ("smollm3", ["system a b", "user c d", "assistant e", "user f g h", "user i"]),
        ("deepseekv3", ["system a b", "user c d", "assistant e", "user f g h", "user i"]),
    ],
)
def test_later_system_messages_stay_only_where_the_template_keeps_them(template, expected):
    roles = [
        "system",
        "developer",
        "user",
        "system",
        "assistant",
        "system",
        "system",
        "user",
        "user",
    ]
    pairs = list(zip(roles, "abcdefghi", strict=True))
    request = build_request([turn(*pair) for pair in pairs], {})
    fit_later_system(request, chat(template).template)
    found = [" ".join([each.role, *each.content.split("\n\n")]) for each in request.messages]
    assert found == (expected or [" ".join(pair) for pair in pairs])


QUESTION = [turn("system", SYSTEM), turn("user", "Hi")]
USE = [turn("assistant", tool_calls=[call()]), turn("tool", "Done", tool_call_id=call()["id"])]


def fitted_prompt(template, messages, **options):
    request = build_request(messages, {"tools": TOOLS, **options})
    fit_later_system(request, chat(template).template)
    return chat(template).template.render(request)[0]


@pytest.mark.parametrize("template", ["mistral_7b_v0_3", "mistral_nemo"])
def test_the_system_message_outlives_the_question(template):
    first = fitted_prompt(template, QUESTION)
    assert first.count(SYSTEM) == 1
    assert fitted_prompt(template, QUESTION + USE).startswith(first)
    prefilled = [*QUESTION, turn("assistant", "Well")]
    assert fitted_prompt(template, prefilled, continue_final_message=True).startswith(first)


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("mistral_nemo", [turn("user", "Hurry.")], "Hi\n\nHurry.[/INST]"),
        ("mistral_nemo", [*USE, turn("user", "Hurry.")], "Done\n\nHurry."),
        ("mistral_medium_3_5", [*USE, turn("system", "Hurry.")], "Done\n\nHurry."),
        ("qwen3", [*USE, turn("user", "Hurry.")], "user\nHurry."),
        ("qwen3", [*USE, turn("system", "Hurry.")], "system\nHurry."),
    ],
)
def test_a_message_out_of_turn_is_joined_only_if_it_would_be_refused(template, messages, expected):
    assert expected in fitted_prompt(template, QUESTION + messages)
