"""The error that users are meant to read."""

import sys


class SetupError(Exception):
    """The server cannot start as asked. The message names the cause and is shown as it is."""


def show_error(message: str) -> None:
    print("longstride: error:", " ".join(message.splitlines()), file=sys.stderr, flush=True)
