"""Fake workers and fake routers to put around a scheduler."""

import asyncio
import functools
import tempfile
from array import array
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from longstride.config import Config
from longstride.rpc.channels import PROTOCOL_VERSION, SERVER_OPTIONS
from longstride.scheduler import service
from longstride.v1 import metrics_pb2, metrics_pb2_grpc, worker_pb2, worker_pb2_grpc
from longstride.v1.scheduler_pb2 import Choice, Prompt, Submission, Submissions
from longstride.v1.scheduler_pb2_grpc import SchedulerStub
from tests.scheduler.simulated_device import SimulatedDevice, make_replica

MANY_TOKENS = 4000  # A job with this max_tokens is still running when a test acts on it.


def in_event_loop(test):
    """Run an async test in its own event loop, with a time limit."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 30))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


class FakeWorkers(worker_pb2_grpc.TargetWorkerServicer, worker_pb2_grpc.DraftWorkerServicer):
    """Both workers, over a simulated device. Clearing one of the events holds up that stage."""

    def __init__(self):
        self.device = SimulatedDevice(make_replica(pages=4096, weights_fingerprint="ours"))
        self.target_plans, self.draft_plans = [], []
        self.linked, self.drafting = asyncio.Event(), asyncio.Event()
        self.linked.set()
        self.drafting.set()
        self.verifying = asyncio.Event()
        self.verifying.set()
        self.dead = set()  # Add "target" or "draft" to make that worker fail.
        self.drafter_is_stalled = False  # whether a stuck round is the drafter's fault
        self.ready = worker_pb2.DraftReady(link="grpc", link_id=1)
        self.padding = ""  # makes results large enough to fill a reader's buffers

    async def Describe(self, request, context):
        return self.device.replica

    async def Verify(self, plans, context):
        yield worker_pb2.Result()
        async for plan in plans:
            if "target" in self.dead:
                await context.abort(grpc.StatusCode.INTERNAL, "out of memory")
            await self.verifying.wait()
            self.target_plans.append(plan)
            self.device.receive(plan)
            result = self.device.step()
            result.runs[0].error = self.padding
            yield result

    async def Rescue(self, request, context):
        if self.drafter_is_stalled:
            self.verifying.set()
        return worker_pb2.RescueResponse(released=self.drafter_is_stalled)

    async def Replace(self, steps, context):
        """Take any folder as one tensor, with the folder's name as its fingerprint."""
        async for step in steps:
            if step.folder:
                fingerprint = step.folder
            if step.HasField("commit"):
                assert not self.device.pending
                self.device.forget()
            yield worker_pb2.WeightReply(tensors=1, weights_fingerprint=fingerprint)

    async def Draft(self, plans, context):
        await self.linked.wait()
        if "draft" in self.dead:
            await context.abort(grpc.StatusCode.INTERNAL, "wrong tokenizer")
        yield self.ready
        async for plan in plans:
            await self.drafting.wait()
            if "draft" in self.dead:
                return
            self.draft_plans.append(plan)


def submission(job, ids, **fields):
    """Return a call with one prompt, and a choice for each id."""
    choices = [Choice(id=id, seed=job.seed, **fields) for id in ids]
    token_ids = array("i", job.prompt).tobytes()
    prompt = Prompt(token_ids=token_ids, max_tokens=job.max_tokens, choices=choices)
    return Submission(call=ids[0], job=job, prompts=[prompt])


class FakeRouter:
    """Sends jobs on one stream, and keeps the updates by job id."""

    def __init__(self, channel):
        self.call = SchedulerStub(channel).Serve(wait_for_ready=True)
        self.updates = defaultdict(list)

    async def send(self, jobs=None, cancelled=(), **fields):
        submissions = [submission(job, [id], **fields) for id, job in (jobs or {}).items()]
        await self.call.write(Submissions(submissions=submissions, cancelled=cancelled))

    async def read(self):
        message = await self.call.read()
        for update in message.updates:
            self.updates[update.id].append(update)
        return message

    async def last(self, id):
        """Wait until a job has ended, and return its last update."""
        while not (self.updates[id] and self.updates[id][-1].run.finish):
            await self.read()
        return self.updates[id][-1]

    async def output(self, id):
        await self.last(id)
        return [token for update in self.updates[id] for token in update.run.token_ids]


class ServiceHarness:
    """Starts the scheduler service, and connects routers and probes to it."""

    def __init__(self, config, workers, channel):
        self.config, self.workers, self.channel = config, workers, channel
        self.task, self.drain = None, asyncio.Event()

    def start(self):
        self.task = asyncio.create_task(service.serve(self.config, self.drain))

    async def router(self):
        router = FakeRouter(self.channel)
        replica = (await router.call.read()).replica
        assert replica.protocol_version == PROTOCOL_VERSION and replica.tokenizer_fingerprint
        assert replica.pages == self.workers.device.replica.pages
        return router

    async def serving(self, service=""):
        stub = health_pb2_grpc.HealthStub(self.channel)
        reply = await stub.Check(
            health_pb2.HealthCheckRequest(service=service), wait_for_ready=True
        )
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    async def idle(self):
        """Wait until no page is in use, and return the metrics."""
        while True:
            stub = metrics_pb2_grpc.MetricsStub(self.channel)
            page = (await stub.Scrape(metrics_pb2.ScrapeRequest())).text.decode()
            values = {
                next(iter(sample.labels.values()), sample.name): sample.value
                for family in text_string_to_metric_families(page)
                if family.name != "longstride_snapshots"
                for sample in family.samples
            }
            assert values["free"] + values["cached"] + values["used"] == 4096
            if not values["used"]:
                return values


@asynccontextmanager
async def scheduler_service(start=True, **options):
    """Yield a harness around a real scheduler service and fake workers, on Unix sockets."""
    with tempfile.TemporaryDirectory() as folder:
        names = "scheduler", "target", "draft"
        sockets = {f"{name}_address": f"unix:{folder}/{name}" for name in names}
        Path(folder, "config.json").write_text("{}")
        config, workers = Config(folder, **sockets, **options), FakeWorkers()
        server = grpc.aio.server(options=[*SERVER_OPTIONS, ("grpc.http2.bdp_probe", 0)])
        worker_pb2_grpc.add_TargetWorkerServicer_to_server(workers, server)
        worker_pb2_grpc.add_DraftWorkerServicer_to_server(workers, server)
        worker_pb2_grpc.add_WeightsServicer_to_server(workers, server)
        server.add_insecure_port(config.target_address)
        server.add_insecure_port(config.draft_address)
        await server.start()
        quick = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.http2.bdp_probe", 0)]
        async with grpc.aio.insecure_channel(config.scheduler_address, quick) as channel:
            harness = ServiceHarness(config, workers, channel)
            if start:
                harness.start()
            try:
                yield harness
            finally:
                await channel.close()
                if harness.task and harness.task.cancel():
                    await asyncio.wait([harness.task])
                await server.stop(None)
