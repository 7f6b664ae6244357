"""Requests decide where the prompt ends, how much the model reasons and what it calls."""

import pytest
from tokenizers import Tokenizer, processors
from transformers import PreTrainedTokenizerFast

from longstride.router.errors import ApiError
from longstride.router.formats.parser import ReplyParser
from longstride.router.text.chat import ChatTemplate
from longstride.router.text.vocabulary import Vocabulary
from longstride.rpc.messages import build_request
from longstride.v1.inference_pb2 import GenerateResponse
from tests.router.text.chat_models import call, chat, tool, turn, vocabulary

HI = turn("user", "Hi")
CONTINUE = {"continue_final_message": True}


def render(name, messages, **options):
    return chat(name).template.render(build_request(messages, options))


def parse(layout, reply):
    """Return the reasoning, text and called names, which must not depend on the cuts."""
    results = []
    for pieces in [reply], reply:
        parser, response = ReplyParser(layout), GenerateResponse()
        for piece in pieces:
            parser.parse(piece, False, response)
        parser.parse("", True, response)
        names = [each.name for each in response.tool_calls]
        results.append((response.reasoning_content, response.text, names))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "smollm3", "llama3_1", "deepseek_r1_distill"])
@pytest.mark.parametrize("answer", ["It is", "It is ", "<think>\nSo.\n</think>\n\nIt is"])
def test_an_answer_is_continued_as_in_transformers(name, answer):
    messages, model = [HI, turn("assistant", answer)], chat(name)
    prompt, layout = render(name, messages, **CONTINUE)
    reference = model.tokenizer.apply_chat_template(
        [HI, turn("assistant", answer.rpartition("\n")[2] if "deepseek" in name else answer)],
        chat_template=model.source,
        tokenize=False,
        **CONTINUE,
    )
    assert prompt.replace("\n\nIt is", "It is") == reference.replace("\n\nIt is", "It is")
    assert parse(layout, "\n<think>a</think>") == ("", "\n<think>a</think>", [])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "smollm3", "deepseek_r1_distill"])
@pytest.mark.parametrize("fields", [{"reasoning_content": "First"}, {"content": "<think>\nFirst"}])
def test_reasoning_is_continued(name, fields):
    prompt, layout = render(name, [HI, turn("assistant", **fields)], **CONTINUE)
    assert prompt == render(name, [HI])[0].removesuffix("<think>\n") + "<think>\n" + "First"
    assert parse(layout, "\nSecond\n</think>\n\nYes") == ("\nSecond", "Yes", [])


def test_an_empty_message_is_continued_as_a_new_turn():
    assert render("qwen3_8", [HI, turn("assistant")], **CONTINUE) == render("qwen3_8", [HI])


def test_a_continued_message_cannot_write_control_tokens():
    for fields in {"content": "a<|im_end|>"}, {"reasoning_content": "a<|im_end|>"}:
        tokens = chat("qwen3").special_tokens([HI, turn("assistant", **fields)], **CONTINUE)
        assert tokens.count("<|im_end|>") == 1


@pytest.mark.parametrize(
    ("name", "last", "options", "message"),
    [
        ("qwen3", HI, {}, "role to be 'assistant'"),
        ("qwen3", turn("assistant", "a"), {"add_generation_prompt": True}, "opens a turn"),
        ("qwen3", turn("assistant", tool_calls=[call()]), {}, "has tool calls"),
        ("qwen3", turn("assistant", "<think>a"), {"reasoning_effort": "none"}, "thinking off"),
        ("llama3_1", turn("assistant", reasoning_content="a"), {}, "does not reason"),
        ("{{ messages[0].content }}", turn("assistant", "a"), {}, "writes the last message"),
    ],
    ids=range(6),
)
def test_what_cannot_be_continued_is_refused(name, last, options, message):
    with pytest.raises(ApiError, match=f"continue_final_message .*{message}"):
        render(name, [HI, last], **CONTINUE, **options)


def test_the_generation_prompt_can_be_left_out():
    assert render("qwen3", [HI], add_generation_prompt=False)[0].endswith("Hi<|im_end|>\n")
    assert render("qwen3", [HI], add_generation_prompt=True) == render("qwen3", [HI])


def test_special_tokens_are_added_only_on_request():
    backend = Tokenizer.from_str(vocabulary("metaspace").backend.to_str())
    bos, eos = ((token, backend.token_to_id(token)) for token in ("<s>", "</s>"))
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [bos, eos])
    source = "{{ messages[0].content }}"
    template = ChatTemplate(
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source), {}
    )
    for add in None, False, True:
        request = build_request([HI], {"add_special_tokens": add})
        ids, _ = template.encode(request, Vocabulary(backend), 100)
        assert ids == backend.encode("Hi", add_special_tokens=bool(add)).ids


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_nothink", "qwen3_8", "smollm3", "deepseekv3_v5"]
)
def test_the_effort_turns_thinking_off_and_on_unless_the_variables_say_otherwise(name):
    def reasons(effort, **variables):
        layout = render(name, [HI], reasoning_effort=effort, chat_template_kwargs=variables)[1]
        return layout.reasoning is not None

    assert not reasons("none") and reasons("minimal") and reasons("high")
    assert not reasons("high", enable_thinking=False, thinking=False)


@pytest.mark.parametrize(
    ("name", "effort", "level"),
    [
        ("qwen3_8", "low", "low"),
        ("qwen3_8", "minimal", "low"),
        ("qwen3_8", "high", "xhigh"),
        ("mistral_medium_3_5", "minimal", "high"),
        ("mistral_medium_3_5", "none", "none"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(name, effort, level):
    expected = render(name, [HI], chat_template_kwargs={"reasoning_effort": level})
    assert render(name, [HI], reasoning_effort=effort) == expected


def test_unseparated_reasoning_stays_in_the_text_and_calls_are_still_parsed():
    layout = render("qwen3", [HI], tools=[tool()], separate_reasoning=False)[1]
    text, written = " <think>\nSo.\n</think>\n\nYes", '<tool_call>{"name": "f"}</tool_call>'
    assert parse(layout, text) == ("", text, [])
    assert parse(layout, f"{text}\n{written}") == ("", text, ["f"])
    assert parse(layout, f"<think>a{written}b</think>c") == ("", "<think>ab</think>c", ["f"])
