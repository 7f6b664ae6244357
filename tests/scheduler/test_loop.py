"""The scheduler as one replica of many: continued jobs, load, draining and stalls."""

import asyncio

import pytest

from longstride.rpc.channels import CHANNEL_OPTIONS, SERVER_OPTIONS
from longstride.scheduler.workers import WorkerLost
from tests.scheduler.harness import MANY_TOKENS, in_event_loop, scheduler_service, until
from tests.scheduler.simulated_device import Simulation, expected_output, make_job, random_tokens


@in_event_loop
async def test_a_job_is_continued_only_on_the_weights_that_began_it():
    job = make_job(random_tokens(40), 30, prompt_logprobs=0)
    whole = expected_output(job)
    async with scheduler_service() as harness:
        router = await harness.router()
        for id in 1, 2:
            await router.send({id: job}, output=whole[:20], weights_fingerprint="ours")
            assert await router.output(id) == whole[20:]
            assert not any(update.run.prompt_scores for update in router.updates[id])
        assert (await router.last(2)).cached_tokens == 40
        await router.send({3: job}, output=whole[:20], weights_fingerprint="theirs")
        assert (await router.last(3)).busy
        for id, output in (4, whole), (5, [99]):
            await router.send({id: job}, output=output)
            assert (await router.last(id)).invalid


def test_only_equal_salts_share_a_prefix():
    sim, cached = Simulation(), []
    for salt in b"", b"a", b"b", b"a", b"":
        request = sim.submit(random_tokens(41), cache_salt=salt)
        sim.drain()
        cached.append(request.num_cached_tokens)
    assert cached == [0, 0, 0, 40, 40]


@in_event_loop
async def test_a_full_queue_refuses_and_an_idle_router_learns_the_load(caplog):
    caplog.set_level("INFO")
    async with scheduler_service(max_queued_requests=3) as harness:
        busy, idle = await harness.router(), await harness.router()
        harness.workers.verifying.clear()
        await busy.send({id: make_job([1], request_id=f"r{id}") for id in range(10)})
        assert "3 requests are waiting" in (await busy.last(9)).run.error
        assert (await idle.read()).load == 6  # Three of them are running.
        harness.workers.verifying.set()
        assert [(await busy.last(id)).busy for id in range(10)] == [False] * 6 + [True] * 4
        while (await idle.read()).load:
            pass
    assert [caplog.text.count(f"request r{id}:") for id in range(10)] == [1] * 10


@pytest.mark.parametrize("drain_seconds", [0, 20])
@in_event_loop
async def test_draining_refuses_new_jobs_and_finishes_the_rest_in_its_time(drain_seconds):
    async with scheduler_service(drain_seconds=drain_seconds) as harness:
        router, job = await harness.router(), make_job([1], 20)
        harness.workers.verifying.clear()
        await router.send({1: job})
        await router.read()
        harness.drain.set()
        assert (await router.read()).draining
        if drain_seconds:
            assert not await harness.serving() and await harness.serving("liveness")
            await router.send({2: job})
            assert (await router.last(2)).busy
            harness.workers.verifying.set()
            assert await router.output(1) == expected_output(job)
        assert (await router.last(1)).busy == (not drain_seconds)
        await harness.task


@in_event_loop
async def test_a_stalled_drafter_is_replaced_and_all_kv_is_built_again(caplog):
    async with scheduler_service(stall_seconds=0.3) as harness:
        router, workers, job = (
            await harness.router(),
            harness.workers,
            make_job(random_tokens(40), MANY_TOKENS),
        )
        workers.drafter_is_stalled = True
        workers.linked.clear()
        workers.verifying.clear()
        await router.send({1: job})
        await until(lambda: any(not plan.link_id for plan in workers.target_plans))
        assert await harness.serving() and await harness.serving("liveness")

        workers.ready.link_id, workers.ready.weights_fingerprint = 2, "older"
        workers.drafter_is_stalled = False
        workers.linked.set()
        await until(lambda: "missed a weight update" in caplog.text)
        workers.ready.link_id, workers.ready.weights_fingerprint = 3, "ours"
        assert await router.output(1) == expected_output(job)

        plans = {id: [p for p in workers.target_plans if p.link_id == id] for id in range(4)}
        assert not plans[2] and not any(p.entries[0].max_drafts for p in plans[0])
        (resumed,) = plans[3][0].admissions
        assert resumed.output and not resumed.cached_pages
        assert any(plan.entries[0].max_drafts for plan in plans[3])


@in_event_loop
async def test_a_frozen_target_fails_liveness_but_idling_and_loading_do_not():
    async with scheduler_service(stall_seconds=0.3) as harness:
        harness.workers.linked.clear()
        assert await harness.serving("liveness") and not await harness.serving()
        harness.workers.linked.set()
        router = await harness.router()
        await asyncio.sleep(0.6)
        assert await harness.serving("liveness")
        harness.workers.verifying.clear()
        await router.send({1: make_job([1])})
        assert (await router.last(1)).busy
        assert not await harness.serving("liveness")
        with pytest.raises(WorkerLost, match="target worker is stuck"):
            await harness.task


@in_event_loop
async def test_acceptance_by_depth_and_the_node_budget():
    async with scheduler_service(speculative_num_draft_tokens=6) as harness:
        router = await harness.router()
        before = await harness.idle()
        await router.send({1: make_job([1], 1 + 4 + 4 + 4 + 3)})
        await router.last(1)
        after = await harness.idle()
        assert [after[depth] - before[depth] for depth in "123"] == [4, 4, 3]
        assert after["longstride_node_budget"] == 6


@in_event_loop
async def test_messages_grow_with_rounds_and_may_exceed_four_mebibytes():
    async with scheduler_service() as harness:
        router = await harness.router()
        jobs = {id: make_job([1], 20, speculation=False) for id in range(200)}
        await router.send(jobs | {200: make_job([1], cache_salt=bytes(5 * 2**20))})
        for id in range(201):
            assert not (await router.last(id)).run.error
        assert len(harness.workers.target_plans) < 200 * 20 / 6


def test_a_silent_call_is_pinged_no_more_often_than_servers_allow():
    channel, server = dict(CHANNEL_OPTIONS), dict(SERVER_OPTIONS)
    least = server["grpc.http2.min_ping_interval_without_data_ms"]
    assert channel["grpc.keepalive_time_ms"] > least
    assert channel["grpc.http2.max_pings_without_data"] == 0
    assert server["grpc.keepalive_permit_without_calls"]
