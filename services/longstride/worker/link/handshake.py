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
import logging
import mmap
import secrets
import tempfile
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import IO

import torch
from torch import Tensor, nn

from longstride.config import Config
from longstride.errors import SetupError
from longstride.rpc.tensors import join_parts, tensor_parts
from longstride.v1.worker_pb2 import IpcOffer, Join, Linked, LinkMessage
from longstride.worker.device import choose_device
from longstride.worker.link.base import Link
from longstride.worker.link.cuda_ipc import (
    DRAFTED,
    VERIFIED,
    CudaError,
    IpcLink,
    export_tensor,
    import_tensors,
)
from longstride.worker.link.exchange import Exchange
from longstride.worker.link.grpc_link import GrpcLink

log = logging.getLogger(__name__)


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


def join_link(
    config: Config,
    device: torch.device,
    messages: Iterator[LinkMessage],
    send: Callable[[LinkMessage], None],
) -> tuple[Link, dict[str, Tensor], int]:
    """Run the drafter's side of the handshake. Return (link, the target's tensors, link id).

    The tensors include what the drafter uses of "embedding" and "head", each [V, hidden]. With CUDA
    IPC they are mapped rather than copied, and the exchange's fields are among them.
    """
    if config.link == "cuda-ipc" or (config.link == "auto" and device.type == "cuda"):
        send(LinkMessage(join=Join(cuda_ipc=True)))
        offer = next(messages).offer
        try:
            link, mapped = _map_offer(offer, device)
        except (CudaError, OSError) as error:
            _check_grpc_fallback(config, device, offer, error)
        else:
            send(LinkMessage(linked=Linked()))
            return link, mapped, next(messages).linked.id
    send(LinkMessage(join=Join()))
    parts = []
    while (message := next(messages)).HasField("weight"):
        parts.append(message.weight)
    tensors: dict[str, Tensor] = {  # Only parameters are prepacked on a CPU.
        name: nn.Parameter(tensor.to(device), requires_grad=False)
        for name, tensor in join_parts(iter(parts)).items()
    }
    return GrpcLink(send), tensors, message.linked.id


def _check_grpc_fallback(
    config: Config, device: torch.device, offer: IpcOffer, error: CudaError | OSError
) -> None:
    """Warn that CUDA IPC failed, or raise if the grpc link cannot take its place.

    A target that was able to offer its weights has left no room on its GPU for copies of them.
    """
    cause = f"the workers cannot share GPU memory: {error}"
    if not offer.error:
        cause += "; for that they need one GPU, one container and one /dev/shm"
    same_gpu = device.index == int(config.device.partition(":")[2] or 0)
    if config.link == "cuda-ipc" or (same_gpu and "embedding" in offer.tensors):
        raise SetupError(
            f"{cause}. --link grpc is slower, but needs no sharing and plans room for the "
            "drafter's copy of the embedding and head"
        ) from error
    log.warning("%s. Using the slower grpc link", cause)


def _map_offer(offer: IpcOffer, device: torch.device) -> tuple[Link, dict[str, Tensor]]:
    """Map the offered tensors and counters, and answer the target's challenge."""
    if offer.error or device.type != "cuda":
        raise CudaError(offer.error or "the drafter runs on a CPU")
    torch.zeros(1, device=device)  # Creates the context that the driver's calls need.
    tensors = import_tensors(offer.tensors)
    probe = tensors["nodes"][0, 0, 0]
    if probe.device != device:
        raise CudaError(f"the target runs on {probe.device} and the drafter on {device}")
    if probe.item() != offer.challenge:
        raise CudaError("the mapped memory does not hold what the target wrote")
    with open(offer.counters_path, "r+b") as counters:
        link = IpcLink(counters, DRAFTED, VERIFIED)
    probe.add_(1).item()  # Reading the value back waits for the write.
    return link, tensors
