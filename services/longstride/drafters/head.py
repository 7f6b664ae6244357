"""What DFlash, DSpark and EAGLE heads have in common."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longstride.layers.linear import Linear
from longstride.models.config import ModelConfig
from longstride_kernels.gemm.linear import linear


class Borrowed(NamedTuple):
    """The target's tensors that a draft head uses as they are."""

    embedding: Tensor
    head: Tensor


def offsets_to_tokens(d2t: Tensor) -> Tensor:
    return torch.arange(len(d2t), device=d2t.device) + d2t


def is_copy(own: Tensor, theirs: Tensor) -> bool:
    """Float16 rounds the smallest values of a bfloat16 table, hence the tolerance."""
    if own.shape != theirs.shape:
        return False
    parts = zip(own.split(4096), theirs.split(4096), strict=True)  # Bounds the temporaries.
    return all(torch.allclose(ours.to(other), other, rtol=0, atol=1e-7) for ours, other in parts)


class DraftHead(nn.Module):
    """A small model that reads the target's hidden states at `aux_layers`.

    It borrows the target's embedding and head unless it has its own. A head of its own with
    `draft_vocab` rows covers part of the vocabulary: row i is token i + d2t[i].
    """

    borrowed: Borrowed
    d2t: Tensor | None
    rounded_head: Callable[[Tensor], Tensor] | None = None  # by an FP8 copy of `head_weight`

    def __init__(
        self, shape: ModelConfig, aux_layers: tuple[int, ...], own_embedding: bool, draft_vocab: int
    ) -> None:
        super().__init__()
        self.config, self.aux_layers = shape, aux_layers
        self.embed_tokens = Linear(shape.hidden, shape.vocab) if own_embedding else None
        self.lm_head = Linear(shape.hidden, draft_vocab) if draft_vocab else None
        offsets = torch.empty(draft_vocab, dtype=torch.int64)
        self.register_buffer("d2t", offsets if 0 < draft_vocab < shape.vocab else None)

    def borrow(self, borrowed: Borrowed) -> None:
        self.borrowed = borrowed
        if self.embed_tokens and is_copy(self.embed_tokens.weight, borrowed.embedding):
            self.embed_tokens = None
        if self.lm_head and is_copy(self.lm_head.weight, borrowed.head):
            self.lm_head = None

    def embed(self, tokens: Tensor) -> Tensor:
        table = self.embed_tokens.weight if self.embed_tokens else self.borrowed.embedding
        return F.embedding(tokens, table)

    @property
    def columns(self) -> int:
        """Of the logits."""
        return len(self.lm_head.weight) if self.lm_head else self.config.vocab

    @property
    def head_weight(self) -> Tensor:
        return self.lm_head.weight if self.lm_head else self.borrowed.head

    def head(self, x: Tensor) -> Tensor:
        return self.rounded_head(x) if self.rounded_head else linear(x, self.head_weight, None)

    def vocabulary(self) -> Tensor | None:
        """The token behind each column of the logits, unless that is the column's number."""
        return None if self.d2t is None else offsets_to_tokens(self.d2t).int()
