"""Qwen3-Next: Qwen3.5-MoE with no wrapper, and DeltaNet's projections grouped by key head."""

from dataclasses import replace
from typing import Any

from longstride.layers.attention.base import AttentionConfig
from longstride.layers.attention.gated_delta_net import GatedDeltaNetConfig
from longstride.layers.rotary import RopeConfig
from longstride.models.qwen3_5_moe import Qwen35Moe


class Qwen3Next(Qwen35Moe):
    model_type = text_model_type = "qwen3_next"

    @classmethod
    def read_attention(cls, hf_config: Any, layer: int, rope: RopeConfig) -> AttentionConfig:
        attention = super().read_attention(hf_config, layer, rope)
        if isinstance(attention, GatedDeltaNetConfig):
            return replace(attention, grouped_by_key_head=True)
        return attention
