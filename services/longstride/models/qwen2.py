"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from dataclasses import replace
from typing import Any

from longstride.layers.attention.gqa import GQAConfig
from longstride.layers.rotary import RopeConfig
from longstride.models.llama import Llama


class Qwen2(Llama):
    model_type = "qwen2"

    @classmethod
    def read_attention(cls, hf_config: Any, layer: int, rope: RopeConfig) -> GQAConfig:
        return replace(super().read_attention(hf_config, layer, rope), qkv_bias=True)
