"""The scheduler between fake workers and fake routers, on Unix sockets."""

import asyncio
import os
import signal
import sys

import grpc
import pytest

from longstride.errors import SetupError
from longstride.scheduler import routers
from longstride.v1.job_pb2 import FINISH_ERROR, FINISH_LENGTH
from tests.scheduler.harness import MANY_TOKENS, in_event_loop, scheduler_service
from tests.scheduler.simulated_device import expected_output, make_job, random_tokens


@in_event_loop
async def test_two_routers_use_the_same_ids_and_both_workers_get_every_plan():
    async with scheduler_service() as harness:
        jobs = {
            await harness.router(): make_job(random_tokens(600), 30, seed=seed) for seed in range(2)
        }
        for router, job in jobs.items():
            await router.send({7: job})
            assert await router.output(7) == expected_output(job)
            assert all(update.run.token_ids for update in router.updates[7])
        assert [router.updates[7][-1].cached_tokens for router in jobs] == [0, 596]
        values = await harness.idle()
        assert values["cached"] and values["longstride_round_seconds_count"]
        assert values["longstride_requests_running"] == values["longstride_requests_queued"] == 0
        while len(harness.workers.draft_plans) < len(harness.workers.target_plans):
            await asyncio.sleep(0.01)
        assert harness.workers.draft_plans == harness.workers.target_plans


@in_event_loop
async def test_serving_starts_when_the_draft_worker_is_ready():
    async with scheduler_service() as harness:
        harness.workers.linked.clear()
        assert not await harness.serving()
        harness.workers.linked.set()
        await harness.router()
        assert await harness.serving()


@in_event_loop
async def test_without_speculation_no_draft_worker_is_needed():
    async with scheduler_service(speculation="off") as harness:
        harness.workers.linked.clear()
        router = await harness.router()
        await router.send({1: make_job([1], 5)})
        await router.last(1)
        assert [len(update.run.token_ids) for update in router.updates[1]] == [1] * 5


@in_event_loop
async def test_a_worker_that_fails_to_start_is_a_setup_error():
    async with scheduler_service() as harness:
        harness.workers.dead.add("draft")
        with pytest.raises(SetupError, match="draft worker stopped: wrong tokenizer"):
            await harness.task


@in_event_loop
async def test_a_bad_job_is_invalid_and_harms_nobody():
    async with scheduler_service() as harness:
        router = await harness.router()
        await router.send({4: make_job([1], 5000), 5: make_job([1])})
        assert (await router.last(5)).run.finish == FINISH_LENGTH
        update = await router.last(4)
        assert update.invalid and update.run.finish == FINISH_ERROR
        assert "exceed the 4096 tokens" in update.run.error
        await router.send({6: make_job([1])}, cancelled=[5, 99])
        await router.last(6)
        assert sum(len(plan.admissions) for plan in harness.workers.target_plans) == 2


@pytest.mark.parametrize("how", ["cancel the job", "close the stream", "hang up"])
@in_event_loop
async def test_a_job_that_nobody_wants_stops(how):
    async with scheduler_service() as harness:
        router = await harness.router()
        await router.send({1: make_job([1], MANY_TOKENS, speculation=False)})
        await router.read()
        if how == "cancel the job":
            await router.send(cancelled=[1])
        elif how == "close the stream":
            await router.call.done_writing()
        else:
            router.call.cancel()
        await harness.idle()
        assert len(harness.workers.target_plans) < MANY_TOKENS


@in_event_loop
async def test_a_router_that_does_not_read_delays_nobody_and_is_dropped(monkeypatch):
    monkeypatch.setattr(routers, "MAX_UNSENT_UPDATES", 50)
    async with scheduler_service() as harness:
        harness.workers.padding = "x" * 100_000
        stuck, healthy = await harness.router(), await harness.router()
        await stuck.send({1: make_job([1], MANY_TOKENS, speculation=False)})
        await healthy.send({1: make_job([2], 40)})
        assert len(await healthy.output(1)) == 40
        await harness.idle()
        assert len(harness.workers.target_plans) < MANY_TOKENS
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await stuck.last(1)
        assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@in_event_loop
async def test_decoding_goes_on_plainly_when_the_draft_worker_dies(caplog):
    async with scheduler_service() as harness:
        router, job = await harness.router(), make_job([1], 200)
        harness.workers.dead.add("draft")
        await router.send({1: job})
        assert await router.output(1) == expected_output(job)
        assert not router.updates[1][-2].run.drafted
        assert "the draft worker stopped" in caplog.text


@in_event_loop
async def test_a_draft_worker_that_stops_reading_is_dropped(monkeypatch, caplog):
    monkeypatch.setattr("longstride.scheduler.workers.MAX_UNSENT_PLANS", 8)
    async with scheduler_service() as harness:
        router = await harness.router()
        harness.workers.drafting.clear()
        harness.workers.linked.clear()
        for id in range(20):
            await router.send({id: make_job([1], 6, prediction=[1] * 500_000)})
            await router.last(id)
        assert not any(update.run.drafted for update in router.updates[id])
        assert "the draft worker stopped reading plans" in caplog.text


@pytest.mark.parametrize(
    ("how", "status", "cause"),
    [
        ("target", os.EX_UNAVAILABLE, "the target worker stopped"),
        ("signal", 0, "scheduler has"),
    ],
)
@in_event_loop
async def test_the_process_fails_every_job_before_it_exits(how, status, cause):
    async with scheduler_service(start=False) as harness:
        program = "from longstride.scheduler.service import Config, run\n"
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", f"{program}run({harness.config!r})"
        )
        try:
            router = await harness.router()
            jobs = {id: make_job([1], MANY_TOKENS, speculation=False) for id in range(11)}
            await router.send(jobs)
            await router.read()
            process.send_signal(signal.SIGINT) if how == "signal" else harness.workers.dead.add(
                "target"
            )
            for id in range(11):
                update = await router.last(id)
                assert cause in update.run.error and update.busy and not update.invalid
            assert await process.wait() == status
        finally:
            if process.returncode is None:
                process.kill()
