"""Sets up a link, over the gRPC stream that the draft worker opens to the target worker.

1. The drafter sends Join, which says whether it wants CUDA IPC.
2. If it does, the target sends an IpcOffer: handles to its exchange, embedding and head. The
   drafter maps them and answers Linked, or fails to and sends a second Join, without CUDA IPC.
3. Without CUDA IPC, the target sends copies of its embedding and head instead.
4. The target sends Linked, with the id by which plans will name this link.

An offer is tested before it is used: the target writes a random challenge to the exchange, and the
drafter must read it there and write back its successor.
"""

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
from longstride.v1.worker_pb2 import IpcOffer, LinkMessage
from longstride.worker.device import choose_device
from longstride.worker.link.base import Link
from longstride.worker.link.cuda_ipc import DRAFTED, VERIFIED, CudaError, IpcLink, export_tensor
from longstride.worker.link.exchange import Exchange
from longstride.worker.link.grpc_link import GrpcLink


def resolve_link(config: Config) -> Config:
    """Return `config` with the grpc link selected if the target cannot share its memory.

    The target calls this before it sizes the KV pool, so that the memory plan leaves room for the
    drafter's copies of the embedding and head.
    """
    if not config.speculates or config.link == "grpc":
        return config
    return replace(config, link="grpc") if _why_no_ipc(choose_device(config.device)) else config


@functools.cache
def _why_no_ipc(device: torch.device) -> str:
    """Try CUDA IPC on `device`, and return why it fails, or "" if it works."""
    if device.type != "cuda":
        return "the target runs on a CPU"
    try:
        with torch.cuda.device(device), _create_counters_file() as counters:
            export_tensor(torch.ones(1, device=device))
            IpcLink(counters, VERIFIED, DRAFTED)
    except CudaError as error:
        return f"the driver refuses CUDA IPC here ({error})"
    except OSError as error:
        return f"the target cannot write to /dev/shm ({error.strerror})"
    return ""


def _create_counters_file() -> IO[bytes]:
    """Create one page of shared memory. Its path is removed when the file is closed."""
    file = tempfile.NamedTemporaryFile(buffering=0, dir="/dev/shm", prefix="longstride-")  # noqa: SIM115
    file.write(bytes(mmap.PAGESIZE))
    return file


def offer_link(
    exchange: Exchange,
    weights: dict[str, Tensor],
    messages: Iterator[LinkMessage],
    send: Callable[[LinkMessage], None],
) -> Generator[LinkMessage, None, Link]:
    """Run the target's side of the handshake: yield its replies, and return its end of the link.

    `weights` holds what the drafter uses of "embedding" and "head", each [V, hidden]. The caller
    sends the closing Linked.
    """
    if next(messages, LinkMessage()).join.cuda_ipc and (
        link := (yield from _offer_ipc(exchange, weights, messages))
    ):
        return link
    for name, tensor in weights.items():
        for part in tensor_parts(name, tensor):
            yield LinkMessage(weight=part)
    return GrpcLink(send)


def _offer_ipc(
    exchange: Exchange, weights: dict[str, Tensor], messages: Iterator[LinkMessage]
) -> Generator[LinkMessage, None, Link | None]:
    """Offer CUDA IPC. Return None if either worker cannot use it."""
    challenge = 1 + secrets.randbelow(2**30)
    probe = exchange.nodes[0, 0, 0]  # This is a root's token, which no round uses.
    shared = {name: tensor for name, tensor in (vars(exchange) | weights).items() if tensor.numel()}
    if reason := _why_no_ipc(probe.device):
        yield LinkMessage(offer=IpcOffer(error=reason))
        next(messages, None)  # Skip the drafter's second Join.
        return None
    with _create_counters_file() as counters:
        with torch.cuda.device(probe.device):
            probe.fill_(challenge).item()  # Reading the value back waits for the write.
            link = IpcLink(counters, VERIFIED, DRAFTED)
            tensors = {name: export_tensor(tensor) for name, tensor in shared.items()}
        offer = IpcOffer(tensors=tensors, counters_path=counters.name, challenge=challenge)
        yield LinkMessage(offer=offer)
        if not next(messages, LinkMessage()).HasField("linked"):
            return None
    if probe.item() != challenge + 1:
        raise CudaError("the draft worker's write to shared GPU memory did not arrive")
    return link
