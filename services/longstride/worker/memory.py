"""Measures how much host memory this process can still allocate."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")  # Inside a container, this is the container's own cgroup.
# For cgroup v2 and v1: the folder, the limit's file, and the counters of unreclaimable memory.
_LAYOUTS = [
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
]


def free_host_memory() -> int:
    """Return the free bytes within the cgroup's limit, which psutil alone would ignore."""
    free = psutil.virtual_memory().available
    for folder, limit_file, counters in _LAYOUTS:
        with suppress(OSError, ValueError):  # No such cgroup, or its limit is "max".
            lines = (CGROUP / folder / "memory.stat").read_text().splitlines()
            used = sum(int(count) for name, count in map(str.split, lines) if name in counters)
            free = min(free, int((CGROUP / folder / limit_file).read_text()) - used)
    return max(free, 0)
