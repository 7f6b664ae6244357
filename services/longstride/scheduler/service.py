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
from longstride.rpc.channels import SERVER_OPTIONS, listen
from longstride.rpc.metrics import REGISTRY, export_metrics
from longstride.rpc.racing import first
from longstride.rpc.secret import AsyncGuard, service_keys
from longstride.scheduler.admin import Admin
from longstride.scheduler.loop import SchedulerLoop
from longstride.scheduler.metrics import Occupancy
from longstride.scheduler.routers import RouterStream
from longstride.scheduler.workers import WorkerLost, Workers
from longstride.v1 import admin_pb2_grpc, scheduler_pb2_grpc
from longstride.v1.scheduler_pb2 import Submissions

log = logging.getLogger(__name__)

# Seconds that routers get to read their last updates.
SHUTDOWN_GRACE = 1.0
LOAD_SECONDS = 0.25  # between reports to an idle router


class SchedulerService(scheduler_pb2_grpc.SchedulerServicer):
    _engine: SchedulerLoop

    def __init__(self) -> None:
        self._open = asyncio.Event()
        self._streams: set[RouterStream] = set()

    def open(self, engine: SchedulerLoop) -> None:
        self._engine = engine
        self._open.set()

    def close(self) -> None:
        self._open.clear()
        for stream in self._streams:
            stream.close()

    def announce(self) -> None:
        for stream in self._streams:
            stream.announce()

    async def tell_load(self) -> None:
        while True:
            await asyncio.sleep(LOAD_SECONDS)
            for stream in self._streams:
                stream.tell_load()

    async def Serve(
        self, messages: AsyncIterator[Submissions], context: grpc.aio.ServicerContext
    ) -> None:
        await self._open.wait()
        stream = RouterStream(self._engine, context)
        self._streams.add(stream)
        try:
            await stream.serve(messages)
        finally:
            self._streams.remove(stream)


async def serve(config: Config, drain: asyncio.Event) -> None:
    """Serves until cancelled, or until `drain` is set and the jobs have ended.

    Raises WorkerLost if the target's stream ends or its rounds do.
    """
    guard = AsyncGuard(service_keys(config, config.scheduler_address))
    server = grpc.aio.server(interceptors=[guard], options=SERVER_OPTIONS)
    scheduler, status, workers = SchedulerService(), health.aio.HealthServicer(), Workers()
    await status.set("", HealthCheckResponse.NOT_SERVING)
    await status.set("liveness", HealthCheckResponse.SERVING)
    scheduler_pb2_grpc.add_SchedulerServicer_to_server(scheduler, server)
    admin = Admin(workers, scheduler.announce)
    admin_pb2_grpc.add_AdminServicer_to_server(admin, server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    export_metrics(server, config)
    listen(server, config.scheduler_address)
    await server.start()

    async def finish() -> None:
        await drain.wait()
        log.info("draining %d requests", engine.load)
        engine.draining = True
        scheduler.announce()
        await status.set("", HealthCheckResponse.NOT_SERVING)
        await first(_idle(engine), asyncio.sleep(config.drain_seconds))

    # The workers exit when their channels close, so those close last.
    async with AsyncExitStack() as channels, AsyncExitStack() as stack:
        stack.push_async_callback(server.stop, SHUTDOWN_GRACE)
        await first(workers.connect(config, channels), drain.wait())
        if drain.is_set():
            return
        engine = admin.engine = SchedulerLoop(config, workers)
        occupancy = Occupancy(engine.core)
        REGISTRY.register(occupancy)
        stack.callback(REGISTRY.unregister, occupancy)
        stack.callback(scheduler.close)
        scheduler.open(engine)
        await status.set("", HealthCheckResponse.SERVING)
        log.info("serving on %s", config.scheduler_address)
        try:
            await first(engine.run(), scheduler.tell_load(), finish())
        except WorkerLost as error:
            log.error("%s", error)
            await status.enter_graceful_shutdown()
            await asyncio.sleep(SHUTDOWN_GRACE)  # Probes get an answer, not just a closed port.
            raise


async def _idle(engine: SchedulerLoop) -> None:
    while engine.load:
        await asyncio.sleep(0.05)


def run(config: Config) -> None:
    async def until_signalled() -> None:
        drain, stop = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop.set)
        await first(serve(config, drain), stop.wait())

    try:
        asyncio.run(until_signalled())
    except WorkerLost as error:
        raise SystemExit(os.EX_UNAVAILABLE) from error
