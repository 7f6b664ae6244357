"""The draft worker's side of setting up a link."""

import logging
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from longstride.config import Config
from longstride.errors import SetupError
from longstride.rpc.tensors import join_parts
from longstride.v1.worker_pb2 import IpcOffer, Join, Linked, LinkMessage
from longstride.worker.link.base import Link
from longstride.worker.link.cuda_ipc import DRAFTED, VERIFIED, CudaError, IpcLink, import_tensors
from longstride.worker.link.grpc_link import GrpcLink

log = logging.getLogger(__name__)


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
