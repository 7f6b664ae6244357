"""Reads the quantization_config of compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, PositiveInt

from longstride.weights.quantization.base import MATCH_ALL, UnsupportedScheme, any_of
from longstride.weights.quantization.fp8 import Fp8Config
from longstride.weights.settings import validate


class _Arguments(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None

    def require_fp8(self, what: str) -> None:
        if (self.type, self.num_bits, self.symmetric) != ("float", 8, True):
            asymmetric = "" if self.symmetric else "asymmetric "
            raise UnsupportedScheme(f"{asymmetric}{self.type}{self.num_bits} {what}")


class _Group(BaseModel):
    targets: list[str]
    weights: _Arguments | None
    input_activations: _Arguments | None = None
    format: str | None = None


class _Settings(BaseModel):
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_config(section: dict[str, Any], name: str) -> Fp8Config | None:
    """Return None if no weights are quantized, but only the KV cache or other activations."""
    settings = validate(_Settings, section, name, "quantization_config")
    if (sparse := (settings.sparsity_config or {}).get("format", "dense")) != "dense":
        raise UnsupportedScheme(f"the format {sparse}")
    if settings.transform_config:
        raise UnsupportedScheme("transforms")
    blocks, targets = set(), []
    for group in (settings.config_groups or {}).values():
        if not group.weights:
            continue
        group.weights.require_fp8("weights")
        if group.input_activations:
            group.input_activations.require_fp8("activations")
        if (layout := group.format or settings.format) not in (
            "float-quantized",
            "naive-quantized",
        ):
            raise UnsupportedScheme(f"the format {layout}")
        if group.weights.strategy not in (None, "tensor", "channel", "block"):
            raise UnsupportedScheme(f"the strategy {group.weights.strategy}")
        if group.weights.block_structure:
            blocks.add(group.weights.block_structure)
        targets += group.targets
    if len(blocks) > 1:
        raise UnsupportedScheme("several block sizes")
    if not targets:
        return None
    return Fp8Config(
        block=blocks.pop() if blocks else None,
        targets=_pattern(targets),
        ignored=_pattern(settings.ignore or ()),
    )


def _pattern(names: Iterable[str]) -> str:
    """compressed-tensors names a class, a module, or after `re:` a regular expression."""

    def one(name: str) -> str:
        if name == "Linear":
            return MATCH_ALL
        return name.removeprefix("re:") if name.startswith("re:") else re.escape(name) + "$"

    return any_of(map(one, sorted(names)))
