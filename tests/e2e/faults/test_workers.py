"""A server under load loses its draft worker twice, and then its target worker."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

import longstride
from tests.e2e.faults.cluster import settings
from tests.support.serving_probes import (
    FLOAT32_NEAR_TIE,
    GREEDY,
    PATIENCE,
    is_serving,
    kill_in_mid_stream,
    metrics,
    shortfalls,
    tokens_per_round,
    wait_until,
)

PROMPT = list(range(10, 60))


def answer(client, num_tokens=41):
    return client.generate(PROMPT, max_tokens=num_tokens, timeout=PATIENCE, **GREEDY)


@contextmanager
def steady_load(client, results, num_tokens):
    """Run two clients, so that some request is nearly always in mid-stream."""
    done = threading.Event()

    def call(num_tokens):
        while not done.is_set():
            results.append(answer(client, num_tokens))

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call, num_tokens), pool.submit(call, num_tokens - 77)]
        try:
            yield
        finally:
            done.set()
    for caller in callers:
        caller.result()


def lose_the_drafter(client, signum):
    def drafts_again():
        assert all(is_serving(client.admin_address, probe) for probe in ("", "liveness"))
        return answer(client).usage.speculation.drafted

    wait_until(lambda: metrics(client)["requests_running"])
    before = client.pids
    os.kill(before["draft-worker"], signum)
    assert answer(client).usage.speculation.drafted == 0
    wait_until(drafts_again)
    # This prompt was cached while there was no drafter.
    assert tokens_per_round(answer(client)) > 3.5
    assert not psutil.pid_exists(before.pop("draft-worker"))
    assert before.items() < client.pids.items()


def test_serving_survives_the_loss_of_each_worker(device, tiny, capfd):
    (folder, model), results = tiny, []
    link, num_tokens = ("cuda-ipc", 1500) if device == "cuda" else ("grpc", 200)
    with longstride.launch(folder, **settings(folder) | {"device": device, "link": link}) as client:
        assert tokens_per_round(answer(client)) > 3.5
        with steady_load(client, results, num_tokens):
            lose_the_drafter(client, signal.SIGKILL)
            lose_the_drafter(client, signal.SIGSTOP)
        assert metrics(client)["retractions_total"] > 0

        options = GREEDY | {"max_tokens": num_tokens}
        interrupted = kill_in_mid_stream(client, "target-worker", PROMPT, **options)
        assert len(interrupted.token_ids) == num_tokens and tokens_per_round(interrupted) > 3
        exported = metrics(client)

    for tokens in {tuple(result.token_ids) for result in [*results, interrupted]}:
        assert shortfalls(model, PROMPT, tokens).max() < FLOAT32_NEAR_TIE
    restarts = [exported[f"restarts_total {name}"] for name in client.addresses]
    assert (restarts, exported["failovers_total"], exported[f"link {link}"]) == ([1, 2, 0, 0], 1, 1)
    for stage in "draft", "verify", "handover":
        assert exported[f"round_stage_seconds_count {stage}"] > 0
    assert exported["drafts_accepted_total model"] > exported["drafts_accepted_total suffix"] == 0
    assert "Traceback" not in capfd.readouterr().err
