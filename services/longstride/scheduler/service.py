"""The scheduler as a process: start-up, health and shutdown."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from longstride.config import Config
from longstride.rpc.channels import SERVER_OPTIONS, listen
from longstride.rpc.metrics import REGISTRY, export_metrics
from longstride.rpc.secret import AsyncGuard, service_keys
from longstride.scheduler.admin import Admin
from longstride.scheduler.engine import Engine
from longstride.scheduler.metrics import Occupancy
from longstride.scheduler.routers import RouterStream
from longstride.scheduler.workers import WorkerLost, Workers
from longstride.v1 import admin_pb2_grpc, scheduler_pb2_grpc
from longstride.v1.scheduler_pb2 import Submissions

log = logging.getLogger(__name__)

# Seconds that routers get to read their last updates.
SHUTDOWN_GRACE = 1.0


class Scheduler(scheduler_pb2_grpc.SchedulerServicer):
    _engine: Engine

    def __init__(self) -> None:
        self._open = asyncio.Event()
        self._streams: set[RouterStream] = set()

    def open(self, engine: Engine) -> None:
        self._engine = engine
        self._open.set()

    def close(self) -> None:
        self._open.clear()
        for stream in self._streams:
            stream.close()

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


async def serve(config: Config) -> None:
    """Serves until the task is cancelled. Raises WorkerLost if the target's stream ends."""
    guard = AsyncGuard(service_keys(config, config.scheduler_address))
    server = grpc.aio.server(interceptors=[guard], options=SERVER_OPTIONS)
    scheduler, status, workers = Scheduler(), health.aio.HealthServicer(), Workers()
    await status.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    scheduler_pb2_grpc.add_SchedulerServicer_to_server(scheduler, server)
    admin = Admin(workers)
    admin_pb2_grpc.add_AdminServicer_to_server(admin, server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    export_metrics(server, config)
    listen(server, config.scheduler_address)
    await server.start()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(server.stop, SHUTDOWN_GRACE)
        await workers.connect(config, stack)
        engine = admin.engine = Engine(config, workers)
        occupancy = Occupancy(engine.core.pool, engine.core.running, engine.core.queue)
        REGISTRY.register(occupancy)
        stack.callback(REGISTRY.unregister, occupancy)
        stack.push_async_callback(status.enter_graceful_shutdown)
        stack.callback(scheduler.close)
        scheduler.open(engine)
        await status.set("", health_pb2.HealthCheckResponse.SERVING)
        log.info("serving on %s", config.scheduler_address)
        await engine.run()


def run(config: Config) -> None:
    async def until_signalled() -> None:
        task = asyncio.create_task(serve(config))
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(until_signalled())
    except WorkerLost as error:
        log.error("%s", error)
        raise SystemExit(1) from error
