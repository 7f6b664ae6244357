"""The exchange: the fixed set of device tensors through which the two workers communicate.

Shapes: B entries in a batch (padded), N nodes in a tree (padded).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from longstride.v1.job_pb2 import Replica
from longstride.worker.device import zeros_int32
from longstride.worker.future_map import Round, entry_capacity, node_capacity
from longstride_kernels.tables import MAX_RUN, Accepted, Proposals


def view_accepted(buffer: Tensor) -> Accepted:
    """View a buffer [4 + MAX_RUN, B] as four vectors [B], followed by the tokens [B, MAX_RUN].

    The runs of a round lie in one buffer, so that one copy takes them to the host.
    """
    header, tokens = buffer[:4], buffer[4:]
    return Accepted(header[0], header[1], header[2], header[3], tokens.view(-1, MAX_RUN))


@dataclass(frozen=True)
class Exchange:
    """One round's trees, and what the target made of them. All but the hidden states are int32."""

    # Written by the draft worker:
    headers: Tensor  # [3, B] each tree's round number, root position and number of drafts
    nodes: Tensor  # [2, B, N] each node's token and parent
    # [B, MAX_RUN] the tokens that suffix matching expects, padded with -1. The target reports how
    # many were right, so that the scheduler can tell its gain from the draft model's.
    guesses: Tensor
    # Written by the target worker:
    accepted_buffer: Tensor  # [4 + MAX_RUN, B] the accepted runs; see `view_accepted`
    # [max_batch_tokens, num_aux_layers * hidden] the target's hidden states at the committed
    # positions, packed entry after entry
    aux_hidden: Tensor

    @classmethod
    def allocate(cls, replica: Replica, aux_hidden_size: int, device: torch.device) -> "Exchange":
        """`aux_hidden_size` is num_aux_layers * hidden: 0 if the drafter reads no hidden states."""
        max_entries, dtype = entry_capacity(replica), getattr(torch, replica.dtype)
        return cls(
            zeros_int32(device, 3, max_entries),
            zeros_int32(device, 2, max_entries, node_capacity(replica)),
            zeros_int32(device, max_entries, MAX_RUN) - 1,
            zeros_int32(device, 4 + MAX_RUN, max_entries),
            torch.zeros(replica.max_batch_tokens, aux_hidden_size, dtype=dtype, device=device),
        )

    @property
    def proposals(self) -> Proposals:
        return Proposals(*self.headers, *self.nodes)

    @property
    def accepted(self) -> Accepted:
        return view_accepted(self.accepted_buffer)

    def draft_slices(self, round: Round) -> list[Tensor]:
        """Return views of the parts that the draft worker writes in a round."""
        return [self.headers, *(table[: round.num_trees] for table in (*self.nodes, self.guesses))]

    def target_slices(self, round: Round) -> list[Tensor]:
        """Return views of the parts that the target worker writes in a round."""
        return [self.accepted_buffer, self.aux_hidden[: round.num_committed]]
