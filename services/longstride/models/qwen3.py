"""Qwen3: Llama with an RMSNorm on each head of Q and K."""

from dataclasses import replace
from typing import Any

from longstride.layers.attention.gqa import GQAConfig
from longstride.layers.rotary import RopeConfig
from longstride.models.llama import Llama


class Qwen3(Llama):
    model_type = "qwen3"

    @classmethod
    def read_attention(cls, hf_config: Any, layer: int, rope: RopeConfig) -> GQAConfig:
        return replace(super().read_attention(hf_config, layer, rope), qk_norm=True)
