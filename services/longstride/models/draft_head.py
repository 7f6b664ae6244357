"""What DFlash, DSpark and EAGLE heads have in common."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longstride.models.layers import Linear
from longstride.models.shape import Shape


class Borrowed(NamedTuple):
    """The target's tensors that a draft head uses as they are."""

    embedding: Tensor
    head: Tensor


class DraftHead(nn.Module):
    """A small model that reads the target's hidden states at `taps`.

    It borrows the target's embedding and head unless it has its own. A head of its own with
    `draft_vocab` rows covers part of the vocabulary: row i is token i + d2t[i].
    """

    borrowed: Borrowed
    d2t: Tensor | None

    def __init__(
        self, shape: Shape, taps: tuple[int, ...], own_embedding: bool, draft_vocab: int
    ) -> None:
        super().__init__()
        self.shape, self.taps = shape, taps
        self.embed_tokens = Linear(shape.hidden, shape.vocab) if own_embedding else None
        self.lm_head = Linear(shape.hidden, draft_vocab) if draft_vocab else None
        offsets = torch.empty(draft_vocab, dtype=torch.int64)
        self.register_buffer("d2t", offsets if 0 < draft_vocab < shape.vocab else None)

    def borrow(self, borrowed: Borrowed) -> None:
        self.borrowed = borrowed
        if self.embed_tokens and torch.equal(self.embed_tokens.weight, borrowed.embedding):
            self.embed_tokens = None

    def embed(self, tokens: Tensor) -> Tensor:
        table = self.embed_tokens.weight if self.embed_tokens else self.borrowed.embedding
        return F.embedding(tokens, table)

    def head(self, x: Tensor) -> Tensor:
        return F.linear(x, self.lm_head.weight if self.lm_head else self.borrowed.head)

    def vocabulary(self) -> Tensor | None:
        """The token behind each column of the logits, unless that is the column's number."""
        if self.d2t is None:
            return None
        return (torch.arange(len(self.d2t), device=self.d2t.device) + self.d2t).int()
