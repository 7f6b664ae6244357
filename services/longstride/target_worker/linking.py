"""The target's side of setting up a link."""

import mmap
import secrets
import tempfile
from collections.abc import Callable, Generator, Iterator

import torch
from torch import Tensor

from longstride.target_worker.verifier import Verifier
from longstride.v1.worker_pb2 import IpcOffer, LinkMessage
from longstride.worker.cuda_ipc import DRAFTED, VERIFIED, CudaError, IpcLink, export_tensor
from longstride.worker.link import GrpcLink, Link, tensor_parts


def offer_link(
    verifier: Verifier, messages: Iterator[LinkMessage], send: Callable[[LinkMessage], None]
) -> Generator[LinkMessage, None, Link]:
    """Answer a draft worker's Join, up to but not including the closing Linked."""
    model = verifier.model
    lent: dict[str, Tensor] = {}
    if verifier.taps:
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
    # The file is removed once both workers have mapped it.
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="longstride-") as counters:
        try:
            if not probe.is_cuda:
                raise CudaError("the target runs on a CPU")
            with torch.cuda.device(probe.device):
                probe.fill_(challenge).item()
                counters.truncate(mmap.PAGESIZE)
                link = IpcLink(counters, VERIFIED, DRAFTED)
                tensors = {name: export_tensor(tensor) for name, tensor in shared.items()}
            offer = IpcOffer(tensors=tensors, counters_path=counters.name, challenge=challenge)
        except CudaError as error:
            offer = IpcOffer(error=str(error))
        yield LinkMessage(offer=offer)
        if not next(messages, LinkMessage()).HasField("linked"):
            return None
    if probe.item() != challenge + 1:
        raise CudaError("the draft worker's write to shared GPU memory did not arrive")
    return link
