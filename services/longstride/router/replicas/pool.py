"""Finds the replicas as they come and go, and chooses among them."""

import asyncio
import hashlib
import logging
import re
import socket
from array import array
from collections.abc import Sequence

from longstride.config import Config
from longstride.errors import SetupError
from longstride.router import metrics
from longstride.router.replicas.scheduler_stream import STATES, SchedulerStream
from longstride.router.replicas.suspects import SuspectQueue
from longstride.rpc.auth import bearer, service_secret

log = logging.getLogger(__name__)

RESOLVE_SECONDS = 2.0  # Between DNS lookups.
# Prompts that share this many first tokens prefer the same replica, for its prefix cache. A chat
# soon grows longer than this, and from then on stays on one replica.
AFFINITY_TOKENS = 128
# A replica is passed over if its load exceeds LOAD_FACTOR times the lightest load plus LOAD_SLACK.
LOAD_FACTOR, LOAD_SLACK = 1.25, 2


class ReplicaPool:
    """Keeps a stream to each replica that `--replicas` resolves to, and lists the ready ones."""

    def __init__(self, config: Config) -> None:
        self.ready: list[SchedulerStream] = []
        self.changed = asyncio.Event()  # Set whenever `ready` may have changed.
        self.suspects = SuspectQueue()
        self._secret = bearer(service_secret(config))
        given = config.replicas
        names = [config.scheduler_address] if given is None else _parse_names(given)
        # The addresses that each name resolves to, or None before its first lookup.
        self._addresses: dict[str, list[str] | None] = dict.fromkeys(names)
        self._listed: set[str] = set()  # The addresses of all names.
        self._streams: dict[SchedulerStream, asyncio.Task[None]] = {}
        self._refresh_ready()

    async def run(self, tokenizer_fingerprint: str) -> None:
        """Open and close streams as replicas enter and leave DNS, until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.gather(*map(self._look_up, self._addresses))
                self._listed = {each for found in self._addresses.values() for each in found or ()}
                for address in self._listed - {stream.address for stream in self._streams}:
                    stream = SchedulerStream(address, self._refresh_ready)
                    task = group.create_task(stream.run(tokenizer_fingerprint, self._secret))
                    self._streams[stream] = task
                for stream in list(self._streams):
                    # A draining replica leaves DNS before it has finished its jobs.
                    if stream.address not in self._listed and not stream.listeners:
                        self._streams.pop(stream).cancel()
                self._refresh_ready()
                await asyncio.sleep(RESOLVE_SECONDS)

    async def _look_up(self, name: str) -> None:
        """Update a name's addresses. While DNS itself fails, the last answer stands."""
        try:
            self._addresses[name] = await resolve(name)
        except socket.gaierror as error:
            known = self._addresses[name]
            if known != []:
                log.warning("cannot resolve %s: %s", name, error.strerror)
            if known is None or error.errno == socket.EAI_NONAME:
                self._addresses[name] = []

    def _refresh_ready(self) -> None:
        listed = [stream for stream in self._streams if stream.address in self._listed]
        self.ready = [stream for stream in listed if stream.state == "ready"]
        for state in STATES:
            metrics.REPLICAS.labels(state).set(sum(stream.state == state for stream in listed))
        self.changed.set()


def choose_replica(
    streams: Sequence[SchedulerStream], cache_salt: bytes, prompt: Sequence[int]
) -> SchedulerStream:
    """Pick a replica for a prompt by rendezvous hashing with bounded load.

    Every router picks the same replica for a prefix, without sharing any state.
    """
    if len(streams) == 1:
        return streams[0]
    prefix = cache_salt + array("i", prompt[:AFFINITY_TOKENS]).tobytes()
    max_load = LOAD_FACTOR * min(stream.load for stream in streams) + LOAD_SLACK
    return max(
        (stream for stream in streams if stream.load <= max_load),
        key=lambda stream: hashlib.sha256(stream.address.encode() + prefix).digest(),
    )


async def resolve(name: str) -> list[str]:
    """Return the gRPC address of each replica behind HOST:PORT or unix:PATH."""
    if name.startswith("unix:"):
        return [name]
    host, _, port = name.rpartition(":")
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    hosts = [str(address[0]) for *_, address in found]
    return [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host in hosts]


def _parse_names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    for name in names or [text]:
        match = re.fullmatch(r"unix:.+|(?:(?:[\w-]{1,63}\.?)++|\[[\w:.%]+\]):(\d{1,5})", name, re.A)
        if not match or not 0 < int(match[1] or 1) < 2**16:
            raise SetupError(f"--replicas takes HOST:PORT or unix:PATH, not {name!r}")
    return names
