"""Starts and stops the router."""

import asyncio
import logging
import signal
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import AsyncExitStack

import uvloop
from aiohttp import web
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from longstride.config import Config
from longstride.errors import SetupError
from longstride.router.errors import unavailable
from longstride.router.grpc_api import INFERENCE, grpc_server
from longstride.router.http_api import http_app
from longstride.router.model_files import ModelFiles, load_model_files
from longstride.router.router import Router
from longstride.rpc.channels import listen

log = logging.getLogger(__name__)

DRAIN_SECONDS = 25.0


def run(config: Config) -> None:
    uvloop.run(_run_until_signal(config))


async def _run_until_signal(config: Config) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await serve(config, stop)


async def serve(config: Config, stop: asyncio.Event) -> None:
    """Serves until `stop` is set, then lets open calls finish, unless it is set again."""
    router, checks = Router(config), health.aio.HealthServicer()

    async def report_health() -> None:
        status = HealthCheckResponse.SERVING if router.serving else HealthCheckResponse.NOT_SERVING
        for service in ("", INFERENCE):
            await checks.set(service, status)

    async def connect() -> None:
        router.files = await _load(config)
        log.info("tokenizer loaded; waiting for the scheduler")
        await router.scheduler.run(report_health)

    await report_health()
    server = grpc_server(router, checks)
    runner = web.AppRunner(
        http_app(router), handler_cancellation=True, access_log=None, shutdown_timeout=1
    )
    async with AsyncExitStack() as stack:
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await _listen_http(runner, config)
        host = f"[{config.host}]" if ":" in config.host else config.host
        listen(server, f"{host}:{config.grpc_port}")
        await server.start()
        stack.push_async_callback(server.stop, 1)
        connection = asyncio.create_task(connect())
        stack.callback(connection.cancel)
        await _first(stop.wait(), asyncio.shield(connection))
        stop.clear()
        router.draining = True
        await report_health()
        await _first(stop.wait(), router.idle.wait(), asyncio.sleep(DRAIN_SECONDS))
        router.scheduler.drop(unavailable("the server is shutting down"))


async def _first(*awaitables: Awaitable[object]) -> None:
    """Waits for one to end, raises its error if it has one, and cancels the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()


async def _listen_http(runner: web.AppRunner, config: Config) -> None:
    try:
        await web.TCPSite(runner, config.host, config.port, backlog=1024).start()
    except OSError as error:
        address = f"{config.host}:{config.port}"
        raise SetupError(f"cannot listen on {address}: it is in use or not local") from error


async def _load(config: Config) -> ModelFiles:
    """Loads in a daemon thread, so that a download cannot hold up a shutdown."""
    result: Future[ModelFiles] = Future()
    result.set_running_or_notify_cancel()

    def load() -> None:
        try:
            result.set_result(load_model_files(config))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=load, daemon=True).start()
    return await asyncio.wrap_future(result)
