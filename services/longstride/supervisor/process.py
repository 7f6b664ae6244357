"""The supervisor's handle on one service: it starts the process, checks its health and kills it."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from longstride.config import Config, command_line
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.rpc.child import (
    HEALTH_CHECK_SECONDS,
    LONGSTRIDE_COMMAND,
    UNRESPONSIVE_LOADING_SECONDS,
    UNRESPONSIVE_SECONDS,
    describe_exit,
)
from longstride.supervisor.environment import service_environment
from longstride.supervisor.supervised import error_file
from longstride.v1.metrics_pb2 import ScrapeRequest
from longstride.v1.metrics_pb2_grpc import MetricsStub

# The delay before a restart doubles each time. It resets once a service stays up for the maximum.
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.25, 60.0


class ServiceProcess:
    """One service across its restarts. Nothing runs until the first `poll`."""

    def __init__(self, name: str, address: str, config: Config, folder: Path) -> None:
        self.name = name
        self.pid = 0
        self.became_ready = False  # Whether it has reported SERVING since its latest start.
        self.num_failed_starts = 0  # Consecutive starts that never became ready.
        self._command = [
            *LONGSTRIDE_COMMAND,
            name,
            *command_line(config),
            f"--supervisor-folder={folder}",
        ]
        self._error_file = error_file(folder, name)
        self._stall_seconds = config.stall_seconds or UNRESPONSIVE_SECONDS
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._process: subprocess.Popen[bytes] | None = None
        self._next_poll_at = self._ready_at = 0.0  # Readings of time.monotonic.
        self._backoff_seconds = self._unresponsive_seconds = 0.0

    @property
    def exit_status(self) -> int | None:
        """The return code, or 1 as soon as the service has reported an error, or else None."""
        if self._error_file.exists():
            return 1
        return self._process.poll() if self._process else None

    @property
    def has_failed(self) -> bool:
        return self.exit_status is not None

    @property
    def _is_hung(self) -> bool:
        limit = self._stall_seconds if self.became_ready else UNRESPONSIVE_LOADING_SECONDS
        return self._unresponsive_seconds >= limit

    def failure_reason(self) -> str:
        """Return the service's own error message, or else describe how it exited or hung."""
        with suppress(FileNotFoundError):
            return self._error_file.read_text()
        status = self.exit_status
        if status is None or self._is_hung:
            return f"the {self.name} is frozen"
        return f"the {self.name} {describe_exit(status)}"

    def poll(self) -> None:
        """Start the process or check its health, if it is time to."""
        if time.monotonic() < self._next_poll_at:
            return
        if self._process:
            self._check_health(self._process)
        else:
            self._spawn()

    def _spawn(self) -> None:
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=2,  # Standard output belongs to the program that started the supervisor.
            env=service_environment(),
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops in order.
        )
        self.pid = self._process.pid

    def _check_health(self, process: subprocess.Popen[bytes]) -> None:
        """Send one health check, and kill the process if it has missed too many.

        Counting timeouts, not wall time, keeps a paused supervisor from blaming the service.
        """
        started_at = time.monotonic()
        try:
            reply = HealthStub(self._channel).Check(HealthCheckRequest(), HEALTH_CHECK_SECONDS)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._unresponsive_seconds += HEALTH_CHECK_SECONDS
            if self._is_hung:
                process.kill()
        else:
            self._unresponsive_seconds = 0
            if not self.became_ready and reply.status == HealthCheckResponse.SERVING:
                self.became_ready, self._ready_at = True, started_at
        self._next_poll_at = started_at + (HEALTH_CHECK_SECONDS if self.became_ready else 0)

    def back_off(self) -> float:
        """Record a failure, and return the seconds to wait before the next start."""
        self.num_failed_starts = 0 if self.became_ready else self.num_failed_starts + 1
        if self.became_ready and time.monotonic() - self._ready_at > MAX_BACKOFF_SECONDS:
            self._backoff_seconds = 0
        doubled = 2 * self._backoff_seconds or MIN_BACKOFF_SECONDS
        self._backoff_seconds = min(doubled, MAX_BACKOFF_SECONDS)
        return self._backoff_seconds

    def restart(self, delay: float) -> None:
        """Kill the process now, and have `poll` start another after `delay` seconds."""
        self.kill()  # This waits for the exit, so the GPU memory is free for the next process.
        self._error_file.unlink(missing_ok=True)
        self.became_ready, self._unresponsive_seconds = False, 0
        self._next_poll_at = time.monotonic() + delay

    def signal_and_wait(self, signum: signal.Signals, timeout: float) -> None:
        """Send a signal, and wait up to `timeout` seconds for the process to exit."""
        if self._process:
            self._process.send_signal(signum)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)

    def kill(self) -> None:
        """Kill the process and whatever it started, such as a compiler, and wait for its exit."""
        if self._process:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._process = None

    def close_channel(self) -> None:
        """Disconnect before stopping the service, since gRPC logs a connection that a peer ends."""
        self._channel.close()

    def scrape_metrics(self) -> bytes:
        """Return the service's metrics page, which is empty if it does not answer in time."""
        with suppress(grpc.RpcError, ValueError):  # A closed channel raises ValueError.
            return MetricsStub(self._channel).Scrape(ScrapeRequest(), HEALTH_CHECK_SECONDS).text
        return b""
