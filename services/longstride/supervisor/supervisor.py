"""Runs the services as child processes, restarts those that fail, and leaves nothing behind."""

import json
import logging
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from longstride.config import Config
from longstride.errors import SetupError
from longstride.rpc.child import RESTARTS_FILE, STOP_SECONDS, write_whole
from longstride.rpc.metrics import join_pages, serve_metrics
from longstride.state import TargetState
from longstride.supervisor.ports import bind
from longstride.supervisor.process import ServiceProcess

log = logging.getLogger(__name__)

TARGET, DRAFTER, SCHEDULER, ROUTER = "target-worker", "draft-worker", "scheduler", "router"
POLL_SECONDS = 0.05
SETTLE_SECONDS = 0.3  # A service's peers can notice its end before we do.
MAX_SOCKET_PATH = 107  # bytes
MAX_FAILED_STARTS = 3  # in a row, of any service but the drafter


class Terminated(KeyboardInterrupt):
    """SIGTERM came during the start."""


class Supervisor:
    def __init__(self, config: Config, folder: Path, routed: bool) -> None:
        self.config = config
        self.grpc_address, self.http_address = public_addresses(config)
        # Each service depends only on those before it.
        self.addresses = {
            TARGET: config.target_address,
            DRAFTER: config.draft_address,
            SCHEDULER: config.scheduler_address,
            ROUTER: config.router_socket or self.grpc_address,
        }
        if not config.speculates:
            del self.addresses[DRAFTER]
        if not routed:
            del self.addresses[ROUTER]
        self.services = {
            name: ServiceProcess(name, address, config, folder)
            for name, address in self.addresses.items()
        }
        self._folder = folder
        self._restarts = dict.fromkeys(self.services, 0)
        self._watching = False
        self._serving = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Returns when requests can be served."""
        log.info("starting %s", ", ".join(self.services))
        self._publish_restarts()
        while not all(service.served for service in self.services.values()):
            if failed := self._tend():
                raise SetupError(self._culprit(failed).reason())
            time.sleep(POLL_SECONDS)
        self._serving = self._watching = True

    def watch(self) -> None:
        """Restarts what fails, until told to stop. Raises SetupError if that does not work."""
        while self._watching:
            with self._lock:
                if self._watching and (failed := self._tend()) and self._watching:
                    self._recover(self._culprit(failed))
            time.sleep(POLL_SECONDS)

    def stop_watching(self) -> None:
        """Safe in a signal handler."""
        self._watching = False

    def drain(self) -> None:
        """Lets the running requests finish."""
        deadline = time.monotonic() + self.config.drain_seconds + STOP_SECONDS
        for service in self._named(ROUTER, SCHEDULER):
            service.ask_to_end(signal.SIGTERM, deadline - time.monotonic())

    def stop(self) -> None:
        """Stops the router first and the workers last. An interrupt ends the waiting."""
        self._watching = False
        with self._lock, ExitStack() as finally_:
            for service in self.services.values():
                finally_.callback(service.close)
            for service in self.services.values():
                service.hang_up()
            for service in reversed(self.services.values()) if self._serving else ():
                if service.served:  # One that is still starting is left to be killed.
                    service.ask_to_end(signal.SIGINT, STOP_SECONDS)

    def _named(self, *names: str) -> list[ServiceProcess]:
        return [self.services[name] for name in names if name in self.services]

    def _tend(self) -> list[ServiceProcess]:
        """Starts the services that are due, checks the others, and returns those that failed."""
        for service in self.services.values():
            service.tend()
        if any(service.failed for service in self.services.values()):
            time.sleep(SETTLE_SECONDS)
        return [service for service in self.services.values() if service.failed]

    def _culprit(self, failed: list[ServiceProcess]) -> ServiceProcess:
        """The service whose failure the others' follow from. Those end with status 0."""
        loud = [service for service in failed if service.status]
        scheduler = self.services[SCHEDULER]
        if scheduler.status == os.EX_UNAVAILABLE:  # It has lost its target.
            return self.services[TARGET]
        return loud[0] if loud else scheduler if scheduler in failed else failed[0]

    def _recover(self, culprit: ServiceProcess) -> None:
        """The router and a serving replica's drafter restart alone. The others take the replica."""
        scheduler, reason = self.services[SCHEDULER], culprit.reason()
        alone = culprit.name == ROUTER or (culprit.name == DRAFTER and scheduler.served)
        leader = culprit if alone else scheduler
        delay = leader.back_off()
        for service in [culprit] if alone else self._named(SCHEDULER, DRAFTER, TARGET):
            service.restart(delay)  # This ends it, so no update can follow the check below.
        if not alone:
            try:
                TargetState.read(self.config)
            except SetupError as error:
                raise SetupError(f"{reason}; {error}") from error
        if leader.name != DRAFTER and leader.failed_starts == MAX_FAILED_STARTS:
            self._serving = False  # No call can finish now.
            raise SetupError(f"giving up after {MAX_FAILED_STARTS} failed starts: {reason}")
        log.warning("%s; restarting %s in %g s", reason, "it" if alone else "the replica", delay)
        self._restarts[culprit.name] += 1
        self._publish_restarts()

    def _publish_restarts(self) -> None:
        write_whole(self._folder / RESTARTS_FILE, json.dumps(self._restarts))


class _JoinedMetrics(Collector):
    def __init__(self, services: Iterable[ServiceProcess]) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        page = join_pages(service.metrics() for service in self._services)
        yield from text_string_to_metric_families(page.decode())


def public_addresses(config: Config) -> tuple[str, str]:
    """Where a client reaches the gRPC and the HTTP API."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    host = f"[{host}]" if ":" in host else host
    return f"{host}:{config.grpc_port}", f"{host}:{config.port}"


@contextmanager
def supervise(settings: dict[str, Any], routed: bool = True) -> Iterator[Supervisor]:
    """Serves for the length of the block. `settings` are the Config fields the user gave."""
    config = Config(**settings)
    if routed:
        if config.metrics_port is not None:
            raise SetupError(
                "--metrics-port is for a service run alone; /metrics on --port has them all"
            )
        with bind(config.host, config.port), bind(config.host, config.grpc_port):
            pass  # A port in use is reported now, not after a model has loaded.
    with tempfile.TemporaryDirectory(prefix="longstride-") as folder, ExitStack() as stack:
        if len(os.fsencode(f"{folder}/scheduler")) > MAX_SOCKET_PATH:
            raise SetupError(f"{folder} is too long a path for Unix sockets; set a shorter TMPDIR")
        private: dict[str, Any] = {
            f"{name}_address": settings.get(f"{name}_address", f"unix:{folder}/{name}")
            for name in ["target", "draft"] + ["scheduler"] * routed
        }
        private["state_dir"] = config.state_dir or folder
        if config.tls_cert_file:  # The certificate need not be valid for a local address.
            private["router_socket"] = config.router_socket or f"unix:{folder}/router"
        supervisor = Supervisor(replace(config, metrics_port=None, **private), Path(folder), routed)
        stack.callback(supervisor.stop)
        if config.metrics_port is not None:
            registry = CollectorRegistry()
            registry.register(_JoinedMetrics(supervisor.services.values()))
            host = config.scheduler_address.rpartition(":")[0].strip("[]")
            host = config.host if "host" in settings or host.startswith("unix") else host
            serve_metrics(host, config.metrics_port, registry)
        try:
            supervisor.start()
        except Terminated:
            supervisor.drain()  # Callers can find a service ready before the supervisor does.
            raise
        yield supervisor
