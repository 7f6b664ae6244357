"""The draft worker's gRPC service."""

import logging
import os
import queue
import time
from collections.abc import Iterator
from functools import partial

import grpc

from longstride.config import Config
from longstride.draft_worker.loading import load_proposer
from longstride.draft_worker.metrics import DraftMetrics
from longstride.draft_worker.rounds import run_rounds
from longstride.draft_worker.weights import DraftWeights
from longstride.errors import SetupError
from longstride.rpc.auth import with_service_secret
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.v1 import worker_pb2_grpc
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import DescribeRequest, DraftReady, LinkMessage, Plan
from longstride.worker.device import choose_device
from longstride.worker.link.handshake import join_link
from longstride.worker.server import WorkerServer, start_stream_reader

log = logging.getLogger(__name__)


class DraftWorker(worker_pb2_grpc.DraftWorkerServicer):
    """The scheduler's view of the draft worker: it takes plans, and replies once, when ready."""

    def __init__(self, server: WorkerServer) -> None:
        self._server = server
        self.replies: queue.SimpleQueue[DraftReady | None] = queue.SimpleQueue()

    def Draft(self, plans: Iterator[Plan], context: grpc.ServicerContext) -> Iterator[DraftReady]:
        self._server.receive_plans(plans, context)
        context.add_callback(lambda: self.replies.put(None))
        yield from iter(self.replies.get, None)


def run(config: Config) -> None:
    """Link to the target, load the drafter, and run rounds until the scheduler or target goes."""
    server = WorkerServer(config)
    worker = DraftWorker(server)
    outbox: queue.SimpleQueue[LinkMessage | None] = queue.SimpleQueue()  # to the target
    with (
        server.serving(
            config.draft_address,
            partial(worker_pb2_grpc.add_DraftWorkerServicer_to_server, worker),
        ),
        grpc.insecure_channel(config.target_address, CHANNEL_OPTIONS) as channel,
    ):
        # The target measures free memory before it answers, so nothing is allocated until then.
        target = with_service_secret(worker_pb2_grpc.TargetWorkerStub(channel), config)
        while not (replica := _try_describe(target)):
            pass
        device = choose_device(config.draft_device or config.device)
        messages = target.Link(iter(outbox.get, None))
        try:
            link, shared, link_id = join_link(config, device, messages, outbox.put)
        except grpc.RpcError as error:
            raise SetupError(f"cannot link to the target worker: {error.details()}") from error

        def unlink() -> None:
            link.release()
            server.stop()

        start_stream_reader(lambda: link.receive(messages), unlink)
        try:
            proposer = load_proposer(config, replica, device, shared)
            if proposer.drafter:
                weights = DraftWeights(proposer, shared)
                weights.restore()
                server.updater.weights = weights
            proposer.warm_up()
            log.info("linked to the target by %s", link.name)
            plans = server.start_rounds()
            ready = DraftReady(link=link.name, link_id=link_id)
            copies_head = proposer.drafter and proposer.drafter.copies_target_head
            if (link.name == "grpc" and shared) or copies_head:
                # The drafter holds copies of the target's weights, which an update makes stale.
                ready.weights_fingerprint = replica.weights_fingerprint
            worker.replies.put(ready)
            run_rounds(plans, proposer, link, DraftMetrics(proposer, outbox.put))
        finally:
            link.release()
        os._exit(0)  # An orderly exit could wait for a GPU whose other worker is gone.


def _try_describe(target: worker_pb2_grpc.TargetWorkerStub) -> Replica | None:
    """Ask the target for the replica's limits. On failure, pause and return None.

    A target that fails to start reports the cause itself, so the drafter just keeps asking.
    """
    try:
        return target.Describe(DescribeRequest(), wait_for_ready=True)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise SetupError(f"the target worker refused: {error.details()}") from error
        time.sleep(0.5)
        return None
