"""SmolLM3: Llama, except that some layers have no RoPE (NoPE)."""

from dataclasses import replace
from typing import Any

from longstride.errors import SetupError
from longstride.layers.attention.gqa import GQAConfig
from longstride.layers.rotary import RopeConfig
from longstride.models.config import ModelConfig
from longstride.models.llama import Llama


class SmolLM3(Llama):
    model_type = "smollm3"

    @classmethod
    def read_config(cls, settings: dict[str, Any], name: str) -> ModelConfig:
        # transformers checks the types, but would fail on a short list without naming it.
        listed, layers = settings.get("no_rope_layers"), settings.get("num_hidden_layers")
        if isinstance(listed, list) and isinstance(layers, int) and len(listed) < layers:
            raise SetupError(f"{name} needs an entry for each layer in no_rope_layers")
        return super().read_config(settings, name)

    @classmethod
    def read_attention(cls, hf_config: Any, layer: int, rope: RopeConfig) -> GQAConfig:
        attention = super().read_attention(hf_config, layer, rope)
        has_rope = hf_config.no_rope_layers[layer]  # Despite its name, a 1 there means RoPE.
        return attention if has_rope else replace(attention, rope=None)
