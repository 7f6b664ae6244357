"""The error that a command reports in one line, without a traceback."""

import sys


class SetupError(Exception):
    """A command cannot do what was asked. The message names the cause and is shown unchanged."""


def print_error(message: str) -> None:
    """Print `message` to standard error as a single line."""
    print("longstride: error:", " ".join(message.splitlines()), file=sys.stderr, flush=True)
