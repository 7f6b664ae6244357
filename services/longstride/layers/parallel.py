"""The processes that share one model under tensor parallelism, and their collectives.

On a GPU a collective is only enqueued, so a CUDA graph can capture it. A lone rank does nothing.
"""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

# These overrule the user's: ranks share a host, and their sockets take data from anyone.
_LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_RAS_ENABLE": "0",
}
_TIMEOUT = timedelta(days=7)  # Above any --stall-seconds, which is what ends a stuck round.


@dataclass(frozen=True)
class TensorParallel:
    """This process's rank in the tensor-parallel group, and the size of that group."""

    rank: int = 0
    size: int = 1

    def join(self, rendezvous: int, device: torch.device) -> None:
        """Join the process group through `rendezvous`, a file that every rank keeps open."""
        os.environ.update(_LOOPBACK_ONLY)
        os.environ.pop("NCCL_COMM_ID", None)  # NCCL would listen there, whatever the interface.
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.FileStore(f"/proc/self/fd/{rendezvous}", self.size),
            rank=self.rank,
            world_size=self.size,
            timeout=_TIMEOUT,
            device_id=device if on_gpu else None,
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place. Every rank gets the same bits."""
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def broadcast(self, *tensors: Tensor) -> None:
        """Overwrite the other ranks' tensors with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, 0)

    def merge_nonzero(self, x: Tensor) -> Tensor:
        """Fill the zeros in each rank's `x` with what the others have there, bit for bit."""
        dist.all_reduce(x.view(torch.uint8), dist.ReduceOp.MAX)
        return x


NO_TP = TensorParallel()
