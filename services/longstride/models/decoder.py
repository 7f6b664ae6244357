"""The causal language model. A family subclasses it, and overrides what differs."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longstride.layers.forward_batch import ForwardBatch
from longstride.layers.linear import Linear
from longstride.layers.norm import RMSNorm
from longstride.layers.parallel import NO_TP, TensorParallel
from longstride.models.base import DecoderLayer, Model
from longstride.models.config import ModelConfig
from longstride.weights.checkpoint import LM_HEAD
from longstride_kernels.gemm.linear import linear


class Decoder(Model, abc.ABC):
    """One rank's shard. Rank 0 alone holds the embedding and the head, which drafters share."""

    model_type: ClassVar[str]  # as in config.json
    layer_class: ClassVar[type[DecoderLayer]] = DecoderLayer

    @classmethod
    @abc.abstractmethod
    def read_config(cls, settings: dict[str, Any], name: str) -> ModelConfig:
        """Read a config.json. A SetupError names the setting at fault and the model's `name`."""

    def __init__(self, config: ModelConfig, tp: TensorParallel = NO_TP) -> None:
        super().__init__(config, tp)
        hidden, vocab = config.hidden_size, 0 if tp.rank else config.vocab_size
        self.embed_tokens = Linear(hidden, vocab)
        self.layers = nn.ModuleList(
            self.layer_class(spec, self.layer_args(i)) for i, spec in enumerate(config.layers)
        )
        self.norm = RMSNorm(hidden, config.rms_norm_eps, config.zero_centered_norms)
        self.lm_head = None if config.tie_word_embeddings else Linear(hidden, vocab)

    @property
    def head(self) -> Tensor:
        """The output matrix [V, hidden], which may be the embedding."""
        return (self.lm_head or self.embed_tokens).weight

    def tied_weights(self) -> dict[str, Tensor]:
        return {} if self.lm_head else {LM_HEAD: self.head}

    def embed(self, tokens: Tensor) -> Tensor:
        """Turn `tokens` [T] into the first layer's input [T, hidden]."""
        return F.embedding(tokens, self.embed_tokens.weight)

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, aux_layers: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the final hidden states, after the norm, and those that enter `aux_layers`.

        `tokens` is [T], and all states are [T, hidden]. One past the last layer, the states that
        enter are the final ones.
        """
        if self.tp.rank:
            x = self.head.new_empty(*tokens.shape, self.config.hidden_size)
        else:
            x = self.embed(tokens)
        self.tp.broadcast(x)
        residual, aux = None, {}
        for index, layer in enumerate(self.layers):
            x, residual, layer_input = layer(x, residual, batch)
            if index in aux_layers:
                aux[index] = layer_input
        final = aux[len(self.layers)] = self.norm(x, residual)
        return final, [aux[index] for index in aux_layers]

    def compute_logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """Turn final states [L, hidden] into logits [L, V], written to `out` if it is given."""
        if out is None:
            out = F.linear(hidden, self.head)
        elif hidden.is_cuda and hidden.dtype != out.dtype:  # This never rounds to 16 bits.
            torch.mm(hidden, self.head.T, out_dtype=out.dtype, out=out)
        else:
            out.copy_(linear(hidden, self.head, None))
        return self.scale_logits(out)

    def scale_logits(self, logits: Tensor) -> Tensor:
        """Apply the family's scale or cap, if it has one, to `logits` [..., V] in place."""
        return logits
