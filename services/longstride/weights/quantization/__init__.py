"""The quantization schemes, registered under the `quant_method` that names each in config.json."""

import logging
import re
from collections.abc import Callable
from typing import Any

from longstride.errors import SetupError
from longstride.weights.quantization import compressed_tensors, fp8
from longstride.weights.quantization.base import QuantizationConfig, UnsupportedScheme

log = logging.getLogger(__name__)

# Each reads a quantization_config, and is also given the model's name for its errors.
QUANT_METHODS: dict[str, Callable[[dict[str, Any], str], QuantizationConfig | None]] = {
    "fp8": fp8.read_config,
    "compressed-tensors": compressed_tensors.read_config,
}


def read_quantization(settings: dict[str, Any], name: str) -> QuantizationConfig | None:
    """Read a whole config.json. Return None if no weights are quantized."""
    section = settings.get("quantization_config") or settings.get("compression_config")
    if not section:
        return None
    method = section.get("quant_method") if isinstance(section, dict) else None
    refusal = "which is not supported; only FP8 as fp8 or compressed-tensors is"
    if not isinstance(method, str) or method not in QUANT_METHODS:
        raise SetupError(f"{name} is quantized ({method or 'somehow'}), {refusal}")
    if section.get("kv_cache_scheme") or section.get("kv_cache_quant_algo"):
        log.info("%s asks for a quantized KV cache; it is kept in --dtype instead", name)
    try:
        return QUANT_METHODS[method](section, name)
    except UnsupportedScheme as scheme:
        raise SetupError(f"{name} is quantized ({method} with {scheme}), {refusal}") from None
    except re.error as error:
        raise SetupError(f"{name} has a bad pattern in quantization_config: {error.msg}") from error
