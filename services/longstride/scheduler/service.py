"""The scheduler as a process: start-up, health and shutdown."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from longstride.config import Config
from longstride.rpc.auth import AsyncAuthInterceptor, service_keys
from longstride.rpc.channels import SERVER_OPTIONS, listen
from longstride.rpc.metrics import REGISTRY, export_metrics
from longstride.rpc.tasks import first_completed
from longstride.scheduler.admin import AdminService
from longstride.scheduler.loop import SchedulerLoop
from longstride.scheduler.metrics import SchedulerCollector
from longstride.scheduler.routers import RouterStream
from longstride.scheduler.workers import WorkerLost, Workers
from longstride.v1 import admin_pb2_grpc, scheduler_pb2_grpc
from longstride.v1.scheduler_pb2 import Submissions

log = logging.getLogger(__name__)

# Routers get this long to read their last updates.
SHUTDOWN_GRACE_SECONDS = 1.0
LOAD_REPORT_SECONDS = 0.25  # between reports to an idle router


class SchedulerService(scheduler_pb2_grpc.SchedulerServicer):
    """Serves routers' streams. A router that connects early waits until `open` is called."""

    _loop: SchedulerLoop

    def __init__(self) -> None:
        self._open = asyncio.Event()
        self._streams: set[RouterStream] = set()

    def open(self, loop: SchedulerLoop) -> None:
        self._loop = loop
        self._open.set()

    def close(self) -> None:
        self._open.clear()
        for stream in self._streams:
            stream.close()

    def announce(self) -> None:
        """Tell every router that the replica's description or state has changed."""
        for stream in self._streams:
            stream.announce()

    async def report_load(self) -> None:
        """Keep the load up to date, until cancelled, at routers that get no updates."""
        while True:
            await asyncio.sleep(LOAD_REPORT_SECONDS)
            for stream in self._streams:
                stream.report_load()

    async def Serve(
        self, messages: AsyncIterator[Submissions], context: grpc.aio.ServicerContext
    ) -> None:
        await self._open.wait()
        stream = RouterStream(self._loop, context)
        self._streams.add(stream)
        try:
            await stream.serve(messages)
        finally:
            self._streams.remove(stream)


async def serve(config: Config, drain: asyncio.Event) -> None:
    """Serve until cancelled, or until `drain` is set and the jobs have ended.

    Raise WorkerLost if the target's stream ends or a round is stuck.
    """
    guard = AsyncAuthInterceptor(service_keys(config, config.scheduler_address))
    server = grpc.aio.server(interceptors=[guard], options=SERVER_OPTIONS)
    service, status, workers = SchedulerService(), health.aio.HealthServicer(), Workers()
    await status.set("", HealthCheckResponse.NOT_SERVING)
    await status.set("liveness", HealthCheckResponse.SERVING)
    scheduler_pb2_grpc.add_SchedulerServicer_to_server(service, server)
    admin = AdminService(workers, service.announce)
    admin_pb2_grpc.add_AdminServicer_to_server(admin, server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    export_metrics(server, config)
    listen(server, config.scheduler_address)
    await server.start()

    async def drain_when_asked() -> None:
        await drain.wait()
        log.info("draining %d requests", loop.load)
        loop.draining = True
        loop.set_paused(False)  # Its requests could not finish otherwise.
        service.announce()
        await status.set("", HealthCheckResponse.NOT_SERVING)
        await first_completed(_wait_until_idle(loop), asyncio.sleep(config.drain_seconds))

    # The workers exit when their channels close, so those close last.
    async with AsyncExitStack() as channels, AsyncExitStack() as stack:
        stack.push_async_callback(server.stop, SHUTDOWN_GRACE_SECONDS)
        await first_completed(workers.connect(config, channels), drain.wait())
        if drain.is_set():
            return
        loop = admin.loop = SchedulerLoop(config, workers)
        collector = SchedulerCollector(loop.scheduler)
        REGISTRY.register(collector)
        stack.callback(REGISTRY.unregister, collector)
        stack.callback(service.close)
        service.open(loop)
        await status.set("", HealthCheckResponse.SERVING)
        log.info("serving on %s", config.scheduler_address)
        try:
            await first_completed(loop.run(), service.report_load(), drain_when_asked())
        except WorkerLost as error:
            log.error("%s", error)
            await status.enter_graceful_shutdown()
            # Probes get an answer, not just a closed port.
            await asyncio.sleep(SHUTDOWN_GRACE_SECONDS)
            raise


async def _wait_until_idle(loop: SchedulerLoop) -> None:
    while loop.load:
        await asyncio.sleep(0.05)


def run(config: Config) -> None:
    """Run the scheduler's process. SIGTERM drains it, and SIGINT stops it at once."""

    async def until_signalled() -> None:
        drain, stop = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop.set)
        await first_completed(serve(config, drain), stop.wait())

    try:
        asyncio.run(until_signalled())
    except WorkerLost as error:
        raise SystemExit(os.EX_UNAVAILABLE) from error
