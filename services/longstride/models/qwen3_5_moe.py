"""Qwen3.5-MoE: Qwen3.5 with Qwen3-MoE's experts, and a shared expert beside them."""

from dataclasses import replace
from typing import Any

from longstride.layers.mlp import MLPConfig
from longstride.layers.moe import MoEConfig
from longstride.models.config import ModelConfig
from longstride.models.qwen3_5 import Qwen35
from longstride.models.qwen3_moe import Qwen3Moe
from longstride.settings_file import text_settings
from longstride.weights.settings import StrictSettings, validate


class _ExpertSettings(StrictSettings):
    """Qwen3-MoE's settings that this family may leave out."""

    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool = True


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe"
    text_model_type = "qwen3_5_moe_text"

    @classmethod
    def read_config(cls, settings: dict[str, Any], name: str) -> ModelConfig:
        settings = validate(_ExpertSettings, text_settings(settings), name).model_dump()
        settings["mlp_only_layers"] = settings["mlp_only_layers"] or []
        # No layer has a dense MLP, but a draft head that is trained for this model needs a width.
        if isinstance(hidden_size := settings.get("hidden_size"), int):
            settings.setdefault("intermediate_size", 3 * hidden_size)
        return super().read_config(settings, name)

    @classmethod
    def read_mlp(cls, hf_config: Any, layer: int) -> MLPConfig | MoEConfig:
        mlp, shared = Qwen3Moe.read_mlp(hf_config, layer), hf_config.shared_expert_intermediate_size
        if not 0 <= shared <= 2**20:
            raise ValueError("shared_expert_intermediate_size is out of range")
        return replace(mlp, shared_intermediate_size=shared) if isinstance(mlp, MoEConfig) else mlp
