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
from longstride.router.scheduler_stream import STATES, SchedulerStream
from longstride.router.turns import Turns
from longstride.rpc.secret import bearer, service_secret

log = logging.getLogger(__name__)

RESOLVE_SECONDS = 2.0
# Prompts that agree this far prefer the same replica. A chat soon outgrows it, and then stays put.
AFFINITY_TOKENS = 128
# Affinity yields when a replica has more than this many times the lightest load, plus the slack.
LOAD_FACTOR, LOAD_SLACK = 1.25, 2


class Replicas:
    def __init__(self, config: Config) -> None:
        self.ready: list[SchedulerStream] = []
        self.changed = asyncio.Event()  # Set whenever `ready` may have.
        self.suspects = Turns()  # jobs that may be what brings replicas down
        self._secret = bearer(service_secret(config))
        names = [config.scheduler_address] if config.replicas is None else _parse(config.replicas)
        self._addresses: dict[str, list[str] | None] = dict.fromkeys(names)
        self._listed: set[str] = set()
        self._streams: dict[SchedulerStream, asyncio.Task[None]] = {}
        self._refresh()

    async def run(self, tokenizer: str) -> None:
        """Keeps a stream to each replica until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.gather(*map(self._look_up, self._addresses))
                self._listed = {each for found in self._addresses.values() for each in found or ()}
                for address in self._listed - {stream.address for stream in self._streams}:
                    stream = SchedulerStream(address, self._refresh)
                    self._streams[stream] = group.create_task(stream.run(tokenizer, self._secret))
                for stream in list(self._streams):
                    # A draining replica leaves DNS before it has finished its jobs.
                    if stream.address not in self._listed and not stream.listeners:
                        self._streams.pop(stream).cancel()
                self._refresh()
                await asyncio.sleep(RESOLVE_SECONDS)

    async def _look_up(self, name: str) -> None:
        """While DNS itself fails, the last answer stands."""
        try:
            self._addresses[name] = await resolve(name)
        except socket.gaierror as error:
            known = self._addresses[name]
            if known != []:
                log.warning("cannot resolve %s: %s", name, error.strerror)
            if known is None or error.errno == socket.EAI_NONAME:
                self._addresses[name] = []

    def _refresh(self) -> None:
        listed = [stream for stream in self._streams if stream.address in self._listed]
        self.ready = [stream for stream in listed if stream.state == "ready"]
        for state in STATES:
            metrics.REPLICAS.labels(state).set(sum(stream.state == state for stream in listed))
        self.changed.set()


def choose(
    streams: Sequence[SchedulerStream], salt: bytes, prompt: Sequence[int]
) -> SchedulerStream:
    """Rendezvous hashing with bounded load: routers agree without sharing any state."""
    if len(streams) == 1:
        return streams[0]
    prefix = salt + array("i", prompt[:AFFINITY_TOKENS]).tobytes()
    most = LOAD_FACTOR * min(stream.load for stream in streams) + LOAD_SLACK
    return max(
        (stream for stream in streams if stream.load <= most),
        key=lambda stream: hashlib.sha256(stream.address.encode() + prefix).digest(),
    )


async def resolve(name: str) -> list[str]:
    if name.startswith("unix:"):
        return [name]
    host, _, port = name.rpartition(":")
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    hosts = [str(address[0]) for *_, address in found]
    return [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host in hosts]


def _parse(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    for name in names or [text]:
        match = re.fullmatch(r"unix:.+|(?:(?:[\w-]{1,63}\.?)++|\[[\w:.%]+\]):(\d{1,5})", name, re.A)
        if not match or not 0 < int(match[1] or 1) < 2**16:
            raise SetupError(f"--replicas takes HOST:PORT or unix:PATH, not {name!r}")
    return names
