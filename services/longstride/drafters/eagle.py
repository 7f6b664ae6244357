"""EAGLE heads. Row i takes token i + 1 and a feature of position i, and predicts token i + 2.

The feature is the target's, through `project`, or the head's own from the row before.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from longstride.drafters.head import Borrowed, DraftHead
from longstride.layers.linear import Linear
from longstride.models.config import ModelConfig
from longstride.models.layers import Context, Layer, Norm
from longstride_kernels.elementwise.combine import reduce_split_k


class Eagle(DraftHead):
    """EAGLE-1 and EAGLE-2, which differ only in their trees."""

    hot_tokens: Tensor | None = None  # if set, only these rows of the target's head are used

    def __init__(
        self, shape: ModelConfig, tap: int, bias: bool, fp8_group: int | None = None
    ) -> None:
        super().__init__(shape, (tap,), own_embedding=False, draft_vocab=0)
        self.fc = Linear(2 * shape.hidden, shape.hidden, bias, fp8_group)
        self.layers = nn.ModuleList(Layer(shape, index) for index in range(shape.layers))
        del self.layers[0].input_layernorm

    def borrow(self, borrowed: Borrowed) -> None:
        if self.hot_tokens is not None:
            self.hot_tokens = self.hot_tokens.to(borrowed.head.device, torch.int32)
            borrowed = borrowed._replace(head=borrowed.head[self.hot_tokens])
        super().borrow(borrowed)

    @property
    def columns(self) -> int:
        return super().columns if self.hot_tokens is None else len(self.hot_tokens)

    def vocabulary(self) -> Tensor | None:
        return self.hot_tokens

    def project(self, features: Tensor) -> Tensor:
        return features

    def forward(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        x = self.fc(torch.cat([self.embed(tokens), features], dim=-1))
        return _finish(self.layers, x, x, context)

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states)

    def next_features(self, states: Tensor) -> Tensor:
        return states


@dataclass(frozen=True)
class Eagle3Options:
    aux_layers: tuple[int, ...]
    target_hidden: int
    own_embedding: bool = False
    draft_vocab: int = 0
    has_fc: bool = True
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False  # the next row's feature is normalised


class _FusingLayer(Layer):
    """EAGLE-3's first layer, whose attention reads the token and the feature side by side."""

    def __init__(self, shape: ModelConfig) -> None:
        super().__init__(shape, 0, inputs=2 * shape.hidden)
        self.hidden_norm = Norm(shape.hidden, shape.eps)


class Eagle3(DraftHead):
    def __init__(
        self, shape: ModelConfig, options: Eagle3Options, fp8_group: int | None = None
    ) -> None:
        super().__init__(shape, options.aux_layers, options.own_embedding, options.draft_vocab)
        self.options = options
        aux_layers, width = len(options.aux_layers), options.target_hidden
        self.input_norm = Norm(aux_layers * width, shape.eps) if options.norm_before_fc else None
        self.fc_norm = nn.ModuleList(
            Norm(width, shape.eps) for _ in range(aux_layers * options.fc_norm)
        )
        self.fc = (
            Linear(aux_layers * width, shape.hidden, False, fp8_group) if options.has_fc else None
        )
        later = (Layer(shape, index) for index in range(1, shape.layers))
        self.layers = nn.ModuleList([_FusingLayer(shape), *later])
        self.norm = Norm(shape.hidden, shape.eps)

    def project(self, features: Tensor) -> Tensor:
        if self.input_norm:
            features = self.input_norm(features)
        if self.fc_norm:
            aux_layers = zip(self.fc_norm, features.chunk(len(self.fc_norm), dim=-1), strict=True)
            features = torch.cat([norm(tap) for norm, tap in aux_layers], dim=-1)
        return self.fc(features) if self.fc else features

    def forward(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        first = cast(_FusingLayer, self.layers[0])
        normed = first.hidden_norm(features)
        both = torch.cat([first.input_layernorm(self.embed(tokens)), normed], dim=-1)
        residual = normed if self.options.norm_before_residual else features
        return _finish(self.layers, both, residual, context)

    def logits(self, states: Tensor) -> Tensor:
        return self.head(self.norm(states))

    def next_features(self, states: Tensor) -> Tensor:
        return self.norm(states) if self.options.norm_output else states


def _finish(layers: nn.ModuleList, normed: Tensor, residual: Tensor, context: Context) -> Tensor:
    """Run the layers from just after the first one's input norm."""
    first, *later = layers
    x, residual = cast(Layer, first).after_norm(normed, residual, context)
    for layer in later:
        x, residual, _ = layer(x, residual, context)
    return reduce_split_k(x) + residual
