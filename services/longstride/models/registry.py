"""The model families, registered by `model_type`, and the way from a folder to a model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from longstride.errors import SetupError
from longstride.hub import locate
from longstride.layers.parallel import NO_TP, TensorParallel
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder
from longstride.models.llama import Llama
from longstride.models.mistral import Mistral
from longstride.models.qwen2 import Qwen2
from longstride.models.qwen3 import Qwen3
from longstride.models.qwen3_5 import Qwen35
from longstride.models.qwen3_5_moe import Qwen35Moe
from longstride.models.qwen3_moe import Qwen3Moe
from longstride.models.qwen3_next import Qwen3Next
from longstride.models.smollm3 import SmolLM3
from longstride.settings_file import read_config
from longstride.weights.checkpoint import EMBEDDING, LM_HEAD
from longstride.weights.quantization.fp8 import Fp8Config

log = logging.getLogger(__name__)

FAMILIES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_next": Qwen3Next,
    "smollm3": SmolLM3,
}


def read_model_config(settings: dict[str, Any], name: str) -> ModelConfig:
    """Have the family that a config.json names read it. Errors call the model `name`."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise SetupError(f"{name} has model_type {model_type!r}; supported: {', '.join(FAMILIES)}")
    return FAMILIES[model_type].read_config(settings, name)


def open_model_config(
    model: str, revision: str | None, name: str, hf_overrides: str | None = None
) -> ModelConfig:
    """Read the config of `model`, a folder or a name on the Hub."""
    folder, adapter = locate(model, revision), "adapter_model.*"
    # transformers would apply an adapter. A config that a merge has left behind is harmless.
    if (folder / "adapter_config.json").exists():
        for file in locate(model, revision, [adapter]).glob(adapter):
            raise SetupError(
                f"{name} has {file.name}, but LoRA is not supported; "
                "merge the adapter into the weights, and serve a folder without that file"
            )
    return read_model_config(read_config(folder, hf_overrides), name)


def with_stored_head(config: ModelConfig, tensors: Mapping[str, Tensor] | None) -> ModelConfig:
    """As in transformers, a head that differs from the embedding overrules tie_word_embeddings."""
    rename = FAMILIES[config.model_type].rename_tensor
    stored = {rename(name): tensor for name, tensor in (tensors or {}).items()}
    head, embedding = stored.get(LM_HEAD), stored.get(EMBEDDING)
    if not config.tie_word_embeddings or head is None or embedding is None:
        return config
    if head.to(embedding).equal(embedding):
        return config
    log.info("tie_word_embeddings is passed over, since the checkpoint has a head of its own")
    return replace(config, tie_word_embeddings=False)


def with_fp8_on_load(config: ModelConfig) -> ModelConfig:
    """Have 16-bit layers quantized as they load. A quantized checkpoint is served as it is."""
    return config if config.quantization else replace(config, quantization=Fp8Config(on_load=True))


def build_model(config: ModelConfig, tp: TensorParallel = NO_TP) -> Decoder:
    """Build one rank's shard on the meta device. `load_weights` then fills it."""
    with torch.device("meta"):
        return FAMILIES[config.model_type](config, tp)
