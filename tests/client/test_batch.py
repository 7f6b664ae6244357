"""`generate_batch` and its results, against a real router."""

import asyncio
import json
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from longstride.client import AsyncClient, Client, RequestError
from longstride.supervisor.ports import free_port
from tests.router.harness import (
    CONTEXT,
    HI,
    ScriptedScheduler,
    assert_fails,
    bare_model,
    encode,
    run_in_loop,
    serving,
    smol_tokenizer,
    wait_for,
)

REPLY = "One 😀 three four."


@pytest.fixture(scope="module")
def running():
    with serving(schedulers=[ScriptedScheduler(max_running_requests=10)]) as server:
        yield server


@pytest.fixture
def server(running):
    running.say(REPLY)
    running.scheduler.busy = False
    running.scheduler.jobs.clear()
    running.scheduler.ids.clear()
    return running


def test_results_keep_the_order_of_prompts_of_every_kind(server):
    chat = smol_tokenizer().apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    ids = [[i, i + 1] for i in range(100)]
    results = server.client.generate_batch(iter(["Hello you", HI, np.array([7, 8]), *ids]))
    assert [each.prompt_token_ids for each in results] == [encode("Hello you"), chat, [7, 8], *ids]
    assert {(each.text, each.finish_reason, each.error) for each in results} == {
        (REPLY, "stop", None)
    }
    assert server.client.generate_batch([]) == []


def test_a_prompts_own_options_override_the_shared_ones(server):
    per_prompt = [{"seed": 10}, {"seed": 20, "max_tokens": 1, "n": 3, "request_id": "own"}]
    first, second = server.client.generate_batch(
        [[1], [2]], per_prompt=per_prompt, max_tokens=2, n=2, request_id="step"
    )
    seeds = sorted((job.prompt[0], job.seed) for job in server.scheduler.jobs)
    assert seeds == [(1, 10), (1, 11), (2, 20), (2, 21), (2, 22)]
    assert [(choice.index, len(choice.token_ids)) for choice in first.choices] == [(0, 2), (1, 2)]
    assert (second.usage.prompt_tokens, second.usage.completion_tokens) == (1, 3)
    assert (first.request_id, second.request_id) == ("step-0", "own")


def test_a_failure_names_its_prompt_and_loses_no_other_result(server, caplog):
    prompts = ["a", [1] * CONTEXT, [{"content": "a"}], None, "b", "c"]
    results = server.client.generate_batch(prompts, per_prompt=[{}] * 5 + [{"seed": "one"}])
    assert results[0].text == results[4].text == REPLY
    failures = [each.error for each in results if each.error]
    assert [(each.index, each.prompt) for each in failures] == [
        (i, prompts[i]) for i in (1, 2, 3, 5)
    ]
    assert {each.code for each in failures} == {"INVALID_ARGUMENT"}
    assert "context length" in failures[0].message and "role is required" in failures[1].message
    assert_fails(
        "INVALID_ARGUMENT", lambda: results[1].text, r"prompt 1 \(\[1, 1, .*context length"
    )
    assert "4 of 6 prompts have no output" in caplog.text


@pytest.mark.parametrize("ids", [np.ones(CONTEXT, int), [1, *np.ones(CONTEXT - 1, int)]])
def test_results_are_plain_data(server, ids):
    options = {"n": 2, "logprobs": 1, "prompt_logprobs": 0}
    results = server.client.generate_batch(["Hello you", ids], **options)
    assert pickle.loads(pickle.dumps(results)) == results
    good, bad = json.loads(json.dumps([each.to_dict() for each in results]))
    choice = good["choices"][1]
    assert [entry["token_id"] for entry in choice["logprobs"]] == choice["token_ids"]
    assert "".join(entry["token"] for entry in choice["logprobs"]).startswith(r"One \xf0\x9f")
    assert choice["logprobs"][0]["top"][0]["token_id"] == 300
    assert (
        good["usage"]["speculation"]["rounds"] == 2 * choice["usage"]["speculation"]["rounds"] > 0
    )
    assert (bad["choices"], bad["error"]["prompt"]) == ([], [1] * CONTEXT)


@pytest.mark.parametrize("prompts", [["a", "b"], [HI, HI], [[1], [2]], np.ones((2, 2), int)])
def test_generate_points_to_generate_batch(server, prompts):
    with pytest.raises(TypeError, match="for a list of prompts, use generate_batch"):
        server.client.generate(prompts)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "for one prompt, use generate"),
        (HI, {}, "for one prompt, use generate"),
        ([1, 2], {}, "for one prompt, use generate"),
        (["a"], {"max_token": 1}, "unknown options: max_token"),
        (["a"], {"seed": [1]}, "go in per_prompt"),
        (["a"], {"per_prompt": {"seed": [1]}}, "list of dicts"),
        (["a"], {"per_prompt": [{"sed": 1}]}, "unknown options in per_prompt: sed"),
        (["a"], {"per_prompt": [{}, {}]}, "2 entries for 1 prompts"),
        (["a"], {"concurrency": 0}, "at least 1"),
    ],
)
def test_a_mistake_in_the_whole_call_raises_before_anything_runs(server, prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        server.client.generate_batch(prompts, **options)
    assert not server.scheduler.jobs


def test_a_wrong_address_raises():
    with Client(f"127.0.0.1:{free_port()}") as client:
        assert_fails("UNAVAILABLE", lambda: client.generate_batch(["a"]))


def test_ctrl_c_cancels_a_window_of_twice_the_servers_seats(server):
    def interrupt():
        wait_for(lambda: len(scheduler.ids) >= 20)
        os.kill(os.getpid(), signal.SIGINT)

    scheduler = server.scheduler
    scheduler.runs = [[100]]  # No job ever ends.
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        server.client.generate_batch(["a"] * 100)
    wait_for(lambda: set(scheduler.ids) <= set(scheduler.cancelled))
    assert len(scheduler.ids) == 20


def test_a_full_server_is_waited_for(server):
    server.scheduler.busy = True
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(server.client.generate_batch, ["a"] * 30)
        wait_for(lambda: len(server.scheduler.jobs) > 20)
        server.scheduler.busy = False
    assert [each.text for each in batch.result()] == [REPLY] * 30


def test_a_server_that_stays_full_fails_the_prompts_that_are_left(server):
    server.scheduler.busy = True
    results = server.client.generate_batch(["a"] * 1000, retry_seconds=0.1)
    assert {each.error.code for each in results} == {"RESOURCE_EXHAUSTED"}
    assert "every replica is full" in results[-1].error.message
    assert len(server.scheduler.jobs) < 100


def test_a_request_that_is_too_large_is_not_taken_for_overload(server):
    small, large = server.client.generate_batch(["a", "a" * 17_000_000])
    assert small.text == REPLY and large.error.code == "RESOURCE_EXHAUSTED"
    assert "retry_seconds" not in large.error.message


def test_a_router_with_room_for_few_requests_answers_them_all(tmp_path):
    with serving(max_open_requests=3, **bare_model(tmp_path)) as server:
        server.scheduler.runs = [[5, 6]]
        results = server.client.generate_batch([[1]] * 40, max_tokens=2)
    assert [each.token_ids for each in results] == [[5, 6]] * 40


def test_both_clients_work_inside_an_event_loop(server):
    async def with_async_client():
        async with AsyncClient(server.client.address) as client:
            return await client.generate_batch(["a", "b"], n=2)

    async def as_in_a_notebook():
        return server.client.generate_batch(["a", "b"], n=2)

    results = run_in_loop(with_async_client()).result()
    assert results == asyncio.run(as_in_a_notebook())
    assert [choice.text for each in results for choice in each.choices] == [REPLY] * 4


def test_an_error_pickles():
    error = pickle.loads(pickle.dumps(RequestError(None, "full", "id", overloaded=True)))
    assert (str(error), error.request_id, error.retryable) == ("full", "id", True)
