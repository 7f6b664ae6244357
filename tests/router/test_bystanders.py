"""A call's prompts travel once, and only the job that brings replicas down is given up."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from longstride.router import placement, scheduler_stream
from longstride.router.turns import Turns
from tests.router.harness import EOS, ScriptedScheduler, bare_model, fails, serving, wait_for

POISON = 666


class Fragile(ScriptedScheduler):
    """Dies of the poison before it answers anything that came at about the same time."""

    def __init__(self, folder):
        super().__init__(folder)
        self.deaths, self.runs = 0, [[5]] * 2

    def _read(self, submissions):
        super()._read(self._until_poisoned(submissions))

    def _until_poisoned(self, submissions):
        for message in submissions:
            prompts = [p.token_ids for each in message.submissions for p in each.prompts]
            if POISON.to_bytes(4, "little") in prompts:
                self.deaths += 1
                self.runs = [[5]] * (2 if self.deaths < placement.SUSPECT_LOSSES else 20)
                return self.outbox.put(None)
            yield message


def test_only_the_request_that_brings_the_replica_down_is_charged(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(scheduler_stream, "RETRY_SECONDS", 0.02)
    model, replica = bare_model(tmp_path), Fragile(tmp_path)
    with serving(schedulers=[replica], **model) as server, ThreadPoolExecutor() as threads:
        bystanders = [threads.submit(server.client.generate, [i], max_tokens=20) for i in range(4)]
        wait_for(lambda: len(replica.jobs) == 4)
        fails("UNAVAILABLE", lambda: server.client.generate([POISON]), "lost 4 replicas")
        assert [each.result().token_ids for each in bystanders] == [[5] * 20] * 4
        assert replica.deaths == placement.MAX_LOSSES


def test_a_request_that_gets_on_outlasts_any_number_of_replicas(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(scheduler_stream, "RETRY_SECONDS", 0.02)
    model, replica = bare_model(tmp_path), ScriptedScheduler(tmp_path)
    stride = placement.CLEARING_ROUNDS
    replica.runs = [[5]] * stride
    with serving(schedulers=[replica], **model) as server:
        stream, tokens = server.client.stream([1]), []
        for life in range(1, 2 * placement.MAX_LOSSES):
            while len(tokens) < life * stride:
                tokens += next(stream).token_ids
            replica.runs = replica.runs + [[5]] * stride
            replica.outbox.put(None)
        wait_for(lambda: len(replica.jobs) == 2 * placement.MAX_LOSSES)
        assert next(stream).token_ids[0] == 5


def test_a_call_sends_each_prompt_and_its_settings_once(tmp_path):
    model, replica = bare_model(tmp_path), ScriptedScheduler(tmp_path)
    replica.runs = [[EOS]]
    body = {"prompt": [[7] * 2000, [8] * 2000], "n": 32, "logit_bias": dict.fromkeys(range(500), 1)}
    with serving(schedulers=[replica], **model) as server:
        assert server.http("/v1/completions", body)[0] == 200
    assert [job.prompt[0] for job in replica.jobs] == [7] * 32 + [8] * 32
    assert len({job.seed for job in replica.jobs}) == 64
    assert replica.received_bytes < 2 * 2000 * 4 + 8000


def test_the_choices_of_a_call_bring_down_no_more_replicas_than_one_would(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(scheduler_stream, "RETRY_SECONDS", 0.02)
    model, replica = bare_model(tmp_path), Fragile(tmp_path)
    with serving(schedulers=[replica], **model) as server:
        assert server.http("/v1/completions", {"prompt": [POISON], "n": 16})[0] == 503
        assert replica.deaths == placement.MAX_LOSSES


def test_a_long_line_of_suspects_is_cleared_in_few_steps_and_only_the_guilty_is_charged():
    async def run(guilty):
        turns, acting, charges, steps = Turns(), {}, Counter(), 0

        def join(member):
            turns.join(member, member, lambda alone: acting.update({member: alone}))

        for member in range(2000):
            join(member)
        await asyncio.sleep(0)
        while acting:
            tried, steps = dict(acting), steps + 1
            acting.clear()
            for member, alone in tried.items():
                if guilty in tried and not alone:
                    join(member)
                else:
                    charges[member] += member == guilty
                    turns.leave(member)
            await asyncio.sleep(0)
        assert len(charges) == 2000
        return steps, +charges

    steps, charges = asyncio.run(run(None))
    assert steps < 50 and not charges
    steps, charges = asyncio.run(run(1500))
    assert steps < 200 and charges == {1500: 1}
