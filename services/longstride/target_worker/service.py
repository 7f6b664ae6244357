"""The target worker's gRPC service and round loop."""

import logging
import queue
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack

import grpc
from prometheus_client import Counter, Gauge, Histogram

from longstride.config import Config
from longstride.rpc.child import abandon
from longstride.rpc.metrics import REGISTRY
from longstride.target_worker.engine import TargetEngine
from longstride.target_worker.handshake import offer_link, plan_link
from longstride.target_worker.parallel.launcher import RankLauncher
from longstride.target_worker.results import PendingResult
from longstride.target_worker.weights import TargetWeights
from longstride.v1 import worker_pb2_grpc
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import (
    DescribeRequest,
    Linked,
    LinkMessage,
    Plan,
    RescueRequest,
    RescueResponse,
    Result,
)
from longstride.worker.host import EXIT_SECONDS, Host, in_background

log = logging.getLogger(__name__)

ROWS = Counter("longstride_target_rows", "Rows planned for the target", registry=REGISTRY)
HOST_TIME = Histogram(
    "longstride_target_host_seconds",
    "Host time for a round: enqueueing it on a GPU, running it on a CPU",
    buckets=[0.0001 * 2**power for power in range(16)],
    registry=REGISTRY,
)
LOSSY = Gauge("longstride_lossy", "1 if the accept thresholds change output", registry=REGISTRY)
LINK = Gauge("longstride_link", "1 for the link in use", ["kind"], registry=REGISTRY)


def _await(event: threading.Event, context: grpc.ServicerContext) -> None:
    while not event.wait(0.2):
        if not context.is_active():
            context.abort(grpc.StatusCode.UNAVAILABLE, "the target worker did not start")


class TargetWorker(worker_pb2_grpc.TargetWorkerServicer):
    engine: TargetEngine

    def __init__(self, host: Host) -> None:
        self.host = host
        self.loaded, self.warm = threading.Event(), threading.Event()
        self.pending: queue.SimpleQueue[PendingResult | None] = queue.SimpleQueue()
        self._drafter: grpc.ServicerContext | None = None  # the latest Link call

    def Describe(self, request: DescribeRequest, context: grpc.ServicerContext) -> Replica:
        _await(self.loaded, context)
        return self.engine.replica

    def Verify(self, plans: Iterator[Plan], context: grpc.ServicerContext) -> Iterator[Result]:
        self.host.receive(plans, context)
        context.add_callback(lambda: self.pending.put(None))
        _await(self.warm, context)
        yield Result(round=0)
        for pending in iter(self.pending.get, None):
            yield pending.collect()

    def Link(
        self, messages: Iterator[LinkMessage], context: grpc.ServicerContext
    ) -> Iterator[LinkMessage]:
        _await(self.loaded, context)
        if self._drafter and self._drafter.is_active():
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this target has a drafter")
        self._drafter = context
        outbox: queue.SimpleQueue[LinkMessage | None] = queue.SimpleQueue()
        link = yield from offer_link(self.engine.verifier, messages, outbox.put)
        link_id = 1 + secrets.randbits(63)
        self.engine.links[link_id] = link
        LINK.labels(link.name).set(1)

        def unlink() -> None:
            del self.engine.links[link_id]
            link.release()
            LINK.labels(link.name).set(0)
            outbox.put(None)

        in_background(lambda: link.follow(self.engine.stages.filter(messages)), unlink)
        yield LinkMessage(linked=Linked(id=link_id))
        yield from iter(outbox.get, None)

    def Rescue(self, request: RescueRequest, context: grpc.ServicerContext) -> RescueResponse:
        held_up = any(link.held_up() for link in list(self.engine.links.values()))
        if held_up and self._drafter:
            self._drafter.cancel()  # Which unlinks, as the drafter's death would.
        return RescueResponse(released=held_up)


def run(config: Config) -> None:
    host = Host(config)
    worker = TargetWorker(host)
    with (
        host.serving(
            config.target_address,
            lambda server: worker_pb2_grpc.add_TargetWorkerServicer_to_server(worker, server),
        ),
        ExitStack() as stack,
    ):
        config, team = plan_link(config), None
        if config.tp > 1:
            stack.callback(signal.alarm, EXIT_SECONDS)  # NCCL can hold up an exit for ever.
            team = stack.enter_context(RankLauncher(config, abandon).running())
        engine = worker.engine = TargetEngine(config, team)
        worker.loaded.set()
        LOSSY.set(config.lossy)
        if config.lossy:
            log.warning("an accept threshold is below 1: sampled output is lossy, not the model's")
        if engine.device.type == "cuda":
            log.info("compiling kernels and capturing graphs")
        engine.verifier.warm_up()
        engine.handover.warm_up()
        host.updater.weights = TargetWeights(engine)
        if team:
            team.serving = True
        plans = host.plans()
        worker.warm.set()
        for plan in plans:
            started = time.perf_counter()
            worker.pending.put(engine.run(plan))
            HOST_TIME.observe(time.perf_counter() - started)
            ROWS.inc(sum(entry.chunk + entry.drafts for entry in plan.entries))
