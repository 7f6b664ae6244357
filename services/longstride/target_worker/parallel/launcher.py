"""Starts the other tensor-parallel ranks from rank 0, sends them messages, and watches them.

Rank 0 is the leader, and the others are its followers. Messages cross a socket pair, on which an
idle follower can wait for ever. Tensors cross as collectives.
"""

import logging
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Pipe

import torch

from longstride.config import Config, command_line
from longstride.errors import SetupError
from longstride.layers.parallel import TensorParallel
from longstride.rpc.child import (
    HEALTH_CHECK_SECONDS,
    LONGSTRIDE_COMMAND,
    UNRESPONSIVE_LOADING_SECONDS,
    UNRESPONSIVE_SECONDS,
    describe_exit,
)
from longstride.v1.rank_pb2 import DeviceMemory, RankCommand, RankReport
from longstride.worker.device import choose_device

log = logging.getLogger(__name__)


@contextmanager
def delay_collective_errors() -> Iterator[None]:
    """Delay a RuntimeError, so that the leader has time to report the rank that caused it.

    When one rank dies, a collective fails on all the others too.
    """
    try:
        yield
    except RuntimeError:
        time.sleep(HEALTH_CHECK_SECONDS)
        raise


@dataclass
class _Follower:
    """The leader's handle on another rank's process."""

    name: str
    process: subprocess.Popen[bytes]
    socket: Connection
    reports: queue.SimpleQueue[RankReport] = field(default_factory=queue.SimpleQueue)


class RankLauncher:
    """Owns the followers' processes.

    Use it on the main thread: Linux kills the followers when the thread that started them exits.
    """

    def __init__(self, config: Config, on_rank_lost: Callable[[str], object]) -> None:
        """If a follower fails, `on_rank_lost` is called with the cause.

        That happens on another thread, since the main thread may be stuck in a collective.
        """
        self.ranks = TensorParallel(0, config.tp)
        self.is_serving = False  # Followers may be silent for longer while they load.
        self._config, self._on_rank_lost = config, on_rank_lost
        self._followers: list[_Follower] = []
        self._shutdown_lock, self._is_shut_down = threading.Lock(), False

    @contextmanager
    def running(self) -> Iterator["RankLauncher"]:
        """Start the followers, and kill them when the block ends."""
        self._device = choose_device(self._config.device)
        self._rendezvous = os.memfd_create("rendezvous")  # In memory, so no file is left behind.
        if self._device.type == "cpu":
            torch.set_num_threads(max(torch.get_num_threads() // self.ranks.size, 1))
        try:
            for rank in range(1, self.ranks.size):
                self._start_follower(rank)
            with delay_collective_errors():
                yield self
        finally:
            self._shut_down(None)
            # NCCL would wait for the CUDA graphs, so it is left to the end of the process.
            if self._device.type == "cpu" and torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()

    def send_to_followers(self, message: RankCommand) -> None:
        """Send a message to every follower."""
        data = message.SerializeToString()
        for follower in self._followers:
            with suppress(ConnectionError):  # The thread that watches it reports the cause.
                follower.socket.send_bytes(data)

    def receive_memory_reports(self) -> list[DeviceMemory]:
        """Wait for each follower to report its device's memory, and return them in rank order."""
        log.info("waiting for the other ranks")
        return [follower.reports.get().memory for follower in self._followers]

    def init_process_group(self) -> None:
        """Wait until the followers have loaded their shards, and set up the process group."""
        for follower in self._followers:
            follower.reports.get()
        self.ranks.join(self._rendezvous, self._device)

    def _start_follower(self, rank: int) -> None:
        device = f"cuda:{self._device.index + rank}" if self._device.type == "cuda" else "cpu"
        if self._config.draft_device == device != "cpu":
            raise SetupError(f"--draft-device {device} is the GPU of rank {rank}; omit it")
        leader_socket, follower_socket = Pipe()
        fds = follower_socket.fileno(), self._rendezvous
        options = command_line(replace(self._config, device=device))
        options += ["--rank", *map(str, (rank, os.getpid(), *fds))]
        # The child inherits this mask, so only the leader acts on a signal to the process group.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            process = subprocess.Popen(
                [*LONGSTRIDE_COMMAND, "target-worker", *options],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
            )
            follower = _Follower(f"rank {rank} of the target", process, leader_socket)
            self._followers.append(follower)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            follower_socket.close()
        threading.Thread(target=lambda: self._shut_down(self._watch(follower)), daemon=True).start()

    def _watch(self, follower: _Follower) -> str:
        """Queue a follower's reports until it fails, exits or freezes, and return the cause.

        As in the supervisor, silence is counted in polls rather than read from a clock.
        """
        silence, stall_seconds = 0.0, self._config.stall_seconds or UNRESPONSIVE_SECONDS
        while silence < (stall_seconds if self.is_serving else UNRESPONSIVE_LOADING_SECONDS):
            if not follower.socket.poll(HEALTH_CHECK_SECONDS):
                silence += HEALTH_CHECK_SECONDS
                continue
            try:
                silence, report = 0, RankReport.FromString(follower.socket.recv_bytes())
            except (EOFError, OSError):
                return f"{follower.name} {describe_exit(follower.process.wait())}"
            if report.error:
                return f"{follower.name}: {report.error}"
            if report.WhichOneof("kind"):  # An empty report is a heartbeat.
                follower.reports.put(report)
        return f"{follower.name} is frozen"

    def _shut_down(self, cause: str | None) -> None:
        """Kill all followers. Only the first cause is reported, since the others follow from it."""
        with self._shutdown_lock:
            if self._is_shut_down:
                return
            self._is_shut_down = True
            for follower in self._followers:
                follower.process.kill()
            for follower in self._followers:
                follower.process.wait()
            if cause:
                self._on_rank_lost(cause)
