"""OpenAI's chat completions, text completions and models, mostly through the official client."""

import json
import math
import socket
from codecs import BOM_UTF8

import openai
import pytest

from longstride.v1.job_pb2 import FINISH_ERROR, FINISH_LENGTH, Run, Score
from tests.router.harness import CONTEXT, EOS, HI, cuts, encode, serving, smol_tokenizer, wait_for

# The official client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


def last_prompt(server):
    return smol_tokenizer().decode(list(server.job.prompt))


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == ["smol"]
    assert server.openai.models.retrieve("smol").max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError) as caught:
        server.openai.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"


def test_chat(server):
    server.say("Hello there, you.")
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}]
    reply = server.chat(messages, user="ann", stop=None, extra_body={"anything": None})
    openai.types.chat.ChatCompletion.model_validate(reply.model_dump())
    assert last_prompt(server).startswith("<|im_start|>system\nBe kind.<|im_end|>\n")
    assert "user\nOne\nTwo<" in last_prompt(server)
    choice, usage, length = reply.choices[0], reply.usage, len(server.job.prompt)
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello there, you.")
    assert (choice.finish_reason, server.job.max_tokens) == ("stop", CONTEXT - length)
    assert (usage.prompt_tokens, usage.completion_tokens) == (length, 6)
    assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (length + 6, 1)
    assert usage.speculation == {"rounds": 2, "drafted": 14, "accepted": 3}


def test_streams_equal_whole_replies_at_every_cut(server):
    for server.scheduler.runs in cuts([*encode("a 😀\u2028漢字 END b"), EOS]):
        whole = server.chat(stop="END")
        options = {"stop": ["END"], "stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = server.chat(**options)
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        assert text == whole.choices[0].message.content == "a 😀\u2028漢字 "
        assert (last.choices, last.usage) == ([], whole.usage)
        assert [chunk.choices[0].finish_reason for chunk in chunks[-1:]] == ["stop"]
        assert not any(chunk.choices[0].finish_reason for chunk in chunks[:-1])
        assert chunks[0].choices[0].delta.role == "assistant"
        assert {chunk.id for chunk in chunks} == {last.id}


def test_stream_framing(server):
    server.say("a")
    status, text = server.http("/v1/completions", {"prompt": "a", "stream": True})
    *events, done, end = text.split("\n\n")
    assert (status, done, end) == (200, "data: [DONE]", "")
    assert [json.loads(event[6:])["choices"][0]["text"] for event in events] == ["a", ""]


def test_length_limits(server):
    server.say("a " * 40)
    assert server.complete().usage.completion_tokens == 16
    assert server.complete([1] * (CONTEXT - 5)).usage.completion_tokens == 5
    reply = server.chat(max_tokens=9, max_completion_tokens=3)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(max_tokens=CONTEXT, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_sampling_fields_reach_the_job(server):
    server.say("a")
    extra = {"top_k": 5, "min_p": 0.5, "repetition_penalty": 2, "min_tokens": 1}
    extra |= {"speculation": False, "stop_token_ids": [7], "temperature": 0.5, "top_p": 0.25}
    extra |= {"frequency_penalty": 1, "presence_penalty": -1, "seed": 3, "max_tokens": 2}
    server.chat(logit_bias={"12": -100}, extra_body={**extra, "ignore_eos": True})
    assert {name: getattr(server.job, name) for name in extra} == extra
    assert server.job.logit_bias == {12: -100}


@pytest.mark.parametrize("prompts", [["a b", "c"], [encode("a b"), encode("c")]])
def test_batches_and_n(server, prompts):
    server.say(" x y")
    num_messages = server.scheduler.num_messages
    reply = server.complete(prompts, n=2, seed=5, echo=True)
    texts = ["a b x y", "a b x y", "c x y", "c x y"]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)
    assert [job.seed for job in server.scheduler.jobs[-4:]] == [5, 6, 5, 6]
    assert server.scheduler.num_messages == num_messages + 1
    streamed = [""] * 4
    for chunk in server.complete(prompts, n=2, echo=True, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_one_bad_prompt_runs_none_of_the_batch(server):
    jobs = len(server.scheduler.jobs)
    with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
        server.complete([[1], [-1]])
    assert len(server.scheduler.jobs) == jobs


def test_chat_logprobs(server):
    server.say("Hi 😀")
    ids = [*encode("Hi 😀"), EOS]
    content = server.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [entry.logprob for entry in content] == pytest.approx([-i / 1000 for i in ids])
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == "Hi 😀<|im_end|>"
    assert content[1].token.startswith("bytes:\\x20\\xf0")
    tops = [top.token for top in content[0].top_logprobs]
    assert tops == smol_tokenizer().batch_decode([[300], [301]])
    chunks = server.chat(logprobs=True, top_logprobs=2, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == content
    with server.openai.chat.completions.stream(
        model="smol", messages=HI, n=3, logprobs=True, top_logprobs=2
    ) as stream:
        choices = stream.get_final_completion().choices
    assert [(each.index, each.logprobs.content) for each in choices] == [*enumerate([content] * 3)]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(server, max_tokens):
    server.say(" six seven")
    ids = encode("one two three four five six")
    for given in (ids[:5], "one two three four five"):
        reply = server.complete(given, echo=True, logprobs=1, max_tokens=max_tokens)
        choice, count = reply.choices[0], 5 + max_tokens
        assert (
            choice.text == "".join(choice.logprobs.tokens) == smol_tokenizer().decode(ids[:count])
        )
        assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
        expected = [-token / 1000 for token in ids[1:count]]
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected)
        best = smol_tokenizer().decode([300])
        assert choice.logprobs.top_logprobs[1] == pytest.approx({best: -0.03, " two": expected[0]})
        assert choice.logprobs.text_offset == [0, 3, 7, 13, 18, 23][:count]
        assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", max_tokens)
        assert server.job.max_tokens == 1


def test_an_impossible_token_has_a_finite_logprob(server):
    server.scheduler.runs = [[100]]
    stream = server.complete(logprobs=0, stream=True)
    run = Run(token_ids=[101], scores=[Score(logprob=-math.inf)], finish=FINISH_LENGTH)
    server.scheduler.send(server.scheduler.ids[-1], run)
    assert list(stream)[-1].choices[0].logprobs.token_logprobs == [-9999]


def test_prediction(server):
    old = "def area(w, h):\n    return w * h\n\nprint(area(2, 3))\n"
    server.say(old.replace("w * h", "w + h"))
    reply = server.chat(prediction={"type": "content", "content": old})
    details = reply.usage.completion_tokens_details
    assert server.job.prediction == encode(old)
    assert details.accepted_prediction_tokens == len(encode(old)) - 1
    assert details.rejected_prediction_tokens == 1


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 2}, "best_of"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 2**40}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"seed": 2**70}, "seed"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user", "content": IMAGE}]}, "messages.0.content"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "messages"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tool_choice": {"type": "custom"}}, "tool_choice.type"),
        ({"messages": [{"role": "assistant", "function_call": CALL}]}, "messages.0.function_call"),
    ],
)
def test_a_bad_or_unsupported_field_is_named(server, fields, param):
    status, text = server.http("/v1/chat/completions", {"messages": HI, **fields})
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(param) and error["message"].startswith(param)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (BOM_UTF8 + b'{\r\n"prompt": "a", "best_of": 1\r\n}\r\n', 200),
        (b"", 400),
        (b"[]", 400),
        (b"[" * 100_000, 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 200),
        (b'{"prompt": "a", "top_p": NaN}', 400),
        (b'{"prompt": "a", "top_p": 1e999}', 400),
        (b'{"prompt": []}', 400),
        (b'{"prompt": [[]]}', 400),
        (b'{"prompt": [1, "a"]}', 400),
        (json.dumps({"prompt": ["a"] * 1025}).encode(), 400),
        (b" " * 17_000_000, 413),
    ],
    ids=range(13),
)
def test_bodies(server, body, status):
    server.say("a")
    answer, text = server.http("/v1/completions", body)
    assert (answer, "error" in json.loads(text)) == (status, status != 200)


def test_unknown_routes_get_openai_errors(server):
    for path, status in [("/v1/embeddings", 404), ("/v1/completions", 405)]:
        answer, text = server.http(path)
        assert answer == status and path in json.loads(text)["error"]["message"]


def test_an_error_in_mid_stream_is_an_event_and_cancels_the_other_choices(server):
    server.scheduler.runs = [[100]]
    jobs = len(server.scheduler.ids)
    stream = server.chat(stream=True, n=2)
    wait_for(lambda: len(server.scheduler.ids) == jobs + 2)
    first, second = server.scheduler.ids[-2:]
    server.scheduler.send(first, Run(finish=FINISH_ERROR, error="NaN logits"))
    with pytest.raises(openai.APIError, match="NaN logits"):
        list(stream)
    wait_for(lambda: second in server.scheduler.cancelled)


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_cancels_a_silent_job(server, stream):
    server.scheduler.runs, jobs = [], len(server.scheduler.ids)
    body = json.dumps({"prompt": "a", "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.config.port)) as connection:
        connection.sendall((head + body).encode())
        wait_for(lambda: len(server.scheduler.ids) > jobs)
    wait_for(lambda: server.scheduler.ids[-1] in server.scheduler.cancelled)
