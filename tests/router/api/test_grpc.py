"""The gRPC API, and through it the request path that every API shares."""

import asyncio
import math

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from longstride.client.inference import AsyncClient, RequestError
from longstride.v1.job_pb2 import FINISH_ERROR, Run
from tests.router.harness import (
    CONTEXT,
    EOS,
    HI,
    VOCAB,
    cuts,
    encode,
    run_in_loop,
    serving,
    smol_tokenizer,
    wait_for,
)


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


def test_text_chat_and_token_prompts_become_jobs(server):
    server.say("Yes.")
    chat = smol_tokenizer().apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    for prompt, ids in [("Hello you", encode("Hello you")), (HI, chat), ([5, 6], [5, 6])]:
        result = server.client.generate(prompt)
        assert (result.text, result.finish_reason) == ("Yes.", "stop")
        assert (server.job.prompt, result.usage.prompt_tokens) == (ids, len(ids))
        assert server.job.max_tokens == CONTEXT - len(ids)


def test_defaults(server):
    server.say("Yes.")
    server.client.generate("a")
    server.client.generate("a")
    earlier, job = server.scheduler.jobs[-2:]
    assert (job.temperature, job.top_k, job.top_p, job.min_p) == (1, 0, 1, 0)
    assert (job.repetition_penalty, job.speculation, job.stop_token_ids) == (1, True, [EOS])
    assert not any(map(job.HasField, ["logprobs", "prompt_logprobs", "grammar_start_token"]))
    assert job.seed != earlier.seed


def test_options_reach_the_job(server):
    server.say("Yes, it is.")
    same = {
        "max_tokens": 3,
        "min_tokens": 2,
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.75,
        "min_p": 0.125,
        "seed": 0,
        "speculation": False,
        "frequency_penalty": 0.25,
        "presence_penalty": -0.5,
        "repetition_penalty": 1.5,
        "logit_bias": {9: -100},
        "stop_token_ids": [9],
        "logprobs": 0,
    }
    server.client.generate("a", ignore_eos=True, **same)
    assert {name: getattr(server.job, name) for name in same} == same
    server.client.generate("a", seed=-1, top_k=-1, temperature=1e-40)
    assert (server.job.seed, server.job.top_k, server.job.temperature) == (2**64 - 1, 0, 0)


def test_a_chunk_for_each_round_and_usage_in_the_last(server):
    runs = [[100], [101, 102, 103], [104], [105, EOS]]
    server.scheduler.runs = [[], *runs]
    chunks = list(server.client.stream("a b"))
    assert [chunk.token_ids for chunk in chunks] == runs
    assert [chunk.finish_reason for chunk in chunks] == [None, None, None, "stop"]
    assert chunks[-2].usage is None
    usage, speculation = chunks[-1].usage, chunks[-1].usage.speculation
    assert (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) == (2, 7, 1)
    assert (speculation.rounds, speculation.drafted, speculation.accepted) == (3, 21, 3)


def test_split_characters_survive_every_cut_and_every_length(server):
    ids = encode("a 😀 漢字\ufffd é")
    for server.scheduler.runs in cuts([*ids, EOS]):
        assert server.client.generate("a").text == "a 😀 漢字\ufffd é"
    for length in range(1, len(ids)):
        result = server.client.generate("a", max_tokens=length)
        assert result.text == smol_tokenizer().decode(ids[:length])
        assert (result.finish_reason, result.usage.completion_tokens) == ("length", length)


@pytest.mark.parametrize(
    ("stop", "text", "through"),
    [
        (["two three"], "one two tw ", "one two tw two three"),
        (["five", "ne t"], "o", "one two"),
        (["wo", "two"], "one ", "one two"),
        (["😀"], "one two tw two three ", "one two tw two three 😀"),
        (["one"], "", "one"),
    ],
)
def test_stop_strings_at_every_cut(server, stop, text, through):
    for server.scheduler.runs in cuts(encode("one two tw two three 😀 four five six")):
        result = server.client.generate("a", stop=stop)
        assert (result.text, result.finish_reason) == (text, "stop")
        assert result.token_ids == encode(through)
        speculation = result.usage.speculation
        assert result.usage.completion_tokens == len(result.token_ids)
        assert result.usage.completion_tokens == 1 + speculation.rounds + speculation.accepted
    wait_for(lambda: server.scheduler.ids[-1] in server.scheduler.cancelled)


def test_held_text_is_released(server):
    server.scheduler.runs = [[token] for token in [*encode("one two one"), EOS]]
    chunks = server.client.stream("a", stop=["one three", ""])
    assert [chunk.text for chunk in chunks] == ["", "one tw", "o ", "one"]


def test_a_stop_string_in_the_last_allowed_token_is_a_stop(server):
    server.say("one two three")
    result = server.client.generate("a", stop="two", max_tokens=2)
    assert (result.text, result.finish_reason) == ("one ", "stop")


def test_min_tokens_outlasts_stop_strings(server):
    server.say("one, two, three")
    assert server.client.generate("a", stop=",", min_tokens=2).text == "one, two"


def test_stop_special_and_padding_tokens_add_no_text(server):
    one, two, three = encode("one two three")
    server.scheduler.runs = [[one, EOS, VOCAB - 1], [two, three]]
    result = server.client.generate("a", stop_token_ids=[three], ignore_eos=True, logprobs=0)
    assert (result.text, result.usage.completion_tokens) == ("one two", 5)
    tokens = [entry.token for entry in result.logprobs]
    assert tokens == [b"one", b"<|im_end|>", b"", b" two", b" three"]


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": -1},
        {"min_tokens": 5, "max_tokens": 4},
        {"temperature": -0.1},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"top_k": -2},
        {"top_p": 1.1},
        {"min_p": math.nan},
        {"frequency_penalty": math.nan},
        {"presence_penalty": 2.5},
        {"repetition_penalty": 0},
        {"logit_bias": {1: math.nan}},
        {"logit_bias": {VOCAB: 1}},
        {"logit_bias": dict.fromkeys(range(1025), 1)},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": range(10, 74)},
        {"stop": ["a"] * 65},
        {"stop": "a" * 257},
        {"logprobs": 21},
        {"prompt_logprobs": -1},
        {"tools": [{"name": "f"}]},
        {"tool_choice": "x" * 20_000},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(server, options):
    jobs = len(server.scheduler.jobs)
    with pytest.raises(RequestError, match=f"^{next(iter(options))} ") as caught:
        server.client.generate("a", **options)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert len(server.scheduler.jobs) == jobs


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "must be given"),
        ([], "must be given"),
        ([VOCAB], "outside the vocabulary"),
        ([1] * CONTEXT, "This model's maximum context length is 2048"),
        ("a " * 3_000_000, "more than the context"),
        ([{"role": "robot", "content": "a"}], "robot"),
        ("a" * 17_000_000, "larger than max"),
    ],
    ids=range(7),
)
def test_a_bad_prompt_is_refused(server, prompt, message):
    with pytest.raises(RequestError, match=message):
        server.client.generate(prompt)


def test_the_context_can_be_filled_but_not_exceeded(server):
    server.say("one two three")
    assert server.client.generate([1] * (CONTEXT - 2), max_tokens=2).text == "one two"
    with pytest.raises(RequestError, match="context length"):
        server.client.generate([1] * (CONTEXT - 2), max_tokens=3)


def test_the_client_refuses_unknown_and_conflicting_options(server):
    with pytest.raises(TypeError, match="max_token"):
        server.client.generate("a", max_token=1)
    with pytest.raises(ValueError, match="json_object, regex"):
        server.client.generate("a", regex="a", json_object=True)


def test_leaving_and_deadlines_reach_the_scheduler(server):
    server.scheduler.runs = [[100]]
    for _ in server.client.stream("a"):
        break
    wait_for(lambda: server.scheduler.ids[-1] in server.scheduler.cancelled)
    with pytest.raises(RequestError) as caught:
        server.client.generate("a", timeout=0.5)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_for(lambda: server.scheduler.ids[-1] in server.scheduler.cancelled)


@pytest.mark.parametrize(("invalid", "code"), [(True, "INVALID_ARGUMENT"), (False, "INTERNAL")])
def test_a_failed_job_fails_only_its_call(server, invalid, code):
    server.scheduler.runs = [[100]]
    failing, other = server.client.stream("a"), server.client.stream("a")
    next(failing), next(other)
    first, second = server.scheduler.ids[-2:]
    server.scheduler.send(first, Run(finish=FINISH_ERROR, error="NaN logits"), invalid=invalid)
    server.scheduler.send(second, Run(token_ids=[101]))
    with pytest.raises(RequestError, match="NaN logits") as caught:
        next(failing)
    assert caught.value.code().name == code
    assert next(other).token_ids == [101]


def test_a_slow_reader_delays_nobody_and_loses_nothing(server):
    ids = list(range(1000, 3000))
    server.scheduler.runs = [[token] for token in ids]
    slow = server.client.stream("a", max_tokens=len(ids), logprobs=20)
    chunks = [next(slow)]
    server.say("Quick")
    assert server.client.generate("a").text == "Quick"  # The scheduler answers it after the other.
    chunks += slow
    assert [token for chunk in chunks for token in chunk.token_ids] == ids
    assert sum(len(chunk.logprobs) for chunk in chunks) == len(ids)
    assert chunks[-1].usage.speculation.rounds == len(ids) - 1


def test_async_client(server):
    async def talk():
        async with AsyncClient(server.client.address) as client:
            results = await asyncio.gather(*(client.generate(HI) for _ in range(100)))
            assert {result.text for result in results} == {"All at once."}
            assert (await client.model()).name == "smol"
            with pytest.raises(RequestError, match="top_p"):
                await client.generate("a", top_p=2)
            server.scheduler.runs = [[100]]
            async for _ in client.stream("a"):
                break
            scheduler = server.scheduler
            await asyncio.to_thread(wait_for, lambda: scheduler.ids[-1] in scheduler.cancelled)

    server.say("All at once.")
    run_in_loop(talk()).result()


def test_model(server):
    model = server.client.model()
    assert (model.name, model.max_model_len, model.vocab_size) == ("smol", CONTEXT, VOCAB)
    assert (model.dtype, model.drafter, model.random_weights) == ("float32", "dflash+suffix", False)


def test_reflection(server):
    with grpc.insecure_channel(server.client.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"longstride.v1.Inference", "grpc.health.v1.Health"} <= set(database.get_services())
        file = database.FindFileContainingSymbol("longstride.v1.Inference")
    assert file.service[0].method[0].name == "Generate"
