"""DFlash predicts a block of positions in one pass. DSpark adds a bias from the previous token."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longstride.drafters.head import DraftHead
from longstride.layers.linear import Linear
from longstride.models.config import ModelConfig
from longstride.models.layers import Context, Layer, Norm


@dataclass(frozen=True)
class DFlashOptions:
    aux_layers: tuple[int, ...]
    target_hidden: int
    block: int  # rows in a pass, the root's included
    mask_token: int
    causal: tuple[bool, ...]  # for each layer
    root_predicts: bool = False  # row j predicts depth j + 1; otherwise depth j
    draft_vocab: int = 0
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_cap: float = 0
    markov_rank: int = 0
    shared_window: bool = False  # every row's sliding window ends just before the root


class MarkovHead(nn.Module):
    def __init__(self, vocab: int, draft_vocab: int, rank: int, fp8_group: int | None) -> None:
        super().__init__()
        self.markov_w1 = Linear(rank, vocab)
        self.markov_w2 = Linear(rank, draft_vocab, fp8_group=fp8_group)

    def forward(self, previous: Tensor) -> Tensor:
        """What the token before a position adds to its logits."""
        return self.markov_w2(F.embedding(previous, self.markov_w1.weight))


class DFlash(DraftHead):
    def __init__(
        self, shape: ModelConfig, options: DFlashOptions, fp8_group: int | None = None
    ) -> None:
        super().__init__(
            shape, options.aux_layers, own_embedding=False, draft_vocab=options.draft_vocab
        )
        self.options = options
        self.fc = Linear(
            len(options.aux_layers) * options.target_hidden, shape.hidden, False, fp8_group
        )
        self.hidden_norm = Norm(shape.hidden, shape.eps)
        self.layers = nn.ModuleList(
            Layer(shape, index, causal=causal) for index, causal in enumerate(options.causal)
        )
        self.norm = Norm(shape.hidden, shape.eps)
        rank = options.markov_rank
        self.markov_head = MarkovHead(shape.vocab, self.columns, rank, fp8_group) if rank else None

    @property
    def depth(self) -> int:
        """The positions after the root that one pass predicts."""
        return self.options.block - (not self.options.root_predicts)

    def extend(self, features: Tensor, context: Context) -> None:
        """Turn the target's states into every layer's keys and values."""
        summary = self.hidden_norm(self.fc(features))
        for layer in self.layers:
            cast(Layer, layer).self_attn.remember(summary, context)

    def block_tokens(self, roots: Tensor) -> Tensor:
        """[..., block]: each root, then masks."""
        return F.pad(roots[..., None], (0, self.options.block - 1), value=self.options.mask_token)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        """From whole blocks of rows, the states of those that predict: [blocks, depth, H]."""
        x, residual = self.embed(tokens), None
        if self.options.embedding_scale != 1:
            x = x * self.options.embedding_scale
        for layer in self.layers:
            x, residual, _ = layer(x, residual, context)
        states = self.norm(x, residual)
        return states.view(-1, self.options.block, self.config.hidden)[:, -self.depth :]

    def logits(self, states: Tensor) -> Tensor:
        logits = self.head(states.contiguous())
        if self.options.logit_scale != 1:
            logits = logits * self.options.logit_scale
        cap = self.options.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits
