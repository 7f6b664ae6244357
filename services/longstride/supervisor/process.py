"""One service as a supervisor's child process, from both sides.

A child's standard input is a pipe that only the supervisor holds, so it closes when the supervisor
dies. A child that cannot start writes the reason to the supervisor's private folder.
"""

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
    CHECK_SECONDS,
    ENVIRONMENT,
    PROGRAM,
    SILENT_LOADING_SECONDS,
    SILENT_SECONDS,
    ending,
)
from longstride.v1.metrics_pb2 import ScrapeRequest
from longstride.v1.metrics_pb2_grpc import MetricsStub

# The wait before a restart doubles, until a service has lasted for the longest wait.
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 60.0


class ServiceProcess:
    def __init__(self, name: str, address: str, config: Config, folder: Path) -> None:
        self.name = name
        self.pid = 0
        self.served = False  # since its latest start
        self.failed_starts = 0  # in a row
        self._command = [*PROGRAM, name, *command_line(config), f"--supervisor-folder={folder}"]
        self._error_file = folder / f"{name}.error"
        self._stall_seconds = config.stall_seconds or SILENT_SECONDS
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._process: subprocess.Popen[bytes] | None = None
        self._due = self._served_at = self._wait = self._silence = 0.0

    @property
    def status(self) -> int | None:
        """How it has failed or ended, if it has."""
        if self._error_file.exists():
            return 1
        return self._process.poll() if self._process else None

    @property
    def failed(self) -> bool:
        return self.status is not None

    @property
    def _patience(self) -> float:
        return self._stall_seconds if self.served else SILENT_LOADING_SECONDS

    def reason(self) -> str:
        with suppress(FileNotFoundError):
            return self._error_file.read_text()
        status = self.status
        if status is None or self._silence >= self._patience:
            return f"the {self.name} is frozen"
        return f"the {self.name} {ending(status)}"

    def tend(self) -> None:
        """Starts it or checks its health, if that is due."""
        if time.monotonic() < self._due:
            return
        if self._process:
            return self._check(self._process)
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=2,  # Standard output belongs to the program that started us.
            env=ENVIRONMENT | dict(os.environ),
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which keeps the order.
        )
        self.pid = self._process.pid

    def _check(self, process: subprocess.Popen[bytes]) -> None:
        """Silence is counted in checks, so a pause of the supervisor is not held against it."""
        began = time.monotonic()
        try:
            reply = HealthStub(self._channel).Check(HealthCheckRequest(), CHECK_SECONDS)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._silence += CHECK_SECONDS
            if self._silence >= self._patience:
                process.kill()
        else:
            self._silence = 0
            if not self.served and reply.status == HealthCheckResponse.SERVING:
                self.served, self._served_at = True, began
        self._due = began + CHECK_SECONDS * self.served

    def back_off(self) -> float:
        """Counts a failure, and returns the seconds to wait before the next start."""
        self.failed_starts = 0 if self.served else self.failed_starts + 1
        if self.served and time.monotonic() - self._served_at > LONGEST_WAIT_SECONDS:
            self._wait = 0
        self._wait = min(2 * self._wait or FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)
        return self._wait

    def restart(self, delay: float) -> None:
        self._kill()  # Once it is reaped its GPU memory is free for the next.
        self._error_file.unlink(missing_ok=True)
        self.served, self._silence, self._due = False, 0, time.monotonic() + delay

    def ask_to_end(self, number: signal.Signals, seconds: float) -> None:
        if self._process:
            self._process.send_signal(number)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)

    def hang_up(self) -> None:
        """Comes before a stop: gRPC logs a connection that the other side ends."""
        self._channel.close()

    def close(self) -> None:
        self._kill()

    def metrics(self) -> bytes:
        """Nothing, if it does not answer in time."""
        with suppress(grpc.RpcError, ValueError):  # The latter after `hang_up`.
            return MetricsStub(self._channel).Scrape(ScrapeRequest(), CHECK_SECONDS).text
        return b""

    def _kill(self) -> None:
        """Ends it and whatever it started, such as a compiler."""
        if self._process:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._process = None
