"""The tensors that pass between the two workers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longstride.v1.job_pb2 import Replica
from longstride.worker.device import ints
from longstride.worker.future_map import Round, entry_capacity, node_capacity
from longstride_kernels.tables import MAX_RUN, Accepted, Proposals


def view_accepted(flat: Tensor) -> Accepted:
    """Runs lie in one buffer, so that one copy takes them to the host."""
    header, tokens = flat[:4], flat[4:]
    return Accepted(header[0], header[1], header[2], header[3], tokens.view(-1, MAX_RUN))


@dataclass(frozen=True)
class Exchange:
    headers: Tensor  # [3, E]
    nodes: Tensor  # [2, E, N]
    guesses: Tensor  # [E, MAX_RUN]: what suffix matching expects, so that it gets its credit
    results: Tensor  # [4 + MAX_RUN, E]
    hidden: Tensor  # [rows, taps * H]: the target's states at the committed positions

    @classmethod
    def allocate(cls, replica: Replica, features: int, device: torch.device) -> "Exchange":
        entries, dtype = entry_capacity(replica), getattr(torch, replica.dtype)
        return cls(
            ints(device, 3, entries),
            ints(device, 2, entries, node_capacity(replica)),
            ints(device, entries, MAX_RUN) - 1,
            ints(device, 4 + MAX_RUN, entries),
            torch.zeros(replica.max_batch_tokens, features, dtype=dtype, device=device),
        )

    @property
    def proposals(self) -> Proposals:
        return Proposals(*self.headers, *self.nodes)

    @property
    def accepted(self) -> Accepted:
        return view_accepted(self.results)

    def drafted(self, round: Round) -> list[Tensor]:
        """What the draft worker writes in a round."""
        return [self.headers, *(table[: round.num_trees] for table in (*self.nodes, self.guesses))]

    def verified(self, round: Round) -> list[Tensor]:
        """What the target worker writes in a round."""
        return [self.results, self.hidden[: round.num_committed]]
