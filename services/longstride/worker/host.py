"""A worker's gRPC server. Its threads only move messages; the main thread runs the rounds."""

import contextlib
import gc
import logging
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import torch
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from longstride.config import Config
from longstride.errors import SetupError
from longstride.rpc.channels import SERVER_OPTIONS, listen
from longstride.rpc.metrics import export_metrics
from longstride.rpc.secret import Guard, service_keys
from longstride.v1.worker_pb2 import Plan
from longstride.v1.worker_pb2_grpc import add_WeightsServicer_to_server
from longstride.worker.updates.service import Updater

log = logging.getLogger(__name__)

EXIT_SECONDS = 5  # that a worker gets to end by itself


def in_background(work: Callable[[], object], then: Callable[[], object]) -> None:
    """Run `work`, which reads a stream, and call `then` however the stream ends."""

    def run() -> None:
        try:
            with contextlib.suppress(grpc.RpcError):
                work()
        finally:
            then()

    threading.Thread(target=run, daemon=True).start()


@contextlib.contextmanager
def naming_memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        figures = str(error).partition(" Including ")[0]  # What follows is about torch's allocator.
        raise SetupError(
            "the GPU ran out of memory; lower --gpu-memory-utilization, --kv-tokens or "
            f"--max-batch-tokens, or stop what else uses it ({figures})"
        ) from error


class Host:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._health = health.HealthServicer()
        self._health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        self._plans: queue.SimpleQueue[Plan | Callable[[], None] | None] = queue.SimpleQueue()
        self.updater = Updater(self.between_rounds)
        self._claimed, self._ready = threading.Lock(), False

    @contextlib.contextmanager
    def serving(self, address: str, register: Callable[[grpc.Server], Any]) -> Iterator[None]:
        """Listen until the block ends, which SIGTERM and SIGINT cause quietly."""
        config = self._config
        guard = Guard(service_keys(config, address))
        server = grpc.server(ThreadPoolExecutor(32), interceptors=[guard], options=SERVER_OPTIONS)
        register(server)
        add_WeightsServicer_to_server(self.updater, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        export_metrics(server, config)
        listen(server, address)
        signal.signal(signal.SIGTERM, self._drain)
        signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
        server.start()
        try:
            with torch.no_grad(), naming_memory_errors():
                yield
        finally:
            server.stop(None)

    def _drain(self, *_: object) -> None:
        """A worker in service outlasts its scheduler, which has requests to finish."""
        if not (self._claimed.locked() and self._ready):
            sys.exit(0)
        timer = threading.Timer(self._config.drain_seconds + 1, self.stop)
        timer.daemon = True
        timer.start()

    def receive(self, plans: Iterator[Plan], context: grpc.ServicerContext) -> None:
        """Feed `plans()` from the scheduler's stream."""
        if not self._claimed.acquire(blocking=False):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this worker has a scheduler")

        def forward() -> None:
            for plan in plans:
                self._plans.put(plan)
                for admission in plan.admissions if self._config.request_log else ():
                    log.info("request %s: from round %d", admission.job.request_id, plan.round)

        in_background(forward, self.stop)

    def between_rounds(self, work: Callable[[], None], wanted: Callable[[], bool]) -> None:
        """Have the main thread do `work` after the plans so far, and wait while that is wanted."""
        done = threading.Event()
        self._plans.put(work)
        self._plans.put(done.set)
        while not done.wait(0.2) and wanted():
            pass

    def stop(self) -> None:
        """End the plans. The kernel ends a worker whose main thread is stuck."""
        signal.alarm(EXIT_SECONDS)
        self._plans.put(None)

    def plans(self) -> Iterator[Plan]:
        """Report ready, then yield plans until the scheduler is gone."""
        gc.freeze()  # A full collection over the imported libraries would stall many rounds.
        self._health.set("", health_pb2.HealthCheckResponse.SERVING)
        self._ready = True
        return self._take_plans()

    def _take_plans(self) -> Iterator[Plan]:
        while (item := self._plans.get()) is not None:
            if isinstance(item, Plan):
                yield item
            else:
                item()
