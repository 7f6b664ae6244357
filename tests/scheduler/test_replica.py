"""The scheduler as one replica of many: continued jobs, load, draining and stalls."""

import asyncio

import pytest

from longstride.rpc.channels import CHANNEL_OPTIONS, SERVER_OPTIONS
from longstride.scheduler.workers import WorkerLost
from tests.scheduler.harness import ENDLESS, in_event_loop, replica
from tests.scheduler.simulated_device import Rig, expected_output, make_job, text


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@in_event_loop
async def test_a_job_is_continued_only_on_the_weights_that_began_it():
    job = make_job(text(40), 30, prompt_logprobs=0)
    whole = expected_output(job)
    async with replica() as bench:
        router = await bench.router()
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
    rig, cached = Rig(), []
    for salt in b"", b"a", b"b", b"a", b"":
        request = rig.submit(text(41), cache_salt=salt)
        rig.drain()
        cached.append(request.cached_tokens)
    assert cached == [0, 0, 0, 40, 40]


@in_event_loop
async def test_a_full_queue_refuses_and_an_idle_router_learns_the_load(caplog):
    caplog.set_level("INFO")
    async with replica(max_queued_requests=3) as bench:
        busy, idle = await bench.router(), await bench.router()
        bench.fake.verifying.clear()
        await busy.send({id: make_job([1], request_id=f"r{id}") for id in range(10)})
        assert "3 requests are waiting" in (await busy.last(9)).run.error
        assert (await idle.read()).load == 6  # Three of them are running.
        bench.fake.verifying.set()
        assert [(await busy.last(id)).busy for id in range(10)] == [False] * 6 + [True] * 4
        while (await idle.read()).load:
            pass
    assert [caplog.text.count(f"request r{id}:") for id in range(10)] == [1] * 10


@pytest.mark.parametrize("drain_seconds", [0, 20])
@in_event_loop
async def test_draining_refuses_new_jobs_and_finishes_the_rest_in_its_time(drain_seconds):
    async with replica(drain_seconds=drain_seconds) as bench:
        router, job = await bench.router(), make_job([1], 20)
        bench.fake.verifying.clear()
        await router.send({1: job})
        await router.read()
        bench.drain.set()
        assert (await router.read()).draining
        if drain_seconds:
            assert not await bench.serving() and await bench.serving("liveness")
            await router.send({2: job})
            assert (await router.last(2)).busy
            bench.fake.verifying.set()
            assert await router.output(1) == expected_output(job)
        assert (await router.last(1)).busy == (not drain_seconds)
        await bench.task


@in_event_loop
async def test_a_stalled_drafter_is_replaced_and_all_kv_is_built_again(caplog):
    async with replica(stall_seconds=0.3) as bench:
        router, fake, job = await bench.router(), bench.fake, make_job(text(40), ENDLESS)
        fake.held_up = True
        fake.linked.clear()
        fake.verifying.clear()
        await router.send({1: job})
        await until(lambda: any(not plan.link_id for plan in fake.target_plans))
        assert await bench.serving() and await bench.serving("liveness")

        fake.ready.link_id, fake.ready.weights_fingerprint = 2, "older"
        fake.held_up = False
        fake.linked.set()
        await until(lambda: "missed a weight update" in caplog.text)
        fake.ready.link_id, fake.ready.weights_fingerprint = 3, "ours"
        assert await router.output(1) == expected_output(job)

        plans = {id: [p for p in fake.target_plans if p.link_id == id] for id in range(4)}
        assert not plans[2] and not any(p.entries[0].drafts for p in plans[0])
        (resumed,) = plans[3][0].admissions
        assert resumed.output and not resumed.cached_pages
        assert any(plan.entries[0].drafts for plan in plans[3])


@in_event_loop
async def test_a_frozen_target_fails_liveness_but_idling_and_loading_do_not():
    async with replica(stall_seconds=0.3) as bench:
        bench.fake.linked.clear()
        assert await bench.serving("liveness") and not await bench.serving()
        bench.fake.linked.set()
        router = await bench.router()
        await asyncio.sleep(0.6)
        assert await bench.serving("liveness")
        bench.fake.verifying.clear()
        await router.send({1: make_job([1])})
        assert (await router.last(1)).busy
        assert not await bench.serving("liveness")
        with pytest.raises(WorkerLost, match="target worker is stuck"):
            await bench.task


@in_event_loop
async def test_acceptance_by_depth_and_the_node_budget():
    async with replica(speculative_num_draft_tokens=6) as bench:
        router = await bench.router()
        before = await bench.idle()
        await router.send({1: make_job([1], 1 + 4 + 4 + 4 + 3)})
        await router.last(1)
        after = await bench.idle()
        assert [after[depth] - before[depth] for depth in "123"] == [4, 4, 3]
        assert after["longstride_node_budget"] == 6


@in_event_loop
async def test_messages_grow_with_rounds_and_may_exceed_four_mebibytes():
    async with replica() as bench:
        router = await bench.router()
        jobs = {id: make_job([1], 20, speculation=False) for id in range(200)}
        await router.send(jobs | {200: make_job([1], cache_salt=bytes(5 * 2**20))})
        for id in range(201):
            assert not (await router.last(id)).run.error
        assert len(bench.fake.target_plans) < 200 * 20 / 6


def test_a_silent_call_is_pinged_no_more_often_than_servers_allow():
    channel, server = dict(CHANNEL_OPTIONS), dict(SERVER_OPTIONS)
    least = server["grpc.http2.min_ping_interval_without_data_ms"]
    assert channel["grpc.keepalive_time_ms"] > least
    assert channel["grpc.http2.max_pings_without_data"] == 0
    assert server["grpc.keepalive_permit_without_calls"]
