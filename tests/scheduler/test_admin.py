"""Pausing, aborting and flushing, with fake workers and fake routers."""

import asyncio

import grpc
import pytest

from longstride.client.admin import AdminClient
from longstride.client.inference import RequestError
from longstride.v1.admin_pb2 import (
    PAUSE_MODE_ABORT,
    PAUSE_MODE_WAIT,
    AbortRequest,
    FlushCacheRequest,
    GetStatusRequest,
    PauseRequest,
    ResumeRequest,
    UpdateWeightsRequest,
)
from longstride.v1.admin_pb2_grpc import AdminStub
from longstride.v1.job_pb2 import FINISH_ABORT, FINISH_LENGTH
from tests.scheduler.harness import MANY_TOKENS, in_event_loop, scheduler_service, until
from tests.scheduler.simulated_device import expected_output, make_job, random_tokens

PROMPT = random_tokens(41)
ENDLESS = make_job(PROMPT, MANY_TOKENS, request_id="endless")
LONG, SHORT = make_job(PROMPT, 400), make_job(PROMPT)


async def start(harness, job):
    """Return an admin stub, and a router whose job 1 has emitted its first token."""
    router = await harness.router()
    await router.send({1: job})
    await router.read()
    return AdminStub(harness.channel), router


async def wait_for_queue(admin, length):
    while (await admin.GetStatus(GetStatusRequest())).queued != length:
        pass


def update(admin, **fields):
    return admin.UpdateWeights(iter([UpdateWeightsRequest(folder="new", **fields)]))


async def assert_fails(code, call):
    with pytest.raises(grpc.aio.AioRpcError) as failure:
        await call
    assert failure.value.code() == code


async def assert_aborted(router, id, job):
    last, output = await router.last(id), await router.output(id)
    assert last.run.finish == FINISH_ABORT and not (last.busy or last.invalid)
    assert output == expected_output(make_job(job.prompt, len(output)))


@in_event_loop
async def test_a_pause_holds_every_request_and_is_no_stall():
    async with scheduler_service(stall_seconds=0.3) as harness:
        admin, router = await start(harness, LONG)
        status = await admin.Pause(PauseRequest())
        num_rounds = len(harness.workers.target_plans)
        assert status.paused and status.running == 1
        while not (await router.read()).paused:
            pass
        await router.send({2: SHORT})
        await wait_for_queue(admin, 1)
        await asyncio.sleep(0.6)
        assert await harness.serving() and await harness.serving("liveness")
        assert len(harness.workers.target_plans) == num_rounds

        assert not (await admin.Resume(ResumeRequest())).paused
        assert await router.output(1) == expected_output(LONG)
        assert await router.output(2) == expected_output(SHORT)
        assert router.updates[2][0].queue_seconds > router.updates[1][0].queue_seconds > 0
        assert (await harness.idle())["longstride_paused"] == 0


@in_event_loop
async def test_a_waiting_pause_returns_once_the_started_requests_have_finished():
    async with scheduler_service() as harness:
        admin, router = await start(harness, LONG)
        status = await admin.Pause(PauseRequest(mode=PAUSE_MODE_WAIT))
        assert status.paused and not status.running
        await router.send({2: SHORT})
        await wait_for_queue(admin, 1)
        assert await router.output(1) == expected_output(LONG)
        assert (await harness.idle())["longstride_paused"] == 1
        await assert_fails(grpc.StatusCode.INVALID_ARGUMENT, admin.Pause(PauseRequest(mode=9)))


@in_event_loop
async def test_abort_ends_the_named_requests_or_all_and_frees_their_pages():
    async with scheduler_service() as harness:
        admin, router = await start(harness, ENDLESS)
        other = make_job([1], MANY_TOKENS)
        await router.send(dict.fromkeys(range(2, 12), other))
        await wait_for_queue(admin, 3)
        assert (await admin.Abort(AbortRequest())).aborted == 0
        assert (await admin.Abort(AbortRequest(request_ids=["endless", "unknown"]))).aborted == 1
        await assert_aborted(router, 1, ENDLESS)
        assert (await admin.Abort(AbortRequest(all=True))).aborted == 10
        for id in range(2, 12):
            await assert_aborted(router, id, other)
        assert await router.output(1) and not await router.output(11)
        assert (await router.last(11)).queue_seconds > 0
        assert (await harness.idle())["longstride_aborts_total"] >= 11


@pytest.mark.parametrize("who_aborts", ["the operator", "the pause", "the update"])
@in_event_loop
async def test_an_update_in_a_pause_ends_old_outputs_and_keeps_new_requests(who_aborts):
    async with scheduler_service() as harness:
        admin, router = await start(harness, ENDLESS)
        await admin.Pause(PauseRequest())
        await router.send({2: SHORT})
        failed_over = make_job([1], request_id="endless")
        await router.send({3: failed_over}, output=[1], weights_fingerprint="ours")
        await wait_for_queue(admin, 2)
        await assert_fails(grpc.StatusCode.FAILED_PRECONDITION, update(admin))
        if who_aborts == "the operator":
            await admin.Abort(AbortRequest(request_ids=["endless"]))
        elif who_aborts == "the pause":
            await admin.Pause(PauseRequest(mode=PAUSE_MODE_ABORT))
        assert (await update(admin, abort=who_aborts == "the update")).weights_version == "new"
        await assert_aborted(router, 1, ENDLESS)
        await assert_aborted(router, 3, failed_over)

        status = await admin.GetStatus(GetStatusRequest())
        assert (status.paused, status.queued, status.weights_version) == (True, 1, "new")
        await admin.Resume(ResumeRequest())
        assert await router.output(2) == expected_output(SHORT)
        assert (await router.last(2)).cached_tokens == 0


@in_event_loop
async def test_abort_frees_an_update_that_is_waiting():
    async with scheduler_service() as harness:
        admin, router = await start(harness, ENDLESS)
        waiting = update(admin)
        await admin.Abort(AbortRequest(all=True))
        assert (await waiting).weights_version == "new"
        await assert_aborted(router, 1, ENDLESS)


@in_event_loop
async def test_a_slow_router_gets_the_old_weights_updates_before_the_new_version():
    async with scheduler_service() as harness:
        harness.workers.padding = "x" * 30_000
        admin, router = await start(harness, make_job([1], 100, speculation=False))
        await update(admin)
        await router.send({2: SHORT})
        await until(lambda: sum(len(p.admissions) for p in harness.workers.target_plans) == 2)
        version, versions = "ours", {1: set(), 2: set()}
        while not router.updates[2]:
            message = await router.read()
            version = message.replica.weights_fingerprint or version
            for each in message.updates:
                versions[each.id].add(version)
        assert versions == {1: {"ours"}, 2: {"new"}}


@in_event_loop
async def test_a_flush_forgets_even_the_prefix_of_a_running_request():
    async with scheduler_service() as harness:
        admin, router = await start(harness, LONG)
        await admin.Pause(PauseRequest())
        assert (await admin.FlushCache(FlushCacheRequest())).running == 1
        await admin.Resume(ResumeRequest())
        for id, num_cached in (2, 0), (3, 40):
            await router.send({id: SHORT})
            assert (await router.last(id)).cached_tokens == num_cached
        assert await router.output(1) == expected_output(LONG)


@in_event_loop
async def test_draining_ends_a_pause_and_finishes_its_requests():
    async with scheduler_service() as harness:
        admin, router = await start(harness, LONG)
        await admin.Pause(PauseRequest())
        await router.send({2: SHORT})
        await wait_for_queue(admin, 1)
        harness.workers.verifying.clear()
        harness.drain.set()
        while not (await router.read()).draining:
            pass
        await assert_fails(grpc.StatusCode.FAILED_PRECONDITION, admin.Pause(PauseRequest()))
        harness.workers.verifying.set()
        assert [(await router.last(id)).run.finish for id in (1, 2)] == [FINISH_LENGTH] * 2
        await harness.task


@in_event_loop
async def test_a_pause_outlasts_a_new_draft_worker():
    async with scheduler_service() as harness:
        admin, router = await start(harness, LONG)
        workers = harness.workers
        workers.linked.clear()
        workers.dead.add("draft")
        await until(lambda: not workers.target_plans[-1].link_id)
        await admin.Pause(PauseRequest())
        workers.dead.clear()
        workers.linked.set()
        await wait_for_queue(admin, 1)  # The request is retracted, and still counts as started.
        await assert_fails(grpc.StatusCode.FAILED_PRECONDITION, update(admin))
        await admin.Resume(ResumeRequest())
        assert await router.output(1) == expected_output(LONG)


@in_event_loop
async def test_every_call_needs_the_secret(tmp_path):
    (tmp_path / "secret").write_text(secret := "s" * 32)

    def try_calls(address):
        with AdminClient(address) as stranger, AdminClient(address, secret) as admin:
            for name in "pause", "resume", "abort", "flush_cache", "status":
                with pytest.raises(RequestError) as refusal:
                    getattr(stranger, name)(timeout=20)
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
                getattr(admin, name)(timeout=20)
            with pytest.raises(ValueError, match="not 'retract'"):
                admin.pause("retract")

    async with scheduler_service(service_secret_file=str(tmp_path / "secret")) as harness:
        while not await harness.serving():
            pass
        await asyncio.to_thread(try_calls, harness.config.scheduler_address)
