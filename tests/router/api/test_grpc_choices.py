"""Several outputs in one gRPC call, and what each output's first response carries."""

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2

from tests.router.harness import assert_fails, encode, serving


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        server.say("One two three four five.")
        yield server


def test_each_output_has_its_index_and_describes_the_prompt_once(server):
    prompt = list(range(100, 170))  # Its log-probabilities reach the API in several parts.
    options = {"prompt_logprobs": 0, "return_prompt_token_ids": True, "request_id": "mine"}
    chunks = list(server.client.stream(prompt, n=3, seed=7, **options))
    assert [job.seed for job in server.scheduler.jobs[-3:]] == [7, 8, 9]
    assert {chunk.index for chunk in chunks} == {0, 1, 2}
    for index in range(3):
        first, *rest = [chunk for chunk in chunks if chunk.index == index]
        assert (first.request_id, first.prompt_token_ids) == ("mine", prompt)
        assert [entry.token_id for entry in first.prompt_logprobs] == prompt[1:]
        assert not any(c.request_id or c.prompt_token_ids or c.prompt_logprobs for c in rest)
        assert "".join(chunk.text for chunk in (first, *rest)) == "One two three four five."
        assert rest[-1].finish_reason == "stop"


def test_a_stream_has_the_prompts_ids_only_if_asked(server):
    assert not next(server.client.stream("Hello you")).prompt_token_ids
    assert server.client.generate("Hello you").prompt_token_ids == encode("Hello you")
    assert not server.client.generate("Hello you", return_prompt_token_ids=False).prompt_token_ids


def test_n_is_limited(server):
    assert len(server.client.generate("a", n=128, max_tokens=1).choices) == 128
    for n in (-1, 129):
        message = f"^n must be from 1 to 128, not {n}"
        assert_fails("INVALID_ARGUMENT", lambda n=n: server.client.generate("a", n=n), message)


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_both_versions_of_reflection(server, version):
    with grpc.insecure_channel(server.client.address) as channel:
        ask = channel.stream_stream(
            f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
            reflection_pb2.ServerReflectionRequest.SerializeToString,
            reflection_pb2.ServerReflectionResponse.FromString,
        )
        (reply,) = ask(iter([reflection_pb2.ServerReflectionRequest(list_services="")]))
    assert "longstride.v1.Inference" in {each.name for each in reply.list_services_response.service}
