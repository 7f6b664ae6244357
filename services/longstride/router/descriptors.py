"""Divides the process's file descriptors, so that callers cannot use up the router's own."""

import logging
import resource
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from longstride.router.errors import overloaded

log = logging.getLogger(__name__)

WARNING_SECONDS = 60.0  # Between two warnings that a port is full.
_SHARES = {"HTTP": 0.75, "gRPC": 0.25}  # gRPC's calls can share a connection.


class ConnectionLimit:
    """How many connections a port may have. A sixth are kept for probes and refusals."""

    def __init__(self, api: str) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        own = 64 + files // 16  # For replicas, scraping, DNS, grammar compilers and the libraries.
        self.most = max(2, int((files - own) * _SHARES[api]))
        self.most_busy = self.most * 5 // 6
        self._api = api
        self._calls: Counter[Hashable] = Counter()
        self._next_warning = 0.0

    @contextmanager
    def calling(self, connection: Hashable) -> Iterator[None]:
        """Counts `connection` as busy with a call, or refuses the call if too many are."""
        if connection not in self._calls and len(self._calls) >= self.most_busy:
            message = f"the limit on open files allows calls on {self.most_busy} {self._api}"
            error = overloaded(f"{message} connections, and all are busy")
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + WARNING_SECONDS
                log.warning("%s: raise the hard limit (ulimit -Hn)", error)
            raise error
        self._calls[connection] += 1
        try:
            yield
        finally:
            self._calls[connection] -= 1
            if not self._calls[connection]:
                del self._calls[connection]


def raise_file_limit() -> None:
    """Raises the soft limit on open files to the hard one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
