"""How much host memory this process can still take."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")  # In a container, that container's.
# For cgroup v2 and v1: the folder, its limit, and the counters of what cannot be reclaimed.
_LAYOUTS = [
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
]


def free_host_memory() -> int:
    """Bytes. psutil alone would report the whole machine to a container."""
    free = psutil.virtual_memory().available
    for folder, limit, held in _LAYOUTS:
        with suppress(OSError, ValueError):  # No such cgroup, or its limit is "max".
            lines = (CGROUP / folder / "memory.stat").read_text().splitlines()
            used = sum(int(count) for name, count in map(str.split, lines) if name in held)
            free = min(free, int((CGROUP / folder / limit).read_text()) - used)
    return max(free, 0)
