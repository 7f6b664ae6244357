"""Tensor-parallel ranks that die, hang or cannot start."""

import re
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

import longstride
from longstride.client.inference import join_chunks
from longstride.rpc.child import LONGSTRIDE_COMMAND
from tests.support.serving_probes import GREEDY, PATIENCE, is_serving, metrics, wait_until
from tests.support.tiny_models import greedy, write_target, write_tokenizer

PROMPT = list(range(10, 30))


@pytest.fixture
def model(tmp_path):
    written = write_target(tmp_path / "model")
    write_tokenizer(tmp_path / "model")
    return written


def other_rank(pid):
    """Wait for the child to become a rank. Suspended any sooner, it would hold up its parent."""

    def ranks():
        with suppress(psutil.NoSuchProcess):
            return [each for each in psutil.Process(pid).children() if "--rank" in each.cmdline()]

    return wait_until(ranks)[0]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def standalone_target(folder, *options):
    """Run a target worker alone, and yield the processes of rank 0 and rank 1."""
    command = [
        *LONGSTRIDE_COMMAND,
        "target-worker",
        folder / "model",
        "--tp=2",
        "--device=cpu",
        *options,
    ]
    command += [f"--target-address=unix:{folder}/target", "--kv-tokens=256"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as rank_0:
        try:
            yield rank_0, other_rank(rank_0.pid)
        finally:
            rank_0.kill()


def test_a_request_survives_a_ranks_death_and_no_rank_outlives_rank_0(model, tmp_path, caplog):
    options = {"tp": 2, "device": "cpu", "kv_tokens": 256, "speculation": "off"}
    updated = write_target(tmp_path / "updated", seed=2)
    with longstride.launch(tmp_path / "model", **options) as client:
        with longstride.AdminClient(client.admin_address) as admin:
            admin.update_weights(tmp_path / "updated", timeout=PATIENCE)
        stream = client.stream(PROMPT, max_tokens=60, timeout=PATIENCE, **GREEDY)
        chunks = [next(stream)]
        other_rank(client.pids["target-worker"]).kill()
        assert join_chunks([*chunks, *stream]).token_ids == greedy(updated, PROMPT, 60)
        assert metrics(client)["restarts_total target-worker"] == 1
        assert "rank 1 of the target was ended by signal 9" in caplog.text

        rank_1 = other_rank(client.pids["target-worker"])
        rank_1.suspend()
        rank_1.parent().kill()
        wait_until(lambda: is_gone(rank_1))


def test_an_idle_rank_ignores_signals_but_a_frozen_one_ends_the_worker(model, tmp_path):
    with standalone_target(tmp_path, "--stall-seconds=1") as (rank_0, rank_1):
        rank_1.send_signal(signal.SIGINT)
        rank_1.send_signal(signal.SIGTERM)
        wait_until(lambda: is_serving(f"unix:{tmp_path}/target"))
        with pytest.raises(subprocess.TimeoutExpired):
            rank_0.wait(1.5)
        rank_1.suspend()
        log = rank_0.communicate(timeout=PATIENCE)[1]
    assert re.findall("error: (.*)", log) == ["rank 1 of the target is frozen"]
    assert rank_0.returncode == 1 and "Traceback" not in log and is_gone(rank_1)


def test_a_rank_that_cannot_start_gives_one_message(model, tmp_path):
    with standalone_target(tmp_path) as (rank_0, rank_1):
        rank_1.suspend()
        next(line for line in rank_0.stderr if "waiting for" in line)  # Rank 0 has read the config.
        (tmp_path / "model/config.json").write_text("{")
        rank_1.resume()
        log = rank_0.stderr.read()
        assert rank_0.wait(PATIENCE) == 1
    (error,) = re.findall("error: (.*)", log)
    assert re.match(r"rank 1 of the target: \S+ is not valid JSON", error)
    assert "Traceback" not in log and is_gone(rank_1)
