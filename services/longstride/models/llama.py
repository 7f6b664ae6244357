"""Llama 2 and 3. The other families differ from it in a few settings, and subclass it."""

from typing import Any

from longstride.layers.attention import ATTENTION_KINDS
from longstride.layers.mlp import MLPConfig
from longstride.layers.moe import MoEConfig
from longstride.layers.rotary import RopeConfig
from longstride.models.config import LayerSpec, ModelConfig
from longstride.models.decoder import Decoder
from longstride.models.hf_config import naming_config_errors, parse_config
from longstride.weights.quantization import read_quantization


class Llama(Decoder):
    model_type = "llama"
    default_layer_type = "full_attention"  # where the config has no `layer_types`
    followed_settings: tuple[str, ...] = ()  # of those that `parse_config` would refuse

    @classmethod
    def read_config(cls, settings: dict[str, Any], name: str) -> ModelConfig:
        quantization = read_quantization(settings, name)
        hf_config, rope, max_positions = parse_config(settings, name, cls.followed_settings)
        with naming_config_errors(name):
            layers = tuple(
                LayerSpec(cls.read_attention(hf_config, i, rope), cls.read_mlp(hf_config, i))
                for i in range(hf_config.num_hidden_layers)
            )
        return ModelConfig(
            model_type=cls.model_type,
            vocab_size=hf_config.vocab_size,
            hidden_size=hf_config.hidden_size,
            intermediate_size=hf_config.intermediate_size,
            rms_norm_eps=hf_config.rms_norm_eps,
            layers=layers,
            tie_word_embeddings=hf_config.tie_word_embeddings,
            max_positions=max_positions,
            dtype=hf_config.dtype,
            quantization=quantization,
        )

    @classmethod
    def read_attention(cls, hf_config: Any, layer: int, rope: RopeConfig) -> Any:
        """Return a layer's AttentionConfig, or raise ValueError naming the setting at fault.

        Its class depends on the layer's type. A family may change its fields with `replace`.
        """
        layer_types = getattr(hf_config, "layer_types", None)
        layer_type = layer_types[layer] if layer_types else cls.default_layer_type
        if layer_type not in ATTENTION_KINDS:
            raise ValueError(f"layer type {layer_type!r} is not supported")
        return ATTENTION_KINDS[layer_type](hf_config, rope)

    @classmethod
    def read_mlp(cls, hf_config: Any, layer: int) -> MLPConfig | MoEConfig:
        """Return a layer's MLP settings, or raise ValueError naming the setting at fault."""
        if hf_config.hidden_act != "silu":
            raise ValueError(f"hidden_act is {hf_config.hidden_act!r}; only silu is supported")
        return MLPConfig(hf_config.intermediate_size, bool(getattr(hf_config, "mlp_bias", False)))
