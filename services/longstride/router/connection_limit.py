"""Limits each port's connections, so that callers cannot use up the router's file descriptors."""

import logging
import resource
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from longstride.router.errors import overloaded

log = logging.getLogger(__name__)

WARNING_SECONDS = 60.0  # Between two warnings that a port is full.
# gRPC gets fewer of the descriptors, since its calls can share a connection.
_SHARES = {"HTTP": 0.75, "gRPC": 0.25}


class ConnectionLimit:
    """The most connections that a port may have. A sixth are kept for probes and refusals."""

    def __init__(self, protocol: str) -> None:
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The router needs some for replicas, scraping, DNS, grammar compilers and the libraries.
        num_reserved = 64 + max_files // 16
        self.max_open = max(2, int((max_files - num_reserved) * _SHARES[protocol]))
        self.max_busy = self.max_open * 5 // 6
        self._protocol = protocol
        self._num_calls: Counter[Hashable] = Counter()
        self._next_warning = 0.0

    @contextmanager
    def running_call(self, connection: Hashable) -> Iterator[None]:
        """Count `connection` as busy during the block, or refuse the call if too many are."""
        if connection not in self._num_calls and len(self._num_calls) >= self.max_busy:
            message = f"the limit on open files allows calls on {self.max_busy} {self._protocol}"
            error = overloaded(f"{message} connections, and all are busy")
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + WARNING_SECONDS
                log.warning("%s: raise the hard limit (ulimit -Hn)", error)
            raise error
        self._num_calls[connection] += 1
        try:
            yield
        finally:
            self._num_calls[connection] -= 1
            if not self._num_calls[connection]:
                del self._num_calls[connection]


def raise_file_limit() -> None:
    """Raise the soft limit on open files to the hard one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
