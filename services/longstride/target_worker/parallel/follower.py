"""A rank other than 0. It runs its shard of each round, and decides nothing."""

import gc
import os
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from longstride.config import Config
from longstride.errors import SetupError
from longstride.layers.parallel import TensorParallel
from longstride.models.loader import load_weights
from longstride.models.registry import build_model
from longstride.rpc.child import HEALTH_CHECK_SECONDS
from longstride.target_worker.fingerprint import fingerprint
from longstride.target_worker.memory_plan import measure_memory
from longstride.target_worker.model_runner import ModelRunner
from longstride.target_worker.parallel.gather import ShardedWeights
from longstride.target_worker.parallel.launcher import delay_collective_errors
from longstride.target_worker.source import WeightSource
from longstride.v1.rank_pb2 import RankCommand, RankReport
from longstride.v1.worker_pb2 import Done
from longstride.worker.device import choose_device
from longstride.worker.server import explain_out_of_memory


class _Leader:
    """The socket to rank 0."""

    def __init__(self, descriptor: int) -> None:
        self._socket, self._sending = Connection(descriptor), threading.Lock()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def report(self, report: RankReport) -> None:
        with self._sending, suppress(ConnectionError):
            self._socket.send_bytes(report.SerializeToString())

    def receive(self) -> RankCommand:
        try:
            return RankCommand.FromString(self._socket.recv_bytes())
        except (EOFError, OSError):
            os._exit(0)

    def _send_heartbeats(self) -> None:
        while True:
            self.report(RankReport())
            time.sleep(HEALTH_CHECK_SECONDS / 4)


def run(config: Config, rank: int, socket: int, rendezvous: int) -> None:
    """`socket` and `rendezvous` are file descriptors that rank 0 has passed on."""
    leader = _Leader(socket)
    try:
        with torch.no_grad(), delay_collective_errors(), explain_out_of_memory():
            _serve(config, TensorParallel(rank, config.tp), leader, rendezvous)
    except SetupError as error:
        leader.report(RankReport(error=str(error)))


def _serve(config: Config, tp: TensorParallel, leader: _Leader, rendezvous: int) -> None:
    """Each step has its counterpart in TargetEngine or TargetWeights."""
    device = choose_device(config.device)
    leader.report(RankReport(memory=measure_memory(device)))
    replica = leader.receive().replica
    source = WeightSource(config)
    model = build_model(source.model_config(), tp)
    load_weights(model, source.open(), source.name, device, getattr(torch, replica.dtype))
    leader.report(RankReport(loaded=Done()))
    tp.join(rendezvous, device)
    fingerprint(model)
    runner = ModelRunner(config, replica, model)
    runner.warm_up()
    gc.freeze()
    while True:
        command = leader.receive()
        if command.HasField("plan"):
            runner.follow(command.plan)
        else:
            ShardedWeights(model).scatter(command.replacement.names, {})
            fingerprint(model)
