"""Runs the services as child processes, restarts those that fail, and cleans up after them."""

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
from longstride.rpc.child import write_atomically
from longstride.rpc.metrics import join_pages, serve_metrics
from longstride.state import TargetState
from longstride.supervisor.api_keys import with_key_file, without_api_key
from longstride.supervisor.ports import bind
from longstride.supervisor.process import ServiceProcess
from longstride.supervisor.supervised import RESTARTS_FILE, STOP_SECONDS

log = logging.getLogger(__name__)

TARGET, DRAFTER, SCHEDULER, ROUTER = "target-worker", "draft-worker", "scheduler", "router"
POLL_SECONDS = 0.05
# A service's peers can notice its death and exit before the supervisor sees it. So the supervisor
# waits this long after a failure before it looks for the root cause.
SETTLE_SECONDS = 0.3
MAX_SOCKET_PATH_BYTES = 107
MAX_FAILED_STARTS = 3  # Consecutive ones. The draft worker alone is retried without limit.


class Terminated(KeyboardInterrupt):
    """SIGTERM arrived while the services were starting."""


class Supervisor:
    """Starts, watches and stops the services of one replica and, optionally, a router."""

    def __init__(self, config: Config, folder: Path, with_router: bool) -> None:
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
        if not with_router:
            del self.addresses[ROUTER]
        self.services = {
            name: ServiceProcess(name, address, config, folder)
            for name, address in self.addresses.items()
        }
        self._folder = folder
        self._num_restarts = dict.fromkeys(self.services, 0)
        self._is_watching = False
        self._is_serving = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Start every service, and return when all are ready. Raise SetupError if one fails."""
        log.info("starting %s", ", ".join(self.services))
        self._publish_restarts()
        while not all(service.became_ready for service in self.services.values()):
            if failed := self._poll():
                raise SetupError(self._root_cause(failed).failure_reason())
            time.sleep(POLL_SECONDS)
        self._is_serving = self._is_watching = True

    def watch(self) -> None:
        """Restart failed services until told to stop. Raise SetupError if restarting fails."""
        while self._is_watching:
            with self._lock:
                # Checked again after the poll: a SIGTERM to every process is not a failure.
                if self._is_watching and (failed := self._poll()) and self._is_watching:
                    self._recover(self._root_cause(failed))
            time.sleep(POLL_SECONDS)

    def stop_watching(self) -> None:
        """Make `watch` return. This takes no lock, so a signal handler may call it."""
        self._is_watching = False

    def drain(self) -> None:
        """Stop accepting requests, and wait up to --drain-seconds for the running ones."""
        deadline = time.monotonic() + self.config.drain_seconds + STOP_SECONDS
        for service in self._select(ROUTER, SCHEDULER):
            service.signal_and_wait(signal.SIGTERM, deadline - time.monotonic())

    def stop(self) -> None:
        """Stop the router first and the workers last. An interrupt kills the rest at once."""
        self._is_watching = False
        with self._lock, ExitStack() as cleanup:
            for service in self.services.values():
                cleanup.callback(service.kill)
            for service in self.services.values():
                service.close_channel()
            for service in reversed(self.services.values()) if self._is_serving else ():
                if service.became_ready:  # A service that is still starting is just killed.
                    service.signal_and_wait(signal.SIGINT, STOP_SECONDS)

    def _select(self, *names: str) -> list[ServiceProcess]:
        return [self.services[name] for name in names if name in self.services]

    def _poll(self) -> list[ServiceProcess]:
        """Start or check each service, and return those that have failed."""
        for service in self.services.values():
            service.poll()
        if any(service.has_failed for service in self.services.values()):
            time.sleep(SETTLE_SECONDS)
        return [service for service in self.services.values() if service.has_failed]

    def _root_cause(self, failed: list[ServiceProcess]) -> ServiceProcess:
        """Pick the service whose failure caused the rest, which exit with status 0."""
        crashed = [service for service in failed if service.exit_status]
        scheduler = self.services[SCHEDULER]
        if scheduler.exit_status == os.EX_UNAVAILABLE:  # The scheduler lost its target worker.
            return self.services[TARGET]
        if crashed:
            return crashed[0]
        return scheduler if scheduler in failed else failed[0]

    def _recover(self, culprit: ServiceProcess) -> None:
        """Restart after a failure of `culprit`.

        The router restarts alone, and so does the draft worker of a replica that is serving. Any
        other failure restarts the whole replica.
        """
        scheduler, reason = self.services[SCHEDULER], culprit.failure_reason()
        alone = culprit.name == ROUTER or (culprit.name == DRAFTER and scheduler.became_ready)
        tracked = culprit if alone else scheduler  # The scheduler holds the replica's backoff.
        delay = tracked.back_off()
        for service in [culprit] if alone else self._select(SCHEDULER, DRAFTER, TARGET):
            service.restart(delay)
        if not alone:  # The workers are dead by now, so no weight update can follow this check.
            try:
                TargetState.read(self.config)
            except SetupError as error:
                raise SetupError(f"{reason}; {error}") from error
        if tracked.name != DRAFTER and tracked.num_failed_starts == MAX_FAILED_STARTS:
            self._is_serving = False  # No request can finish now, so `stop` need not wait.
            raise SetupError(f"giving up after {MAX_FAILED_STARTS} failed starts: {reason}")
        log.warning("%s; restarting %s in %g s", reason, "it" if alone else "the replica", delay)
        self._num_restarts[culprit.name] += 1
        self._publish_restarts()

    def _publish_restarts(self) -> None:
        write_atomically(self._folder / RESTARTS_FILE, json.dumps(self._num_restarts))


class _MergedMetrics(Collector):
    """Scrapes the services of a replica that has no router to export their metrics."""

    def __init__(self, services: Iterable[ServiceProcess]) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        page = join_pages(service.scrape_metrics() for service in self._services)
        yield from text_string_to_metric_families(page.decode())


def public_addresses(config: Config) -> tuple[str, str]:
    """Return the (gRPC, HTTP) addresses at which a client on this machine reaches the router."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    host = f"[{host}]" if ":" in host else host
    return f"{host}:{config.grpc_port}", f"{host}:{config.port}"


@contextmanager
def supervise(settings: dict[str, Any], with_router: bool = True) -> Iterator[Supervisor]:
    """Run a server until the block ends. `settings` are those of the user's LaunchLine."""
    config = Config(**without_api_key(settings))
    if with_router:
        if config.metrics_port is not None:
            raise SetupError(
                "--metrics-port is for a service run alone; /metrics on --port has them all"
            )
        with bind(config.host, config.port), bind(config.host, config.grpc_port):
            pass  # A port in use is reported now, not after a model has loaded.
    with tempfile.TemporaryDirectory(prefix="longstride-") as folder, ExitStack() as stack:
        if len(os.fsencode(f"{folder}/scheduler")) > MAX_SOCKET_PATH_BYTES:
            raise SetupError(f"{folder} is too long a path for Unix sockets; set a shorter TMPDIR")
        # Services that no other machine needs to reach listen on Unix sockets in the folder.
        internal = ["target", "draft", "scheduler"] if with_router else ["target", "draft"]
        overrides: dict[str, Any] = {
            f"{name}_address": settings.get(f"{name}_address", f"unix:{folder}/{name}")
            for name in internal
        }
        if with_router:
            keyed = stack.enter_context(with_key_file(settings, folder))
            overrides["api_key_file"] = keyed.get("api_key_file")
        overrides["state_dir"] = config.state_dir or folder
        if config.tls_cert_file:  # The certificate need not be valid for a local address.
            overrides["router_socket"] = config.router_socket or f"unix:{folder}/router"
        supervisor = Supervisor(
            replace(config, metrics_port=None, **overrides), Path(folder), with_router
        )
        stack.callback(supervisor.stop)
        if config.metrics_port is not None:
            registry = CollectorRegistry()
            registry.register(_MergedMetrics(supervisor.services.values()))
            host = config.scheduler_address.rpartition(":")[0].strip("[]")
            host = config.host if "host" in settings or host.startswith("unix") else host
            serve_metrics(host, config.metrics_port, registry)
        try:
            supervisor.start()
        except Terminated:
            supervisor.drain()  # Callers can find a service ready before the supervisor does.
            raise
        yield supervisor
