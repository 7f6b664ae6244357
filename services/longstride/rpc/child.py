"""A service's side of being a child process, and the timings that it shares with its parent.

A child's standard input is a pipe that only the supervisor holds, so it closes when the supervisor
dies. A child that cannot start writes the reason to the supervisor's private folder.
"""

import ctypes
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from longstride.errors import SetupError, show_error
from longstride.rpc.metrics import REGISTRY

# -P keeps files in the working directory from shadowing the modules that a service imports.
PROGRAM = [sys.executable, "-P", "-m", "longstride"]
# The services' defaults; the user's own values win.
ENVIRONMENT = {
    "GOMP_SPINCOUNT": "10000",  # On a CPU the workers take turns, so idle threads must not spin.
    "THP_MEM_ALLOC_ENABLE": "1",  # torch puts large tensors in huge pages, which stream faster.
    "GRPC_VERBOSITY": "ERROR",  # Or gRPC logs every connection that closes.
}
RESTARTS_FILE = "restarts.json"
STOP_SECONDS = 3.0  # from SIGINT to SIGKILL
CHECK_SECONDS = 1.0  # between health checks, and for the answer to one
SILENT_SECONDS = 30.0  # without an answer, after which a service is killed, or --stall-seconds
SILENT_LOADING_SECONDS = 600.0
_supervisors_folder: Path | None = None  # set in a child
_PR_SET_PDEATHSIG = 1


def ending(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def adopt_environment() -> None:
    """For a command that runs a worker's code itself. Call it before torch is imported."""
    os.environ.update(ENVIRONMENT | dict(os.environ))


def write_whole(file: Path, text: str) -> None:
    """No reader sees a part of it."""
    draft = file.with_suffix(".partial")
    draft.write_text(text)
    draft.rename(file)


class _Restarts(Collector):
    """The supervisor's counts. The scheduler exports them, since every metrics page has it."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / RESTARTS_FILE

    def collect(self) -> Iterator[CounterMetricFamily]:
        help = "Restarts, by the service that failed."
        family = CounterMetricFamily("longstride_restarts", help, labels=["service"])
        for name, count in json.loads(self._file.read_text()).items():
            family.add_metric([name], count)
        yield family


def die_with(parent: int) -> None:
    """Has the kernel kill this process when `parent` ends, even if it is frozen by then."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)


def abandon(reason: str) -> NoReturn:
    """Ends the target worker as a SetupError would, but from any thread."""
    if _supervisors_folder:
        _leave_error(_supervisors_folder, "target-worker", reason)
    else:
        show_error(reason)
    os._exit(1)


def _leave_error(folder: Path, name: str, reason: str) -> None:
    with suppress(FileNotFoundError):  # The folder goes with the supervisor.
        write_whole(folder / f"{name}.error", reason)


@contextmanager
def supervised(name: str, folder: Path) -> Iterator[None]:
    """The child's side: ends with the supervisor, and leaves a SetupError for it to show."""
    global _supervisors_folder
    _supervisors_folder = folder

    def end_with_supervisor() -> None:
        os.read(0, 1)
        shutil.rmtree(folder, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(STOP_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_supervisor, daemon=True).start()
    if name == "scheduler":
        REGISTRY.register(_Restarts(folder))
    try:
        yield
    except SetupError as error:
        _leave_error(folder, name, str(error))
        sys.exit(1)
