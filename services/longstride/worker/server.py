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
from longstride.rpc.auth import AuthInterceptor, service_keys
from longstride.rpc.channels import SERVER_OPTIONS, listen
from longstride.rpc.metrics import export_metrics
from longstride.v1.worker_pb2 import Plan
from longstride.v1.worker_pb2_grpc import add_WeightsServicer_to_server
from longstride.worker.updates.service import Updater

log = logging.getLogger(__name__)

EXIT_TIMEOUT_SECONDS = 5  # A stopping worker that has not exited by then is killed by SIGALRM.


def start_stream_reader(read: Callable[[], object], on_end: Callable[[], object]) -> None:
    """Run `read`, which consumes a gRPC stream, on a new thread. Call `on_end` however it ends."""

    def run() -> None:
        try:
            with contextlib.suppress(grpc.RpcError):
                read()
        finally:
            on_end()

    threading.Thread(target=run, daemon=True).start()


@contextlib.contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Turn torch's out-of-memory error into a SetupError that names the flags to lower."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        figures = str(error).partition(" Including ")[0]  # What follows is about torch's allocator.
        raise SetupError(
            "the GPU ran out of memory; lower --gpu-memory-utilization, --kv-tokens or "
            f"--max-batch-tokens, or stop what else uses it ({figures})"
        ) from error


class WorkerServer:
    """Serves health checks, metrics and weight updates, and queues plans for the main thread."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._health = health.HealthServicer()
        self._health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        # The main thread's work, in order: plans, functions to call between them, and None to stop.
        self._queue: queue.SimpleQueue[Plan | Callable[[], None] | None] = queue.SimpleQueue()
        self.updater = Updater(self.run_between_rounds)
        self._scheduler_lock = threading.Lock()  # held for good by the first scheduler to connect
        self._is_ready = False

    @contextlib.contextmanager
    def serving(self, address: str, register: Callable[[grpc.Server], Any]) -> Iterator[None]:
        """Listen on `address` for the duration of the block. SIGTERM and SIGINT end it quietly.

        `register` adds the worker's own service to the gRPC server.
        """
        config = self._config
        guard = AuthInterceptor(service_keys(config, address))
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
            with torch.no_grad(), explain_out_of_memory():
                yield
        finally:
            server.stop(None)

    def _drain(self, *_: object) -> None:
        """Handle SIGTERM. A worker in service outlives its scheduler, which is still draining."""
        if not (self._scheduler_lock.locked() and self._is_ready):
            sys.exit(0)
        timer = threading.Timer(self._config.drain_seconds + 1, self.stop)
        timer.daemon = True
        timer.start()

    def receive_plans(self, plans: Iterator[Plan], context: grpc.ServicerContext) -> None:
        """Start queueing the plans of a scheduler's stream. The worker stops when it ends."""
        if not self._scheduler_lock.acquire(blocking=False):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this worker has a scheduler")

        def enqueue_plans() -> None:
            for plan in plans:
                self._queue.put(plan)
                for admission in plan.admissions if self._config.request_log else ():
                    log.info("request %s: from round %d", admission.job.request_id, plan.round)

        start_stream_reader(enqueue_plans, self.stop)

    def run_between_rounds(
        self, work: Callable[[], None], keep_waiting: Callable[[], bool]
    ) -> None:
        """Have the main thread call `work` after the plans that are already queued.

        This blocks until the work is done, or until `keep_waiting` returns False.
        """
        done = threading.Event()
        self._queue.put(work)
        self._queue.put(done.set)
        while not done.wait(0.2) and keep_waiting():
            pass

    def stop(self) -> None:
        """End the main thread's loop over plans. If that thread is stuck, SIGALRM kills it."""
        signal.alarm(EXIT_TIMEOUT_SECONDS)
        self._queue.put(None)

    def start_rounds(self) -> Iterator[Plan]:
        """Report the worker ready, and return an iterator over plans that ends when it stops."""
        gc.freeze()  # A full collection over the imported libraries would stall many rounds.
        self._health.set("", health_pb2.HealthCheckResponse.SERVING)
        self._is_ready = True
        return self._dequeue_plans()

    def _dequeue_plans(self) -> Iterator[Plan]:
        while (item := self._queue.get()) is not None:
            if isinstance(item, Plan):
                yield item
            else:
                item()
