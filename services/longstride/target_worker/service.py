"""The target worker's gRPC service and round loop."""

import logging
import queue
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import grpc

from longstride.config import Config
from longstride.rpc.child import exit_with_error
from longstride.target_worker.engine import TargetEngine
from longstride.target_worker.metrics import HOST_TIME, LINK, LOSSY, ROWS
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
from longstride.worker.link.handshake import offer_link, resolve_link
from longstride.worker.server import EXIT_TIMEOUT_SECONDS, WorkerServer, start_stream_reader

log = logging.getLogger(__name__)


class TargetWorker(worker_pb2_grpc.TargetWorkerServicer):
    """The RPCs of the scheduler and the draft worker. They run on gRPC's threads, beside `run`."""

    engine: TargetEngine  # exists once `loaded` is set

    def __init__(self, server: WorkerServer) -> None:
        self._server = server
        self.loaded, self.warmed_up = threading.Event(), threading.Event()
        self.pending_results: queue.SimpleQueue[PendingResult | None] = queue.SimpleQueue()
        self._link_context: grpc.ServicerContext | None = None  # of the latest Link call

    def Describe(self, request: DescribeRequest, context: grpc.ServicerContext) -> Replica:
        _wait_or_abort(self.loaded, context)
        return self.engine.replica

    def Verify(self, plans: Iterator[Plan], context: grpc.ServicerContext) -> Iterator[Result]:
        """Queue the scheduler's plans for the main thread, and stream each round's result back.

        This thread waits for the device, so that the main thread can enqueue the next round.
        """
        self._server.receive_plans(plans, context)
        context.add_callback(lambda: self.pending_results.put(None))
        _wait_or_abort(self.warmed_up, context)
        yield Result(round=0)  # This tells the scheduler that the worker is ready.
        for pending in iter(self.pending_results.get, None):
            yield pending.collect()

    def Link(
        self, messages: Iterator[LinkMessage], context: grpc.ServicerContext
    ) -> Iterator[LinkMessage]:
        """Set up a link to a draft worker, and keep it open for as long as the stream lasts."""
        _wait_or_abort(self.loaded, context)
        if self._link_context and self._link_context.is_active():
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this target has a drafter")
        self._link_context = context
        engine = self.engine
        outbox: queue.SimpleQueue[LinkMessage | None] = queue.SimpleQueue()
        weights = engine.verifier.tables_for_drafter()
        link = yield from offer_link(engine.verifier.exchange, weights, messages, outbox.put)
        link_id = 1 + secrets.randbits(63)
        engine.links[link_id] = link
        LINK.labels(link.name).set(1)

        def unlink() -> None:
            del engine.links[link_id]
            link.release()
            LINK.labels(link.name).set(0)
            outbox.put(None)

        posts = engine.stage_times.extract_draft_times(messages)
        start_stream_reader(lambda: link.receive(posts), unlink)
        yield LinkMessage(linked=Linked(id=link_id))
        yield from iter(outbox.get, None)

    def Rescue(self, request: RescueRequest, context: grpc.ServicerContext) -> RescueResponse:
        """Drop the link if a stuck round is waiting for the drafter, and say whether it was."""
        blocked = any(link.is_blocked_on_drafter() for link in list(self.engine.links.values()))
        if blocked and self._link_context:
            self._link_context.cancel()  # This unlinks, just as the drafter's death would.
        return RescueResponse(released=blocked)


def _wait_or_abort(event: threading.Event, context: grpc.ServicerContext) -> None:
    """Block an RPC until a step of start-up is done, or abort it if it is cancelled first."""
    while not event.wait(0.2):
        if not context.is_active():
            context.abort(grpc.StatusCode.UNAVAILABLE, "the target worker did not start")


def run(config: Config) -> None:
    """Load the target model, warm it up, and run the scheduler's plans until it goes."""
    server = WorkerServer(config)
    worker = TargetWorker(server)
    register = partial(worker_pb2_grpc.add_TargetWorkerServicer_to_server, worker)
    with server.serving(config.target_address, register), ExitStack() as stack:
        config, launcher = resolve_link(config), None
        if config.tp > 1:
            stack.callback(signal.alarm, EXIT_TIMEOUT_SECONDS)  # NCCL can block an exit for ever.
            launcher = stack.enter_context(RankLauncher(config, exit_with_error).running())
        engine = worker.engine = TargetEngine(config, launcher)
        worker.loaded.set()
        LOSSY.set(config.lossy)
        if config.lossy:
            log.warning("an accept threshold is below 1: sampled output is lossy, not the model's")
        if engine.device.type == "cuda":
            log.info("compiling kernels and capturing graphs")
        engine.verifier.warm_up()
        engine.link_sync.warm_up()
        server.updater.weights = TargetWeights(engine)
        if launcher:
            launcher.is_serving = True
        plans = server.start_rounds()
        worker.warmed_up.set()
        for plan in plans:
            start = time.perf_counter()
            worker.pending_results.put(engine.run(plan))
            HOST_TIME.observe(time.perf_counter() - start)
            ROWS.inc(sum(entry.chunk + entry.max_drafts for entry in plan.entries))
