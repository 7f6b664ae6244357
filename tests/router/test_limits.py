"""Heavy and malformed requests are refused cleanly, before they cost much."""

import json
import logging
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest

from longstride.client.inference import Client
from longstride.router import limits
from longstride.router.api import protobuf_body
from longstride.router.api.openai_chat import ChatBody
from longstride.router.errors import ApiError
from longstride.router.structured import grammars
from longstride.router.text.vocabulary import Vocabulary
from longstride.rpc.json_text import MAX_OBJECTS, count_values
from longstride.rpc.messages import build_request
from longstride.v1.inference_pb2 import GenerateRequest, Message, Tool, ToolCall
from tests.router.harness import CONTEXT, EOS, HI, serving, smol_tokenizer, wait_for
from tests.support.paths import TEMPLATES

GENERATE = "/longstride.v1.Inference/Generate"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOO_LONG = f"This model's maximum context length is {CONTEXT} tokens"


@pytest.fixture(scope="module")
def server():
    with serving(chat_template=str(TEMPLATES / "hermes.jinja")) as server:
        server.scheduler.runs = [[5, EOS]]
        yield server


@pytest.fixture
def tokenized_texts(monkeypatch):
    """Collect the texts that are given to the tokenizer."""
    texts, encode = [], Vocabulary.encode

    def spy(self, param, text, *rest, **options):
        texts.append(text)
        return encode(self, param, text, *rest, **options)

    monkeypatch.setattr(Vocabulary, "encode", spy)
    return texts


def send_grpc(server, *messages, method=GENERATE):
    """Send raw messages over gRPC, and return the name of the status and its details."""
    call = server.client._channel.stream_stream(method)(iter(messages), timeout=60)
    with suppress(grpc.RpcError):
        list(call)
    return call.code().name, call.details()


def refusal_message(server, path, body):
    """Post a body that must get a 400, and return the error's message."""
    status, text = server.http(path, body)
    assert status == 400, text
    return json.loads(text)["error"]["message"]


def json_array(item, count):
    return "[" + ",".join([item] * count) + "]"


@pytest.mark.parametrize(
    ("field", "item", "count", "message"),
    [
        ("stop", "1", 2_000_000, "stop may have at most 64"),
        ("stop", "1", 3_000_000, "at most 2097152 JSON values"),
        ("metadata", "[]", 1_000_000, "arrays and objects"),
        ("metadata", "{}", 1_000_000, "arrays and objects"),
        ("metadata", "1e1", 1_000_000, "exponents"),
        ("metadata", '"\\\\",[],"\\""', 100_000, "arrays and objects"),
        ("metadata", "9" * 4000, 500, "digits"),
        ("metadata", "[" * 201 + "]" * 201, 1, "nest"),
        ("messages", '{"role":"user"}', 500_000, "arrays and objects"),
        ("messages", "{}", 100_000, "messages may have at most 10000"),
        ("messages", "1", 10_000, "messages.0 must be an object"),
        ("tools", "1", 1_000_000, "tools may have at most 128"),
    ],
    ids=range(12),
)
def test_a_heavy_body_is_refused_in_little_memory(field, item, count, message):
    data = f'{{"messages": [1], "{field}": {json_array(item, count)}}}'.encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match=message):
            ChatBody.parse(data)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(data) + 2**25
    finally:
        tracemalloc.stop()


def test_brackets_and_digits_in_a_string_are_not_values():
    text = '\\"[{1.0,' * MAX_OBJECTS + "1" * 5000 + "\\"
    assert count_values(json.dumps([text, text]).encode()) == 3


@pytest.mark.parametrize(
    "data",
    [
        b"\x12\x00" * 4_000_000,  # messages
        b"\x52\x00" * 4_000_000,  # stop
        b"\x12\x80\x89\x7a" + b"\x22\x00" * 1_000_000,  # One message's tool calls.
        b"\x1a\x80\x92\xf4\x01" + b"\x01" * 4_000_000,  # token_ids
    ],
    ids=range(4),
)
def test_heavy_protobuf_is_refused_before_it_is_decoded(monkeypatch, data):
    monkeypatch.setattr(GenerateRequest, "FromString", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(ApiError, match=r"^body may hold at most"):
        protobuf_body.decode_request(data)


def test_protobuf_of_the_largest_ordinary_shapes_is_decoded():
    turn = Message(role="tool", content="a", name="f", tool_calls=[ToolCall(id="1", name="f")])
    request = GenerateRequest(messages=[turn] * 10_000, token_ids=range(2**20), seed=-1, top_p=1)
    assert protobuf_body.decode_request(request.SerializeToString()) == request


def test_strings_of_json_are_bounded_together(server, tokenized_texts):
    heavy = f'{{"a": {json_array("[]", 20_000)}}}'
    calls = [ToolCall(name="f", arguments=heavy)] * 20
    tools = [Tool(name=f"f{index}", parameters=heavy) for index in range(4)]
    for fields, message in [
        ({"tools": tools}, "tools may hold at most 65536"),
        ({"messages": [Message(role="assistant", tool_calls=calls)]}, "messages may hold at most"),
        ({"messages": [Message(role="user", tool_calls=[{}] * 10_001)]}, "messages may hold"),
        ({"chat_template_kwargs": json_array("{}", 300_000)}, "chat_template_kwargs may hold"),
        ({"json_schema": "[" * 300}, "json_schema may nest"),
    ]:
        code, details = send_grpc(
            server, GenerateRequest(**{"messages": HI} | fields).SerializeToString()
        )
        assert code == "INVALID_ARGUMENT" and details.startswith(message)
    assert not tokenized_texts


def test_broken_or_half_encoded_history_does_not_block_a_conversation(server):
    for arguments in "[" * 300, '{"a": "\\ud83c"}':
        call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "\ud83c"}]
        assert server.http(CHAT, {"messages": HI + turns})[0] == 200
        assert server.client.generate(HI + turns).finish_reason == "stop"


def test_a_lone_surrogate_in_a_schema_is_no_error(server):
    schema = '{"type": "object", "properties": {"a": {"const": "\\ud83c"}}}'
    tools = [{"name": "f", "parameters": schema, "strict": True}]
    for options in {"json_schema": schema}, {"tools": tools}:
        server.client.generate(HI, **options)
        assert "fffd" in json.dumps(server.job.grammar)


def test_a_long_number_reaches_the_prompt_whole(server):
    number = "0.12345678901234567890123"
    call = {"name": "f", "arguments": f'{{"a": {number}}}'}
    server.chat([*HI, {"role": "assistant", "tool_calls": [call]}])
    assert number in smol_tokenizer().decode(list(server.job.prompt))


def test_sizes_are_checked_before_tokenising(server, tokenized_texts):
    salted = {"prompt": ["a"] * 1024, "cache_salt": "a" * 2**20}
    assert refusal_message(server, TEXT, salted).startswith("cache_salt may have")
    assert "in a batch" in refusal_message(server, TEXT, {"prompt": ["a " * 750_000] * 8})
    assert not tokenized_texts
    assert TOO_LONG in refusal_message(server, TEXT, {"prompt": ["a"] * 1000 + ["a " * CONTEXT]})
    assert len(tokenized_texts) == 1


@pytest.mark.parametrize(
    ("last", "options", "cause"),
    [
        ("", {}, "has no tokens"),
        ([-1], {}, "outside the vocabulary"),
        ("1" * 2 * CONTEXT, {}, TOO_LONG),
        ("a", {"regex": "("}, "cannot be compiled"),
    ],
    ids=range(4),
)
def test_a_batch_is_refused_with_little_of_it_tokenised(
    server, tokenized_texts, last, options, cause
):
    fits = " something" * (CONTEXT // 4)
    assert cause in refusal_message(server, TEXT, {"prompt": [fits] * 20 + [last]} | options)
    assert len(tokenized_texts) <= 1


def test_a_response_may_repeat_only_so_much_of_its_request(server, monkeypatch):
    prompts, jobs = {"prompt": [[1] * 2000] * 8, "n": 128}, len(server.scheduler.jobs)
    assert "echoed or scored" in refusal_message(
        server, TEXT, prompts | {"echo": True, "logprobs": 2}
    )
    monkeypatch.setattr("longstride.router.jobs.MAX_REPEATED_TOKENS", 1000)
    assert "echoed or scored" in refusal_message(server, TEXT, prompts | {"echo": True})
    assert "times choices" in refusal_message(
        server, TEXT, prompts | {"prediction": {"content": "a"}}
    )
    assert len(server.scheduler.jobs) == jobs


def test_a_call_with_the_most_choices_is_served(server):
    body = {"prompt": [[token] * 2000 for token in range(8)], "n": 128}
    reply = json.loads(server.http(TEXT, body)[1])
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (1024, 16_000)


def test_every_prompt_that_is_too_long_says_so_in_openais_words(server):
    for prompt in "a " * CONTEXT, "a " * 3_000_000, [1] * CONTEXT:
        assert TOO_LONG in refusal_message(server, TEXT, {"prompt": prompt})
        assert TOO_LONG in send_grpc(server, build_request(prompt, {}).SerializeToString())[1]
    long = "a " * 2 * CONTEXT
    assert TOO_LONG in refusal_message(
        server, CHAT, {"messages": [{"role": "user", "content": long}]}
    )
    assert TOO_LONG in refusal_message(server, CHAT, {"messages": HI, "max_tokens": CONTEXT})
    assert TOO_LONG in refusal_message(
        server, CHAT, {"messages": HI, "prediction": {"content": long}}
    )


def test_large_requests_neither_hold_up_small_ones_nor_fill_memory(server, monkeypatch):
    large, started, release = "a " * 2**20, [], threading.Event()
    encode = Vocabulary.encode

    def slow(self, param, text, *rest, **options):
        if text == large:
            started.append(text)
            assert release.wait(60)
        return encode(self, param, text, *rest, **options)

    monkeypatch.setattr(Vocabulary, "encode", slow)
    monkeypatch.setattr(
        limits, "MAX_RESERVED_BYTES", int((limits.HEADROOM_FACTOR + 2.5) * len(large))
    )
    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(server.http, TEXT, {"prompt": large}) for _ in range(6)]
        try:
            wait_for(lambda: started and sum(call.done() for call in calls) >= 3)
            assert server.client.generate("a " * 100).finish_reason == "stop"
            assert server.http(TEXT, {"prompt": "a", "user": "a" * 200_000})[0] == 200
            assert len(started) == 1
        finally:
            release.set()
    statuses = [call.result()[0] for call in calls]
    assert set(statuses) == {400, 429} and statuses.count(400) <= 3
    assert server.http(TEXT, {"prompt": large})[0] == 400


@pytest.mark.parametrize(
    ("method", "messages", "status"),
    [
        (GENERATE, [b"\xff\xff"], "INVALID_ARGUMENT"),
        (GENERATE, [b"\x0a\x01\xff"], "INVALID_ARGUMENT"),
        (GENERATE, [b"\xff" * 2**18], "INVALID_ARGUMENT"),
        (GENERATE, [b"a" * (2**24 + 1)], "RESOURCE_EXHAUSTED"),
        ("/longstride.v1.Inference/GetModel", [b"\xff"], "INVALID_ARGUMENT"),
        ("/longstride.v1.Inference/Other", [b""], "UNIMPLEMENTED"),
        ("/grpc.health.v1.Health/Check", [b"\xff"], "INVALID_ARGUMENT"),
        ("/grpc.health.v1.Health/Watch", [b"\xff"], "INVALID_ARGUMENT"),
        (
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
            [b"\xff"],
            "INVALID_ARGUMENT",
        ),
    ],
    ids=range(9),
)
def test_a_malformed_call_is_refused_logged_and_counted(
    server, log_lines, caplog, method, messages, status
):
    count = server.metric(counter := 'requests_total{api="grpc",outcome="invalid"}')
    assert send_grpc(server, *messages, method=method)[0] == status
    wait_for(log_lines)
    assert [line["status"] for line in log_lines()] == [status]
    assert server.metric(counter) == count + 1
    assert not [entry for entry in caplog.records if entry.levelno >= logging.WARNING]


def test_the_log_gives_the_cause_and_quotes_nothing(server, log_lines):
    for fields in (
        {"suffix": "hush"},
        {"tool_choice": "hush"},
        {"messages": [{"prefix": "hush"} | HI[0]]},
    ):
        refusal_message(server, CHAT, {"messages": HI} | fields)
    assert [line["reason"] for line in log_lines()] == [
        "a field is not supported",
        "tool_choice must be auto, none or required",
        "a part of messages is not supported",
    ]


@pytest.mark.parametrize("shared", [False, True])
def test_keys_share_no_prefixes_unless_the_operator_asks(tmp_path, shared):
    (keys := tmp_path / "keys").write_text("a\nb\n")
    with serving(api_key_file=str(keys), share_prefix_cache=shared) as server:
        server.scheduler.runs, scopes = [[EOS]], {}
        for key, salt in [(key, salt) for key in "ab" for salt in (None, "a", "b")]:
            with Client(server.client.address, api_key=key) as client:
                client.generate([1], cache_salt=salt)
            scopes[key, salt] = server.job.cache_salt
            body = {"prompt": [1], "cache_salt": salt}
            assert server.http(TEXT, body, {"Authorization": f"bearer  {key}"})[0] == 200
            assert server.job.cache_salt == scopes[key, salt]
    assert len(set(scopes.values())) == (3 if shared else 6)
    assert len({scopes["a", salt] for salt in (None, "a", "b")}) == 3


def test_keys_share_no_compiled_grammars(tmp_path, monkeypatch):
    (keys := tmp_path / "keys").write_text("a\nb\n")
    asked, ask = [], grammars._COMPILER._compile_in_fork
    monkeypatch.setattr(
        grammars._COMPILER, "_compile_in_fork", lambda *a: asked.append(a[0].scope) or ask(*a)
    )
    with serving(api_key_file=str(keys)) as server:
        server.scheduler.runs = [[EOS]]
        for key in "abab":
            with Client(server.client.address, api_key=key) as client:
                client.generate([1], regex="a secret|")
    assert list(dict.fromkeys(asked)) == [job.cache_salt for job in server.scheduler.jobs[:2]]


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
OPTIONS = {
    **dict.fromkeys(["max_tokens", "n", "seed", "top_k", "top_p", "temperature"], 1),
    **{"model": "smol", "stream": False, "stream_options": {"include_usage": True}},
    **{"stop": ["z"], "stop_token_ids": [9], "logit_bias": {"7": 1}, "cache_salt": "a"},
    **{"prediction": {"content": [{"text": "a"}]}, "response_format": {"type": "text"}},
}
CONVERSATION = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "reasoning_details": [{"text": "a"}], "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "a"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": "auto",
    "chat_template_kwargs": {"a": 1},
}
# As JSON text, since `json.dumps` cannot write some of them.
ODD_VALUES = [
    *("null", "true", "0", "-1", "1.5", "2147483648", "9" * 30, "9" * 400, "9" * 5000, "1e400"),
    *("1e-400", "1e99999999", "1e" + "9" * 30, "NaN", "[]", "{}", "[null]", "[[1]]", '{"": {}}'),
    *('""', '"a"', '"1e999"', '"\\ud83c"', '"\\u0000"', '{"\\udc00": 1}', '"{{ a }}"', '"{"'),
    *(
        f'"{"é" * 50_000}"',
        f'{{"{"a" * 50_000}": 1}}',
        json_array("1", 20_000),
        json_array('"a"', 2000),
    ),
    *("[" * depth + "]" * depth for depth in (190, 5000)),
    *('{"text":' * depth + "1" + "}" * depth for depth in (190, 5000)),
]


def nested_keys(value):
    """Yield (container, key) for every value nested in `value`."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from nested_keys(value[key])


def with_odd_value(body, rng):
    """Return the JSON of `body` with one value, picked at random, replaced by an odd one."""
    body = json.loads(json.dumps(body))
    container, key = rng.choice(list(nested_keys(body)))
    container[key] = "ODD"
    return json.dumps(body).replace('"ODD"', rng.choice(ODD_VALUES))


def test_odd_http_requests_get_only_clean_refusals(server):
    rng, statuses = random.Random(11), set()
    batch = {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 1}
    for path, body in [
        (CHAT, CONVERSATION),
        (CHAT, CONVERSATION | OPTIONS),
        (TEXT, batch | OPTIONS),
    ] * 200:
        data = with_odd_value(body, rng)
        status, text = server.http(path, data.encode())
        assert status in (200, 400, 404), data[:1000]
        assert status == 200 or len(json.loads(text)["error"]["message"]) <= 600
        statuses.add(status)
    assert {200, 400} <= statuses


def test_odd_grpc_requests_get_only_clean_refusals(server):
    rng, codes = random.Random(11), set()
    for _ in range(250):
        request = ChatBody.parse(json.dumps(CONVERSATION | OPTIONS).encode()).request()
        message = rng.choice(
            [request, *request.messages, request.tools[0], request.messages[1].tool_calls[0]]
        )
        strings = [field.name for field, value in message.ListFields() if isinstance(value, str)]
        setattr(
            message, rng.choice(strings), rng.choice([*ODD_VALUES, with_odd_value(SCHEMA, rng)])
        )
        data = bytearray(request.SerializeToString())
        for _ in range(rng.randrange(3)):  # Changes a field's type, number, length or value.
            data[rng.randrange(-60, 60)] = rng.randrange(256)
        code, details = send_grpc(server, bytes(data))
        assert code in ("OK", "INVALID_ARGUMENT"), (details, data[:1000])
        codes.add(code)
    assert len(codes) == 2
