"""Chat, completions and sampling. `chat` and `complete` also compare with speculation off."""

from functools import partial

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.applications.application import CONTEXT, SMOL, concurrently, tokens_per_round, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # From `openai`, for /v1/completions.

# The model continues this cycle and suffix matching predicts it, so stops fall inside a run.
CYCLE = "red green blue black white " * 3 + "red"
FRANCE = "What is the capital of France?"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def test_chat_with_parts_a_developer_and_the_models_defaults(hermes, tokenizer):
    (model,) = hermes.openai.models.list()
    assert (model.id, model.max_model_len) == ("smol", CONTEXT)
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": FRANCE}]},
    ]
    reply = hermes.chat(messages, n=2)
    answers = [(choice.message.content, choice.finish_reason) for choice in reply.choices]
    assert answers == [("The capital of France is Paris.", "stop")] * 2
    plain = [{"role": "system", "content": "Be brief."}, *user(FRANCE)]
    prompt = tokenizer.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 16)


def test_seeded_choices_differ_from_each_other_and_repeat(hermes):
    options = {"temperature": 1.2, "top_p": 0.9, "max_completion_tokens": 6}
    ask = partial(hermes.chat, user("Invent a word."), {"top_k": 50, "min_p": 0.01}, **options)
    both, second = concurrently(partial(ask, n=2, seed=1), partial(ask, seed=2))
    texts = [choice.message.content for choice in both.choices + second.choices]
    assert texts[0] != texts[1] == texts[2]


def test_batches_of_text_and_of_token_ids(hermes, tokenizer):
    prompts = ["1, 2, 3,", "Monday, Tuesday,"]
    ids = tokenizer(prompts)["input_ids"]
    texts, tokens = concurrently(
        partial(hermes.complete, prompts, max_tokens=2, n=2),
        partial(hermes.complete, ids, max_tokens=2),
    )
    assert [choice.text for choice in texts.choices] == [" 4", " 4", " Wednesday,", " Wednesday,"]
    assert [choice.text for choice in tokens.choices] == [" 4", " Wednesday,"]
    assert (texts.usage.prompt_tokens, texts.usage.completion_tokens) == (sum(map(len, ids)), 8)


def test_stops_inside_a_run(hermes, tokenizer):
    ask = partial(hermes.complete, CYCLE)
    replies = concurrently(
        partial(ask, max_tokens=4),
        partial(ask, stop="ck whi"),
        partial(ask, {"stop_token_ids": tokenizer.encode(" white")}),
        partial(ask, stop="white rose", max_tokens=4),
    )
    assert [(r.choices[0].text, r.choices[0].finish_reason) for r in replies] == [
        (" green blue black white", "length"),
        (" green blue bla", "stop"),
        (" green blue black", "stop"),
        (" green blue black white", "length"),
    ]
    assert {(r.usage.completion_tokens, r.usage.speculation["rounds"]) for r in replies} == {(4, 1)}


def test_characters_that_span_tokens_stream_whole(hermes):
    reply = hermes.complete("🦊龍 " * 4 + "🦊", max_tokens=12)
    assert reply.choices[0].text.startswith("龍 🦊龍")
    assert tokens_per_round(reply) > 2


def test_penalties_and_bias_break_a_cycle(hermes, tokenizer):
    ask = partial(hermes.complete, CYCLE, max_tokens=8)
    free, *steered = concurrently(
        ask,
        partial(ask, {"repetition_penalty": 3}),
        partial(ask, logit_bias={tokenizer.encode(" black")[0]: -100}),
    )
    assert free.choices[0].text == " green blue black white red green blue black"
    assert not any(" blue black" in reply.choices[0].text for reply in steered)

    # These two penalties count only the output, so the cycle breaks when it first repeats there.
    ask = partial(hermes.complete, "a b a b a", max_tokens=8)
    free, penalized = concurrently(ask, partial(ask, frequency_penalty=2, presence_penalty=2))
    assert free.choices[0].text == " b a" * 4 != penalized.choices[0].text
    assert penalized.choices[0].text.startswith(" b a")


def test_min_tokens_and_ignore_eos(hermes):
    ask = partial(hermes.complete, CYCLE, logit_bias={2: 100}, max_tokens=6)
    replies = concurrently(ask, partial(ask, {"min_tokens": 3}), partial(ask, {"ignore_eos": True}))
    ends = [(r.usage.completion_tokens, r.choices[0].finish_reason) for r in replies]
    assert ends == [(1, "stop"), (4, "stop"), (6, "length")]


def test_logprobs_are_those_of_transformers(hermes, tokenizer):
    echoed, scored, chatted = concurrently(
        partial(hermes.complete, CYCLE, max_tokens=6, echo=True, logprobs=2),
        partial(hermes.complete, CYCLE, max_tokens=0, echo=True, logprobs=0),
        partial(hermes.chat, user(FRANCE), max_tokens=5, logprobs=True, top_logprobs=3),
    )
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)

    def reference(text):
        ids = torch.tensor(tokenizer.encode(text))
        table = model(ids[None]).logits[0, :-1].log_softmax(-1)
        return table.gather(1, ids[1:, None])[:, 0].tolist(), table

    text, logprobs = echoed.choices[0].text, echoed.choices[0].logprobs
    expected, table = reference(text)
    assert text == "".join(logprobs.tokens) == CYCLE + " green blue black white red green"
    assert all(map(text.startswith, logprobs.tokens, logprobs.text_offset))
    assert logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-3)
    best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
    assert best == pytest.approx(table.amax(-1).tolist(), abs=1e-3)
    assert scored.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected[:-6], abs=1e-3)

    (choice,) = chatted.choices
    prompt = f"<|im_start|>user\n{FRANCE}<|im_end|>\n<|im_start|>assistant\n"
    expected, table = reference(prompt + choice.message.content)
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected[-5:], abs=1e-3)
    tops = [top.logprob for entry in entries for top in entry.top_logprobs]
    assert tops == pytest.approx(table[-5:].topk(3).values.flatten().tolist(), abs=1e-3)


def test_a_prediction_gives_a_code_edit_many_tokens_per_round(hermes):
    old = (
        "def order_total(items, tax_rate):\n    subtotal = 0\n    for item in items:\n"
        "        subtotal += item.price * item.quantity\n"
        "    return round(subtotal * (1 + tax_rate), 2)\n"
    )
    prompt = f"# Before\n{old}\n# After renaming the function\ndef total("
    edit = hermes.complete(prompt, {"prediction": {"content": old}}, stop="\n\n", max_tokens=64)
    assert edit.choices[0].text == old.removeprefix("def order_total(").rstrip()
    assert tokens_per_round(edit) > 5
    details = edit.usage.completion_tokens_details
    assert details.accepted_prediction_tokens > 40 > 10 > details.rejected_prediction_tokens > 0


def test_a_prediction_helps_where_the_prompt_has_nothing_to_copy(hermes):
    ask = partial(hermes.chat, user("Why is the sky blue?"), max_tokens=12)
    unaided = ask()
    text = unaided.choices[0].message.content
    aided = ask(prediction={"type": "content", "content": text})
    assert aided.choices[0].message.content == text
    assert tokens_per_round(unaided) < 2 and tokens_per_round(aided) >= 4
    details = aided.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (12, 0)


def test_a_chat_may_fill_the_context(hermes):
    reply = hermes.chat(user("a b " * (CONTEXT // 2 - 8)), {"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "status", "param", "code"),
    [
        ({"max_tokens": CONTEXT}, 400, "prompt", "context_length_exceeded"),
        ({"model": "other"}, 404, "model", "model_not_found"),
        ({"extra_body": {"best_of": 2}}, 400, "best_of", "unsupported_parameter"),
        ({"temperature": -1}, 400, "temperature", None),
        ({"logit_bias": {"49152": 1}}, 400, "logit_bias", None),
        ({"extra_body": {"regex": "(a"}}, 400, "regex", None),
    ],
)
def test_errors(hermes, stream, options, status, param, code):
    request = {"model": "smol", "messages": user("Hi"), "stream": stream} | options
    with pytest.raises(openai.APIStatusError) as caught:
        hermes.openai.chat.completions.create(**request)
    assert (caught.value.status_code, caught.value.param, caught.value.code) == (
        status,
        param,
        code,
    )
