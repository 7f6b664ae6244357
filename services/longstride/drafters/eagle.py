"""EAGLE and EAGLE-2, which differ only in their trees.

Position i takes token i + 1 and a hidden state of position i, and predicts token i + 2. That state
is the target's final one, or for a draft token the head's own output at its parent.
"""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from longstride.drafters.autoregressive import AutoregressiveDrafter
from longstride.drafters.base import TargetTables
from longstride.drafters.checkpoint import DraftCheckpoint
from longstride.drafters.head import DraftHead, HeadDrafter
from longstride.layers.forward_batch import ForwardBatch
from longstride.layers.linear import Linear
from longstride.models.base import DecoderLayer
from longstride.models.config import ModelConfig
from longstride.models.vocabularies import read_token_map
from longstride.weights.quantization.base import LinearMethod
from longstride.weights.settings import StrictSettings
from longstride_kernels.elementwise.combine import reduce_split_k


class EagleSettings(StrictSettings):
    bias: bool = True


class EagleModel(DraftHead):
    def __init__(
        self, config: ModelConfig, aux_layer: int, bias: bool, method: LinearMethod | None
    ) -> None:
        super().__init__(config, (aux_layer,))
        self.fc = Linear(2 * config.hidden_size, config.hidden_size, bias, method)
        self.layers = nn.ModuleList(
            DecoderLayer(spec, self.layer_args(i)) for i, spec in enumerate(config.layers)
        )
        del self.layers[0].input_layernorm

    def forward(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.fc(torch.cat([self.embed(tokens), hidden], dim=-1))
        return run_layers_normed(self.layers, x, x, batch)


class Eagle(HeadDrafter, AutoregressiveDrafter):
    method = "eagle"
    takes_token_map = True
    token_shift = 1

    @classmethod
    def detect(cls, checkpoint: DraftCheckpoint) -> bool:
        """The first EAGLE heads call themselves plain Llamas, so only `fc` tells them apart."""
        return checkpoint.has("fc.weight") or "eagle" in checkpoint.architecture

    def build(self, model_config: ModelConfig) -> DraftHead:
        if location := self.config.speculative_token_map:  # Only these tokens are drafted.
            self._token_map = read_token_map(location, self.target.vocab_size).int()
        with torch.device("meta"):
            return self.build_head(model_config)

    def build_head(self, model_config: ModelConfig) -> DraftHead:
        bias = self.checkpoint.mentions("fc.bias", self.checkpoint.validate(EagleSettings).bias)
        return EagleModel(model_config, self.target.num_layers, bias, self.linear_method)

    @property
    def vocab_size(self) -> int:
        return super().vocab_size if self._token_map is None else len(self._token_map)

    def share(self, tables: TargetTables) -> None:
        super().share(tables)
        self._target_head = tables.lm_head
        if self._token_map is not None:
            self._token_map = self._token_map.to(tables.lm_head.device)
            self.model.share(tables._replace(lm_head=tables.lm_head[self._token_map]))

    def refresh(self) -> None:
        if self._token_map is not None:
            self.lm_head_weight.copy_(self._target_head[self._token_map])
        super().refresh()

    def forward(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self.model(tokens, hidden, batch)

    def compute_logits(self, states: Tensor) -> Tensor:
        return self.model.apply_lm_head(states)


def run_layers_normed(
    layers: Iterable[nn.Module], normed: Tensor, residual: Tensor, batch: ForwardBatch
) -> Tensor:
    """Run the layers from just after the first one's input norm, and return [T, hidden]."""
    first, *later = layers
    x, residual = cast(DecoderLayer, first).forward_normed(normed, residual, batch)
    for layer in later:
        x, residual, _ = layer(x, residual, batch)
    return reduce_split_k(x) + residual
