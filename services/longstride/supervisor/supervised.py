"""The part of supervision that runs inside a service's own process.

A service's standard input is a pipe that only the supervisor holds, so it closes when the
supervisor dies. The two also share a private folder, where the service leaves its fatal error and
the supervisor leaves its restart counts.
"""

import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from longstride.rpc.child import report_errors_to
from longstride.rpc.metrics import REGISTRY

RESTARTS_FILE = "restarts.json"
STOP_SECONDS = 3.0  # How long a service has to exit between SIGINT and SIGKILL.


def error_file(folder: Path, service: str) -> Path:
    return folder / f"{service}.error"


@contextmanager
def supervised(service: str, folder: Path) -> Iterator[None]:
    """Run a service so that it exits with its supervisor and reports a SetupError to it."""
    threading.Thread(target=_exit_with_supervisor, args=(folder,), daemon=True).start()
    if service == "scheduler":  # The metrics of both `serve` and `replica` include this service's.
        REGISTRY.register(_RestartsCollector(folder))
    with report_errors_to(error_file(folder, service)):
        yield


def _exit_with_supervisor(folder: Path) -> None:
    os.read(0, 1)  # Returns when the supervisor's end of the pipe closes.
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(STOP_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


class _RestartsCollector(Collector):
    """Exports the supervisor's restart counts as a metric of this process."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / RESTARTS_FILE

    def collect(self) -> Iterator[CounterMetricFamily]:
        help = "Restarts, by the service that failed."
        family = CounterMetricFamily("longstride_restarts", help, labels=["service"])
        for name, count in json.loads(self._file.read_text()).items():
            family.add_metric([name], count)
        yield family
