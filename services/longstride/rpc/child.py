"""What every child process has in common with its parent: the command, timeouts and fatal errors.

There are two kinds of parent. The supervisor starts the services, and rank 0 of the target worker
starts the other tensor-parallel ranks.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from longstride.errors import SetupError, print_error

# -P keeps files in the working directory from shadowing the modules that a service imports.
LONGSTRIDE_COMMAND = [sys.executable, "-P", "-m", "longstride"]

HEALTH_CHECK_SECONDS = 1.0  # The interval between health checks, and the timeout of each.
# A child that answers no health check for this long is killed. --stall-seconds overrides the first.
UNRESPONSIVE_SECONDS = 30.0
UNRESPONSIVE_LOADING_SECONDS = 600.0

_PR_SET_PDEATHSIG = 1
_error_file: Path | None = None  # Where this process's supervisor looks for its fatal error.


def describe_exit(status: int) -> str:
    """Describe a child's return code, in words that can follow the child's name."""
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def die_with(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent exits, even if this process is hung."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:  # The parent exited before the call above.
        sys.exit(1)


@contextmanager
def report_errors_to(file: Path) -> Iterator[None]:
    """Write a fatal error to `file` and exit, so that the supervisor can show one root cause."""
    global _error_file
    _error_file = file
    try:
        yield
    except SetupError as error:
        _report_error(str(error))
        sys.exit(1)


def exit_with_error(reason: str) -> NoReturn:
    """Report a fatal error and exit at once. Unlike a SetupError, this works from any thread."""
    _report_error(reason)
    os._exit(1)


def _report_error(reason: str) -> None:
    if _error_file is None:
        print_error(reason)
        return
    with suppress(FileNotFoundError):  # The folder is deleted when the supervisor exits.
        write_atomically(_error_file, reason)


def write_atomically(file: Path, text: str) -> None:
    """Replace `file` by renaming, so that another process never reads half of it."""
    temporary = file.with_suffix(".partial")
    temporary.write_text(text)
    temporary.rename(file)
