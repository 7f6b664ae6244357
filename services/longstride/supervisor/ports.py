"""Checks and picks TCP ports for servers that are about to start."""

import os
import socket

from longstride.errors import SetupError


def bind(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise SetupError. Port 0 picks a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise SetupError(f"cannot listen on {host}:{port}: {reason}") from error


def free_port(host: str = "127.0.0.1") -> int:
    """Return a free port that Linux will not assign to another socket in the next minute.

    A closed connection is left on the port in TIME_WAIT, which reserves it. A server can still bind
    the port by its number, since servers set SO_REUSEADDR.
    """
    with bind(host, 0) as listener, socket.socket(listener.family) as caller:
        caller.connect(listener.getsockname())
        listener.accept()[0].close()  # The side that closes first enters TIME_WAIT.
        return int(listener.getsockname()[1])
