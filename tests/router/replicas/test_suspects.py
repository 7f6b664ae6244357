"""Only the job that crashes replicas is given up, and not the jobs that ran beside it."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from longstride.router.replicas import placement, scheduler_stream
from longstride.router.replicas.suspects import SuspectQueue
from tests.router.harness import ScriptedScheduler, assert_fails, bare_model, serving, wait_for

CRASH_TOKEN = 666


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(placement, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(scheduler_stream, "RETRY_SECONDS", 0.02)


class CrashingScheduler(ScriptedScheduler):
    """Crashes on the prompt [CRASH_TOKEN], before it answers any job in the same message."""

    def __init__(self, folder):
        super().__init__(folder)
        self.num_crashes, self.runs = 0, [[5]] * 2

    def _read(self, submissions):
        super()._read(self._until_crash(submissions))

    def _until_crash(self, submissions):
        for message in submissions:
            prompts = [p.token_ids for each in message.submissions for p in each.prompts]
            if CRASH_TOKEN.to_bytes(4, "little") in prompts:
                self.num_crashes += 1
                self.runs = [[5]] * (2 if self.num_crashes < placement.SUSPECT_LOSSES else 20)
                return self.outbox.put(None)
            yield message


def test_only_the_request_that_crashes_the_replica_fails(tmp_path):
    model, replica = bare_model(tmp_path), CrashingScheduler(tmp_path)
    with serving(schedulers=[replica], **model) as server, ThreadPoolExecutor() as threads:
        others = [threads.submit(server.client.generate, [i], max_tokens=20) for i in range(4)]
        wait_for(lambda: len(replica.jobs) == 4)
        assert_fails(
            "UNAVAILABLE", lambda: server.client.generate([CRASH_TOKEN]), "lost 4 replicas"
        )
        assert [each.result().token_ids for each in others] == [[5] * 20] * 4
        assert replica.num_crashes == placement.MAX_LOSSES


def test_a_request_that_makes_progress_outlasts_any_number_of_replicas(tmp_path):
    model, replica = bare_model(tmp_path), ScriptedScheduler(tmp_path)
    stride = placement.CLEARING_ROUNDS
    replica.runs = [[5]] * stride
    with serving(schedulers=[replica], **model) as server:
        stream, tokens = server.client.stream([1]), []
        for attempt in range(1, 2 * placement.MAX_LOSSES):
            while len(tokens) < attempt * stride:
                tokens += next(stream).token_ids
            replica.runs = replica.runs + [[5]] * stride
            replica.outbox.put(None)
        wait_for(lambda: len(replica.jobs) == 2 * placement.MAX_LOSSES)
        assert next(stream).token_ids[0] == 5


def test_the_choices_of_a_call_crash_no_more_replicas_than_one_would(tmp_path):
    model, replica = bare_model(tmp_path), CrashingScheduler(tmp_path)
    with serving(schedulers=[replica], **model) as server:
        assert server.http("/v1/completions", {"prompt": [CRASH_TOKEN], "n": 16})[0] == 503
        assert replica.num_crashes == placement.MAX_LOSSES


def test_a_long_queue_of_suspects_empties_in_few_steps_and_only_the_culprit_is_blamed():
    async def run(culprit):
        queue, running, blamed, steps = SuspectQueue(), {}, Counter(), 0

        def add(job):
            queue.add(job, job, lambda alone: running.update({job: alone}))

        for job in range(2000):
            add(job)
        await asyncio.sleep(0)
        while running:
            tried, steps = dict(running), steps + 1
            running.clear()
            for job, alone in tried.items():
                if culprit in tried and not alone:
                    add(job)
                else:
                    blamed[job] += job == culprit
                    queue.remove(job)
            await asyncio.sleep(0)
        assert len(blamed) == 2000
        return steps, +blamed

    steps, blamed = asyncio.run(run(None))
    assert steps < 50 and not blamed
    steps, blamed = asyncio.run(run(1500))
    assert steps < 200 and blamed == {1500: 1}
