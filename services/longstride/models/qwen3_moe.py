"""Qwen3-MoE: Qwen3 with experts in place of some or all of its MLPs."""

from typing import Any

from longstride.layers.mlp import MLPConfig
from longstride.layers.moe import MoEConfig
from longstride.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    default_layer_type = "sliding_attention"

    @classmethod
    def read_mlp(cls, hf_config: Any, layer: int) -> MLPConfig | MoEConfig:
        dense = super().read_mlp(hf_config, layer)
        if not (experts := hf_config.num_experts):
            return dense
        top_k, step = hf_config.num_experts_per_tok, hf_config.decoder_sparse_step
        if not 1 <= top_k <= min(experts, 64) or experts > 1024:
            raise ValueError(
                "num_experts_per_tok must be from 1 to 64, of at most 1024 num_experts"
            )
        if step < 1 or not 1 <= hf_config.moe_intermediate_size <= 2**20:
            raise ValueError("decoder_sparse_step or moe_intermediate_size is out of range")
        if (layer + 1) % step or layer in hf_config.mlp_only_layers:
            return dense
        return MoEConfig(experts, top_k, hf_config.moe_intermediate_size, hf_config.norm_topk_prob)
