"""The target's side of setting up a link."""

import functools
import mmap
import secrets
import tempfile
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import IO

import torch
from torch import Tensor

from longstride.config import Config
from longstride.rpc.tensors import tensor_parts
from longstride.target_worker.verifier import Verifier
from longstride.v1.worker_pb2 import IpcOffer, LinkMessage
from longstride.worker.device import choose_device
from longstride.worker.link.base import Link
from longstride.worker.link.cuda_ipc import DRAFTED, VERIFIED, CudaError, IpcLink, export_tensor
from longstride.worker.link.grpc_link import GrpcLink


def plan_link(config: Config) -> Config:
    """Settles on the grpc link if the target cannot share memory, before the KV pool is sized.

    That link's copies of the embedding and head are then part of the memory plan.
    """
    if not config.speculates or config.link == "grpc":
        return config
    return replace(config, link="grpc") if _obstacle(choose_device(config.device)) else config


@functools.cache
def _obstacle(device: torch.device) -> str:
    """Why this process cannot share memory on `device`, if a trial fails."""
    if device.type != "cuda":
        return "the target runs on a CPU"
    try:
        with torch.cuda.device(device), _counters_file() as counters:
            export_tensor(torch.ones(1, device=device))
            IpcLink(counters, VERIFIED, DRAFTED)
    except CudaError as error:
        return f"the driver refuses CUDA IPC here ({error})"
    except OSError as error:
        return f"the target cannot write to /dev/shm ({error.strerror})"
    return ""


def _counters_file() -> IO[bytes]:
    """One page of shared memory, whose name goes when the file is closed."""
    file = tempfile.NamedTemporaryFile(buffering=0, dir="/dev/shm", prefix="longstride-")  # noqa: SIM115
    file.write(bytes(mmap.PAGESIZE))
    return file


def offer_link(
    verifier: Verifier, messages: Iterator[LinkMessage], send: Callable[[LinkMessage], None]
) -> Generator[LinkMessage, None, Link]:
    """Answer a draft worker's Join, up to but not including the closing Linked."""
    model = verifier.model
    lent: dict[str, Tensor] = {}
    if verifier.aux_layers:
        lent["embedding"] = model.embed_tokens.weight
        if model.lm_head:
            lent["head"] = model.head
    if next(messages, LinkMessage()).join.cuda_ipc and (
        link := (yield from _offer_ipc(verifier, lent, messages))
    ):
        return link
    for name, tensor in lent.items():
        for part in tensor_parts(name, tensor):
            yield LinkMessage(weight=part)
    return GrpcLink(send)


def _offer_ipc(
    verifier: Verifier, lent: dict[str, Tensor], messages: Iterator[LinkMessage]
) -> Generator[LinkMessage, None, Link | None]:
    exchange, challenge = verifier.exchange, 1 + secrets.randbelow(2**30)
    probe = exchange.nodes[0, 0, 0]  # A root's token, which no round uses.
    shared = {name: tensor for name, tensor in (vars(exchange) | lent).items() if tensor.numel()}
    if obstacle := _obstacle(probe.device):
        yield LinkMessage(offer=IpcOffer(error=obstacle))
        next(messages, None)  # The second Join.
        return None
    with _counters_file() as counters:
        with torch.cuda.device(probe.device):
            probe.fill_(challenge).item()
            link = IpcLink(counters, VERIFIED, DRAFTED)
            tensors = {name: export_tensor(tensor) for name, tensor in shared.items()}
        offer = IpcOffer(tensors=tensors, counters_path=counters.name, challenge=challenge)
        yield LinkMessage(offer=offer)
        if not next(messages, LinkMessage()).HasField("linked"):
            return None
    if probe.item() != challenge + 1:
        raise CudaError("the draft worker's write to shared GPU memory did not arrive")
    return link
