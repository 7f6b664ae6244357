"""Runs the services as child processes, and leaves nothing behind however they or it end.

A child's standard input is a pipe that only the supervisor holds, so it closes when the supervisor
dies. A child that cannot start writes the reason to the supervisor's private folder.
"""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from longstride.cli.options import command_line
from longstride.config import Config
from longstride.errors import SetupError
from longstride.rpc.channels import CHANNEL_OPTIONS

log = logging.getLogger(__name__)

# -P keeps files in the working directory from shadowing the modules that a service imports.
PROGRAM = [sys.executable, "-P", "-m", "longstride"]
# The services' defaults; the user's own values win.
ENVIRONMENT = {
    "GOMP_SPINCOUNT": "10000",  # On a CPU the workers take turns, so idle threads must not spin.
    "GRPC_VERBOSITY": "ERROR",  # Or gRPC logs every connection that closes.
}
POLL_SECONDS = 0.05
# From SIGTERM to SIGKILL: for a router with calls to finish, and for every other case.
DRAIN_SECONDS = 30.0
STOP_SECONDS = 3.0


class Supervisor:
    def __init__(self, config: Config, folder: Path) -> None:
        self.config = config
        self.grpc_address, self.http_address = public_addresses(config)
        # Each service depends only on those before it.
        self.addresses = {
            "target-worker": config.target_address,
            "draft-worker": config.draft_address,
            "scheduler": config.scheduler_address,
            "router": config.router_socket or self.grpc_address,
        }
        if not config.speculates:
            del self.addresses["draft-worker"]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._folder = folder
        self._serving = False
        self._stopping = threading.Event()
        self._stop_lock = threading.Lock()

    def start(self) -> None:
        """Returns when requests can be served."""
        log.info("starting %s", ", ".join(self.addresses))
        for name in self.addresses:
            self.processes[name] = self._spawn(name)
        # The scheduler's address is private, while any server could have taken the router's port.
        for name in ("scheduler", "router"):
            with grpc.insecure_channel(self.addresses[name], CHANNEL_OPTIONS) as channel:
                while not _is_serving(channel):
                    self._check(list(self.processes))
                    time.sleep(POLL_SECONDS)
        self._check(list(self.processes))
        self._serving = True

    def watch(self) -> None:
        """Returns when `stop` is called. Raises SetupError if the server can no longer serve."""
        names = list(self.processes)
        while not self._stopping.wait(POLL_SECONDS):
            if "draft-worker" in names and (reason := self._failure("draft-worker")):
                log.warning("%s; decoding goes on without speculation", reason)
                names.remove("draft-worker")
            self._check([name for name in names if name != "draft-worker"])

    def stop(self) -> None:
        """Stops the router first, so that its calls can finish. An interrupt ends the waiting."""
        self._stopping.set()
        with self._stop_lock, ExitStack() as finally_:
            for process in self.processes.values():
                finally_.callback(_kill, process)
            if self._serving:
                _terminate([self.processes["router"]], DRAIN_SECONDS)
                _terminate([self.processes["scheduler"]], STOP_SECONDS)
            _terminate(list(self.processes.values()), STOP_SECONDS)

    def _spawn(self, name: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [*PROGRAM, name, *command_line(self.config), f"--supervisor-folder={self._folder}"],
            stdin=subprocess.PIPE,
            stdout=2,  # Standard output belongs to the program that started us.
            env=ENVIRONMENT | dict(os.environ),
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which keeps the order.
        )

    def _failure(self, name: str) -> str | None:
        """Why a service has ended, if it has."""
        status = self.processes[name].poll()
        if self._stopping.is_set():
            return None
        with suppress(FileNotFoundError):
            return (self._folder / f"{name}.error").read_text()
        # A worker ends quietly when its scheduler does, which another service's reason explains.
        if status is None or (status == 0 and any(self._folder.glob("*.error"))):
            return None
        if status < 0:
            return f"the {name} was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the {name} exited with status {status}"

    def _check(self, names: list[str]) -> None:
        """Raises the failure of the first of `names`, which the others' failures follow from."""
        if any(map(self._failure, names)):
            time.sleep(4 * POLL_SECONDS)  # A service's peers can notice its end before we do.
            for reason in filter(None, map(self._failure, names)):
                self._serving = False  # No call can finish now.
                raise SetupError(reason)


def adopt_environment() -> None:
    """For a command that runs a worker's code itself. Call it before torch is imported."""
    os.environ.update(ENVIRONMENT | dict(os.environ))


def _is_serving(channel: grpc.Channel) -> bool:
    try:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 1)
    except grpc.RpcError:
        return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


def _terminate(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Ends a service and whatever it started, such as a compiler."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def public_addresses(config: Config) -> tuple[str, str]:
    """Where a client reaches the gRPC and the HTTP API."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    host = f"[{host}]" if ":" in host else host
    return f"{host}:{config.grpc_port}", f"{host}:{config.port}"


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 picks a free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise SetupError(f"cannot listen on {host}:{port}: {reason}") from error


@contextmanager
def supervise(settings: dict[str, Any]) -> Iterator[Supervisor]:
    """Serves for the length of the block. `settings` are the Config fields the user gave."""
    config = Config(**settings)
    if config.metrics_port is not None:
        raise SetupError(
            "--metrics-port is for a service run alone; /metrics on --port has them all"
        )
    with bind(config.host, config.port), bind(config.host, config.grpc_port):
        pass  # A port in use is reported now, not after a model has loaded.
    with tempfile.TemporaryDirectory(prefix="longstride-") as folder:
        private: dict[str, Any] = {
            f"{name}_address": settings.get(f"{name}_address", f"unix:{folder}/{name}")
            for name in ("scheduler", "target", "draft")
        }
        if config.tls_cert_file:  # The certificate need not be valid for a local address.
            private["router_socket"] = config.router_socket or f"unix:{folder}/router"
        supervisor = Supervisor(replace(config, **private), Path(folder))
        try:
            supervisor.start()
            yield supervisor
        finally:
            supervisor.stop()


@contextmanager
def supervised(name: str, folder: Path) -> Iterator[None]:
    """The child's side: ends with the supervisor, and leaves a SetupError for it to show."""

    def end_with_supervisor() -> None:
        os.read(0, 1)
        shutil.rmtree(folder, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(STOP_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_supervisor, daemon=True).start()
    try:
        yield
    except SetupError as error:
        with suppress(FileNotFoundError):  # The folder goes with the supervisor.
            draft = folder / f"{name}.partial"
            draft.write_text(str(error))
            draft.rename(folder / f"{name}.error")
        sys.exit(1)
