"""All four services on a CPU, with a tiny model and a DFlash head."""

import os
import signal
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import longstride
from longstride.client.inference import RequestError, join_chunks
from longstride.rpc.channels import CHANNEL_OPTIONS
from tests.support.serving_probes import (
    FLOAT32_NEAR_TIE,
    GREEDY,
    PATIENCE,
    at_once,
    metrics,
    shortfalls,
    tokens_per_round,
    wait_until,
)

PROMPT = list(range(10, 30))


def launch(tiny_checkpoints, **settings):
    folder, _ = tiny_checkpoints
    sizes = {"kv_tokens": 512, "max_batch_tokens": 64, "speculative_num_draft_tokens": 8}
    return longstride.launch(
        folder / "target", draft=str(folder / "dflash"), device="cpu", **sizes | settings
    )


@pytest.fixture(scope="module")
def client(tiny_checkpoints):
    with launch(tiny_checkpoints) as client:
        yield client


@pytest.fixture
def assert_greedy(tiny_checkpoints):
    def check(prompt, result, num_tokens):
        assert len(result.token_ids) == num_tokens
        assert shortfalls(tiny_checkpoints[1], prompt, result.token_ids).max() < FLOAT32_NEAR_TIE

    return check


def wait_until_idle(client):
    wait_until(lambda: metrics(client)["kv_pages used"] == 0)
    exported = metrics(client)
    assert exported["kv_pages free"] + exported["kv_pages cached"] == 512 / 16


def test_every_service_answers_health_checks(client):
    assert len(client.addresses) == 4
    for address in client.addresses.values():
        with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 10)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_every_service_is_in_the_metrics_and_they_agree_with_usage(client):
    before = metrics(client)
    usage = client.generate(PROMPT, max_tokens=60, **GREEDY).usage
    wait_until_idle(client)
    after = metrics(client)
    deltas = {name: value - before.get(name, 0) for name, value in after.items()}
    speculation = usage.speculation
    assert deltas["requests_total grpc ok"] == 1
    assert deltas["generated_tokens_total"] == 1 + speculation.rounds + speculation.accepted == 60
    for name in "rounds", "drafted", "accepted":
        assert deltas[f"speculation_{name}_total"] == getattr(speculation, name) > 0
    assert deltas["target_rows_total"] > speculation.drafted
    assert deltas["draft_rounds_total"] >= speculation.rounds - 1
    assert (after["link grpc"], after["lossy"], after["draft_faults_total"]) == (1, 0, 0)


def test_requests_that_preempt_each_other_get_the_same_tokens_as_alone(client, assert_greedy):
    settings = [
        GREEDY,
        GREEDY | {"logprobs": 2, "prompt_logprobs": 1},
        {"temperature": 1, "seed": -5, "ignore_eos": True},
        {"temperature": 0.8, "seed": 6, "top_k": 9, "top_p": 0.9, "min_tokens": 150},
        {"temperature": 1, "seed": 7, "frequency_penalty": 1, "regex": "([a-z]{5}[0-9] ){30}"},
    ]
    requests = [(PROMPT[i:], each | {"max_tokens": 150}) for i, each in enumerate(settings)]
    before = metrics(client)["retractions_total"]
    batched = at_once(client, requests)
    assert metrics(client)["retractions_total"] > before
    assert_greedy(PROMPT, batched[0], 150)
    for (prompt, options), result in zip(requests, batched, strict=True):
        plain = client.generate(prompt, speculation=False, **options)
        assert result.token_ids == plain.token_ids
        assert result.usage.speculation.drafted > plain.usage.speculation.drafted == 0
        expected = [score.logprob for score in [*plain.prompt_logprobs, *plain.logprobs]]
        scores = [score.logprob for score in [*result.prompt_logprobs, *result.logprobs]]
        assert scores == pytest.approx(expected, abs=1e-3)
    wait_until_idle(client)


def test_a_stop_string_inside_a_predicted_run(client):
    options = {"temperature": 2, "seed": 1, "max_tokens": 80, "regex": "[a-z]{80}"}
    text = client.generate(PROMPT, **options).text
    predicted = client.generate(PROMPT, prediction=text, **options)
    assert predicted.text == text and tokens_per_round(predicted) > 6
    assert predicted.usage.accepted_prediction_tokens == 80
    for start in range(30, 38):
        result = client.generate(PROMPT, prediction=text, stop=text[start : start + 5], **options)
        assert (result.text, result.usage.completion_tokens) == (text[:start], start + 5)


def test_requests_that_fail_or_are_cancelled_do_not_affect_others(client, assert_greedy):
    bystander = client.stream(PROMPT, max_tokens=200, **GREEDY)
    chunks = [next(bystander)]
    with pytest.raises(RequestError, match="512"):
        client.generate(PROMPT * 26)
    with pytest.raises(RequestError, match="nowhere"):
        client.generate(PROMPT, grammar="start: nowhere")
    with pytest.raises(RequestError) as late:
        client.generate(PROMPT, max_tokens=490, speculation=False, timeout=0.05, **GREEDY)
    assert late.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    cancelled = client.stream(PROMPT[3:], max_tokens=200, **GREEDY)
    next(cancelled)
    cancelled.close()
    assert_greedy(PROMPT, join_chunks([*chunks, *bystander]), 200)
    wait_until_idle(client)


@pytest.mark.parametrize("service", ["draft-worker", "target-worker", "scheduler", "router"])
def test_a_pause_of_any_service_changes_nothing(client, service):
    options = GREEDY | {"max_tokens": 100, "regex": "[a-z ]+"}
    expected = client.generate(PROMPT, **options)
    chunks = []
    for chunk in client.stream(PROMPT, timeout=PATIENCE, **options):
        chunks.append(chunk)
        if len(chunks) in (2, 5, 9):
            os.kill(client.pids[service], signal.SIGSTOP)
            time.sleep(0.1)
            os.kill(client.pids[service], signal.SIGCONT)
    result = join_chunks(chunks)
    assert result.token_ids == expected.token_ids
    assert result.usage.speculation.accepted == expected.usage.speculation.accepted


def test_a_lossy_replica_says_so(tiny_checkpoints, assert_greedy, capfd):
    with launch(tiny_checkpoints, speculative_accept_threshold_acc=0.1) as client:
        assert "sampled output is lossy" in capfd.readouterr().err
        assert metrics(client)["lossy"] == 1
        assert_greedy(PROMPT, client.generate(PROMPT, max_tokens=40, **GREEDY), 40)
    assert "Traceback" not in capfd.readouterr().err
