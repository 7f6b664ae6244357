"""A decoder's settings, layer by layer, in a form that is the same for every family."""

from dataclasses import dataclass

import torch

from longstride.layers.attention.base import AttentionConfig
from longstride.layers.mlp import MLPConfig
from longstride.layers.moe import MoEConfig
from longstride.weights.quantization.base import QuantizationConfig


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionConfig
    mlp: MLPConfig | MoEConfig


@dataclass(frozen=True)
class ModelConfig:
    """Describes the whole model. Under tensor parallelism each module takes its own share."""

    model_type: str  # the family
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # as config.json states it, even if no layer has such an MLP
    rms_norm_eps: float
    layers: tuple[LayerSpec, ...]
    tie_word_embeddings: bool
    max_positions: int
    dtype: torch.dtype | None  # of the checkpoint
    quantization: QuantizationConfig | None
    zero_centered_norms: bool = False  # whether norms multiply by 1 + weight

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def is_hybrid(self) -> bool:
        return any(layer.attention.is_recurrent for layer in self.layers)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, MoEConfig) for layer in self.layers)
