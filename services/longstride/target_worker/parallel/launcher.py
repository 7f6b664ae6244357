"""Rank 0's hold on the other ranks: it starts them, gives them orders, and watches them.

Orders cross a socket pair, on which a rank can wait for ever. Tensors cross as collectives.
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
    CHECK_SECONDS,
    PROGRAM,
    SILENT_LOADING_SECONDS,
    SILENT_SECONDS,
    ending,
)
from longstride.v1.rank_pb2 import RankOrder, RankReport, Supply
from longstride.worker.device import choose_device

log = logging.getLogger(__name__)


@contextmanager
def awaiting_the_cause() -> Iterator[None]:
    """A collective fails on every rank when one dies. This gives rank 0 time to name that one."""
    try:
        yield
    except RuntimeError:
        time.sleep(CHECK_SECONDS)
        raise


@dataclass
class _Member:
    name: str
    process: subprocess.Popen[bytes]
    socket: Connection
    reports: queue.SimpleQueue[RankReport] = field(default_factory=queue.SimpleQueue)


class RankLauncher:
    """Use it on the main thread, whose end the kernel turns into that of the other ranks."""

    def __init__(self, config: Config, abandon: Callable[[str], object]) -> None:
        """`abandon` gets the cause if a rank is lost. The main thread may be stuck by then."""
        self.ranks = TensorParallel(0, config.tp)
        self.serving = False
        self._config, self._abandon = config, abandon
        self._members: list[_Member] = []
        self._ending, self._ended = threading.Lock(), False

    @contextmanager
    def running(self) -> Iterator["RankLauncher"]:
        self._device = choose_device(self._config.device)
        self._rendezvous = os.memfd_create("rendezvous")  # No folder holds it, so none is left.
        if self._device.type == "cpu":
            torch.set_num_threads(max(torch.get_num_threads() // self.ranks.size, 1))
        try:
            for rank in range(1, self.ranks.size):
                self._start(rank)
            with awaiting_the_cause():
                yield self
        finally:
            self._end(None)
            # NCCL would wait for the CUDA graphs, so it is left to the end of the process.
            if self._device.type == "cpu" and torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()

    def order(self, order: RankOrder) -> None:
        data = order.SerializeToString()
        for member in self._members:
            with suppress(ConnectionError):  # Its watcher says why.
                member.socket.send_bytes(data)

    def supplies(self) -> list[Supply]:
        log.info("waiting for the other ranks")
        return [member.reports.get().supply for member in self._members]

    def join(self) -> None:
        """Waits until the other ranks have loaded, and sets up the collectives."""
        for member in self._members:
            member.reports.get()
        self.ranks.join(self._rendezvous, self._device)

    def _start(self, rank: int) -> None:
        device = f"cuda:{self._device.index + rank}" if self._device.type == "cuda" else "cpu"
        if self._config.draft_device == device != "cpu":
            raise SetupError(f"--draft-device {device} is the GPU of rank {rank}; omit it")
        ours, theirs = Pipe()
        files = theirs.fileno(), self._rendezvous
        options = command_line(replace(self._config, device=device))
        options += ["--rank", *map(str, (rank, os.getpid(), *files))]
        # The child inherits the mask: signals to the whole group are rank 0's to act on.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            process = subprocess.Popen(
                [*PROGRAM, "target-worker", *options],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
            )
            self._members.append(member := _Member(f"rank {rank} of the target", process, ours))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        threading.Thread(target=lambda: self._end(self._watch(member)), daemon=True).start()

    def _watch(self, member: _Member) -> str:
        """Returns when the rank is lost. As in the supervisor, silence is counted in checks."""
        silence, stall = 0.0, self._config.stall_seconds or SILENT_SECONDS
        while silence < (stall if self.serving else SILENT_LOADING_SECONDS):
            if not member.socket.poll(CHECK_SECONDS):
                silence += CHECK_SECONDS
                continue
            try:
                silence, report = 0, RankReport.FromString(member.socket.recv_bytes())
            except (EOFError, OSError):
                return f"{member.name} {ending(member.process.wait())}"
            if report.error:
                return f"{member.name}: {report.error}"
            if report.WhichOneof("kind"):
                member.reports.put(report)
        return f"{member.name} is frozen"

    def _end(self, cause: str | None) -> None:
        """Only the first cause counts: the others follow from it."""
        with self._ending:
            if self._ended:
                return
            self._ended = True
            for member in self._members:
                member.process.kill()
            for member in self._members:
                member.process.wait()
            if cause:
                self._abandon(cause)
