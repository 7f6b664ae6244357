"""The draft worker's gRPC service."""

import logging
import os
import queue
import time
from collections.abc import Iterator

import grpc

from longstride.config import Config
from longstride.draft_worker.handshake import join_link
from longstride.draft_worker.loading import load_proposer
from longstride.draft_worker.metrics import DraftMetrics
from longstride.draft_worker.rounds import run_rounds
from longstride.draft_worker.weights import DraftWeights
from longstride.errors import SetupError
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.rpc.secret import signed
from longstride.v1 import worker_pb2_grpc
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import DescribeRequest, DraftReady, LinkMessage, Plan
from longstride.worker.device import choose_device
from longstride.worker.host import Host, in_background

log = logging.getLogger(__name__)


class DraftWorker(worker_pb2_grpc.DraftWorkerServicer):
    def __init__(self, host: Host) -> None:
        self.host = host
        self.replies: queue.SimpleQueue[DraftReady | None] = queue.SimpleQueue()

    def Draft(self, plans: Iterator[Plan], context: grpc.ServicerContext) -> Iterator[DraftReady]:
        self.host.receive(plans, context)
        context.add_callback(lambda: self.replies.put(None))
        yield from iter(self.replies.get, None)


def run(config: Config) -> None:
    host = Host(config)
    worker = DraftWorker(host)
    outbox: queue.SimpleQueue[LinkMessage | None] = queue.SimpleQueue()
    with (
        host.serving(
            config.draft_address,
            lambda server: worker_pb2_grpc.add_DraftWorkerServicer_to_server(worker, server),
        ),
        grpc.insecure_channel(config.target_address, CHANNEL_OPTIONS) as channel,
    ):
        # The target measures free memory before it answers, so nothing is allocated until then.
        target = signed(worker_pb2_grpc.TargetWorkerStub(channel), config)
        while not (replica := _describe(target)):
            pass
        device = choose_device(config.draft_device or config.device)
        messages = target.Link(iter(outbox.get, None))
        try:
            link, shared, link_id = join_link(config, device, messages, outbox.put)
        except grpc.RpcError as error:
            raise SetupError(f"cannot link to the target worker: {error.details()}") from error

        def unlink() -> None:
            link.release()
            host.stop()

        in_background(lambda: link.follow(messages), unlink)
        try:
            proposer = load_proposer(config, replica, device, shared)
            if proposer.draft:
                weights = DraftWeights(proposer, shared)
                weights.restore()
                host.updater.weights = weights
            proposer.warm_up()
            log.info("linked to the target by %s", link.name)
            plans = host.plans()
            rounded = proposer.draft and proposer.draft.aux_layers and proposer.draft.fp8_head
            copies = (link.name == "grpc" and shared) or config.speculative_token_map or rounded
            copied = replica.weights_fingerprint if copies else ""
            ready = DraftReady(link=link.name, link_id=link_id, weights_fingerprint=copied)
            worker.replies.put(ready)
            run_rounds(plans, proposer, link, DraftMetrics(proposer, outbox.put))
        finally:
            link.release()
        os._exit(0)  # An orderly exit could wait for a GPU whose other worker is gone.


def _describe(target: worker_pb2_grpc.TargetWorkerStub) -> Replica | None:
    """A target that fails to start reports its own cause, so the drafter just keeps asking."""
    try:
        return target.Describe(DescribeRequest(), wait_for_ready=True)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise SetupError(f"the target worker refused: {error.details()}") from error
        time.sleep(0.5)
        return None
