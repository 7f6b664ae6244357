"""Starts and stops the router process: its ports, its health, and draining."""

import asyncio
import gc
import logging
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack

import uvloop
from aiohttp import web
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from longstride.config import Config
from longstride.errors import SetupError
from longstride.router import request_log
from longstride.router.api import registry
from longstride.router.api.grpc_api import SERVICE_NAME, grpc_server
from longstride.router.connection_limit import raise_file_limit
from longstride.router.errors import unavailable
from longstride.router.http.port import HttpPort, open_listeners
from longstride.router.http.server import HttpServer
from longstride.router.router import Router
from longstride.router.text.model_files import ModelFiles, load_model_files
from longstride.router.tls import load_tls
from longstride.rpc.auth import Keys, is_private, read_keys
from longstride.rpc.channels import listen
from longstride.rpc.tasks import first_completed

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    """Serve until a signal comes: SIGTERM drains the open calls, and SIGINT stops at once."""
    request_log.log.addHandler(logging.StreamHandler())  # No prefix, so that each line is JSON.
    request_log.log.propagate = False
    uvloop.run(_run_until_signal(config))


async def _run_until_signal(config: Config) -> None:
    drain, stop = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop.set)
    # A full garbage collection would walk all that transformers has loaded, and block the loop.
    await serve(config, drain, stop, on_loaded=gc.freeze)


async def serve(
    config: Config,
    drain: asyncio.Event,
    stop: asyncio.Event,
    on_loaded: Callable[[], None] = lambda: None,
) -> None:
    """Serve until `stop` is set, or until `drain` is and the open calls have finished."""
    raise_file_limit()
    router, health_service = Router(config), health.aio.HealthServicer()

    async def report_health() -> None:
        while await router.replicas.changed.wait():
            router.replicas.changed.clear()
            status = (
                HealthCheckResponse.SERVING if router.serving else HealthCheckResponse.NOT_SERVING
            )
            for service in ("", SERVICE_NAME):
                await health_service.set(service, status)

    async def connect() -> None:
        router.files = await _load_files(config)
        on_loaded()
        log.info("tokenizer loaded; waiting for a replica")
        await router.replicas.run(router.files.fingerprint)

    async def drain_calls() -> None:
        await drain.wait()
        router.draining = True
        await health_service.enter_graceful_shutdown()
        await first_completed(router.idle.wait(), asyncio.sleep(config.drain_seconds))

    await health_service.set("", HealthCheckResponse.NOT_SERVING)
    async with AsyncExitStack() as stack:
        _start_tracing(router, stack)
        await _open_ports(router, health_service, stack)
        await first_completed(connect(), report_health(), drain_calls(), stop.wait())
        router.draining = True
        router.fail_calls(unavailable("the server is shutting down"))


def _start_tracing(router: Router, stack: AsyncExitStack) -> None:
    """Trace requests until `stack` closes, if a collector is named."""
    if not (endpoint := router.config.otlp_traces_endpoint):
        return
    try:
        from longstride.router.tracing import Tracer
    except ModuleNotFoundError as error:
        raise SetupError(
            f"--otlp-traces-endpoint needs the module {error.name}: install Longstride with its "
            'otel extra, as in `pip install ".[otel]"`'
        ) from error
    tracer = Tracer(endpoint, router.config.model_name)
    stack.push_async_callback(tracer.close)
    router.trace = tracer.trace


async def _open_ports(
    router: Router, health_service: health.aio.HealthServicer, stack: AsyncExitStack
) -> None:
    """Open both public ports until `stack` closes."""
    config = router.config
    host = f"[{config.host}]" if ":" in config.host else config.host
    keys, tls = _read_api_keys(config, f"{host}:{config.port}"), load_tls(config)
    http = HttpServer(router, keys, [api(router) for api in registry.HTTP_APIS])
    runner = web.AppRunner(http.app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    assert runner.server
    port = HttpPort(runner.server, http.default_api, tls.http, config.request_log)
    stack.callback(port.close)
    stack.push_async_callback(runner.cleanup)
    try:
        for listener in open_listeners(config.host, config.port):
            stack.callback(asyncio.create_task(port.accept(stack.enter_context(listener))).cancel)
    except OSError as error:
        address = f"{host}:{config.port}"
        raise SetupError(f"cannot listen on {address}: it is in use or not local") from error
    server = grpc_server(router, keys, health_service)
    listen(server, f"{host}:{config.grpc_port}", tls.rpc)
    if config.router_socket:
        if not config.router_socket.startswith("unix:"):
            raise SetupError(f"--router-socket takes unix:PATH, not {config.router_socket!r}")
        listen(server, config.router_socket)
    await server.start()
    stack.push_async_callback(server.stop, 1)


def _read_api_keys(config: Config, address: str) -> Keys:
    if config.api_key_file is None and not (is_private(address) or config.allow_no_api_key):
        raise SetupError(
            f"--host {config.host} is beyond loopback: give --api-key-file, or --allow-no-api-key"
        )
    return Keys(read_keys("--api-key-file", config.api_key_file))


async def _load_files(config: Config) -> ModelFiles:
    """Load the tokenizer and template in a daemon thread, so a download cannot delay shutdown."""
    result: Future[ModelFiles] = Future()
    result.set_running_or_notify_cancel()

    def load() -> None:
        try:
            result.set_result(load_model_files(config))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=load, daemon=True).start()
    return await asyncio.wrap_future(result)
