"""The scheduler between fake workers and fake routers, on Unix sockets."""

import asyncio
import os
import signal
import sys

import grpc
import pytest

from longstride.errors import SetupError
from longstride.scheduler import routers, workers
from longstride.v1.job_pb2 import FINISH_ERROR, FINISH_LENGTH
from tests.scheduler.harness import ENDLESS, in_event_loop, replica
from tests.scheduler.simulated_device import expected_output, make_job, text


@in_event_loop
async def test_two_routers_use_the_same_ids_and_both_workers_get_every_plan():
    async with replica() as bench:
        jobs = {await bench.router(): make_job(text(600), 30, seed=seed) for seed in range(2)}
        for router, job in jobs.items():
            await router.send({7: job})
            assert await router.output(7) == expected_output(job)
            assert all(update.run.token_ids for update in router.updates[7])
        assert [router.updates[7][-1].cached_tokens for router in jobs] == [0, 596]
        values = await bench.idle()
        assert values["cached"] and values["longstride_round_seconds_count"]
        assert values["longstride_requests_running"] == values["longstride_requests_queued"] == 0
        while len(bench.fake.draft_plans) < len(bench.fake.target_plans):
            await asyncio.sleep(0.01)
        assert bench.fake.draft_plans == bench.fake.target_plans


@in_event_loop
async def test_serving_starts_when_the_draft_worker_is_ready():
    async with replica() as bench:
        bench.fake.linked.clear()
        assert not await bench.serving()
        bench.fake.linked.set()
        await bench.router()
        assert await bench.serving()


@in_event_loop
async def test_without_speculation_no_draft_worker_is_needed():
    async with replica(speculation="off") as bench:
        bench.fake.linked.clear()
        router = await bench.router()
        await router.send({1: make_job([1], 5)})
        await router.last(1)
        assert [len(update.run.token_ids) for update in router.updates[1]] == [1] * 5


@in_event_loop
async def test_a_worker_that_fails_to_start_is_a_setup_error():
    async with replica() as bench:
        bench.fake.dead.add("draft")
        with pytest.raises(SetupError, match="draft worker stopped: wrong tokenizer"):
            await bench.task


@in_event_loop
async def test_a_bad_job_is_invalid_and_harms_nobody():
    async with replica() as bench:
        router = await bench.router()
        await router.send({4: make_job([1], 5000), 5: make_job([1])})
        assert (await router.last(5)).run.finish == FINISH_LENGTH
        update = await router.last(4)
        assert update.invalid and update.run.finish == FINISH_ERROR
        assert "exceed the 4096 tokens" in update.run.error
        await router.send({6: make_job([1])}, cancelled=[5, 99])
        await router.last(6)
        assert sum(len(plan.admissions) for plan in bench.fake.target_plans) == 2


@pytest.mark.parametrize("how", ["cancel the job", "close the stream", "hang up"])
@in_event_loop
async def test_a_job_that_nobody_wants_stops(how):
    async with replica() as bench:
        router = await bench.router()
        await router.send({1: make_job([1], ENDLESS, speculation=False)})
        await router.read()
        if how == "cancel the job":
            await router.send(cancelled=[1])
        elif how == "close the stream":
            await router.call.done_writing()
        else:
            router.call.cancel()
        await bench.idle()
        assert len(bench.fake.target_plans) < ENDLESS


@in_event_loop
async def test_a_router_that_does_not_read_delays_nobody_and_is_dropped(monkeypatch):
    monkeypatch.setattr(routers, "MAX_UNSENT_UPDATES", 50)
    async with replica() as bench:
        bench.fake.padding = "x" * 100_000
        stuck, healthy = await bench.router(), await bench.router()
        await stuck.send({1: make_job([1], ENDLESS, speculation=False)})
        await healthy.send({1: make_job([2], 40)})
        assert len(await healthy.output(1)) == 40
        await bench.idle()
        assert len(bench.fake.target_plans) < ENDLESS
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await stuck.last(1)
        assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@in_event_loop
async def test_decoding_goes_on_plainly_when_the_draft_worker_dies(caplog):
    async with replica() as bench:
        router, job = await bench.router(), make_job([1], 200)
        bench.fake.dead.add("draft")
        await router.send({1: job})
        assert await router.output(1) == expected_output(job)
        assert not router.updates[1][-2].run.drafted
        assert "the draft worker stopped" in caplog.text


@in_event_loop
async def test_a_draft_worker_that_stops_reading_is_dropped(monkeypatch, caplog):
    monkeypatch.setattr(workers, "MAX_UNSENT_PLANS", 8)
    async with replica() as bench:
        router = await bench.router()
        bench.fake.drafting.clear()
        bench.fake.linked.clear()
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
    async with replica(start=False) as bench:
        program = "from longstride.scheduler.service import Config, run\n"
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", f"{program}run({bench.config!r})"
        )
        try:
            router = await bench.router()
            jobs = {id: make_job([1], ENDLESS, speculation=False) for id in range(11)}
            await router.send(jobs)
            await router.read()
            process.send_signal(signal.SIGINT) if how == "signal" else bench.fake.dead.add("target")
            for id in range(11):
                update = await router.last(id)
                assert cause in update.run.error and update.busy and not update.invalid
            assert await process.wait() == status
        finally:
            if process.returncode is None:
                process.kill()
