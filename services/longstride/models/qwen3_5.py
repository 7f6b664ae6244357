"""Qwen3.5, 3.6 and 3.8, served as text: Gated DeltaNet layers between gated attention layers."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from longstride.errors import SetupError
from longstride.layers.attention.base import AttentionConfig
from longstride.layers.attention.gqa import GQAConfig
from longstride.layers.rotary import RopeConfig
from longstride.models.config import ModelConfig
from longstride.models.llama import Llama
from longstride.settings_file import text_settings
from longstride.weights.settings import StrictSettings, validate

_LANGUAGE_MODEL = "language_model."  # the wrapper's name for the decoder


class _Settings(StrictSettings):
    """The settings whose types transformers does not check."""

    text_config: dict[str, Any] | None = None
    full_attention_interval: PositiveInt = 4
    attn_output_gate: bool = True


class Qwen35(Llama):
    """The multimodal wrapper and its language model, saved alone, are one family."""

    model_type = "qwen3_5"
    text_model_type = "qwen3_5_text"  # transformers' name for the language model
    followed_settings = ("partial_rotary_factor",)

    @classmethod
    def read_config(cls, settings: dict[str, Any], name: str) -> ModelConfig:
        settings = text_settings(settings) | {"model_type": cls.text_model_type}
        validate(_Settings, settings, name)
        config = super().read_config(settings, name)
        if not any(isinstance(layer.attention, GQAConfig) for layer in config.layers):
            raise SetupError(
                f"{name} needs a full_attention layer, in layer_types or by full_attention_interval"
            )
        if quantization := config.quantization:
            quantization = replace(quantization, wrapper_prefix=f"model.{_LANGUAGE_MODEL}")
        return replace(config, zero_centered_norms=True, quantization=quantization)

    @classmethod
    def read_attention(cls, hf_config: Any, layer: int, rope: RopeConfig) -> AttentionConfig:
        attention = super().read_attention(hf_config, layer, rope)
        if not isinstance(attention, GQAConfig):
            return attention
        gated = getattr(hf_config, "attn_output_gate", True)
        return replace(attention, qk_norm=True, output_gate=gated)

    @classmethod
    def rename_tensor(cls, name: str) -> str | None:
        """Skip the vision encoder, and the MTP head, which the draft worker loads."""
        name = name.removeprefix(_LANGUAGE_MODEL)
        return None if name.startswith(("visual.", "mtp.")) else name
