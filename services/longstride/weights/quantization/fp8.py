"""FP8 (E4M3) weights, with a scale for the whole tensor, for each channel or for each block."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor
from triton import cdiv

from longstride.errors import SetupError
from longstride.weights.quantization.base import (
    QuantizationConfig,
    QuantizedWeight,
    UnsupportedScheme,
    Weight,
    any_of,
    dense,
)
from longstride.weights.settings import validate
from longstride_kernels.gemm.fp8 import (
    E4M3,
    Fp8Tensor,
    Matrix,
    dequantize,
    quantize,
    quantize_activations,
)

_SCALE = "_scale"  # follows the name of an FP8 weight
_GROUP_SIZES = (32, 64, 128)
_CHUNK_ELEMENTS = 2**23  # quantized at a time, since that takes a few copies in float32


@dataclass(frozen=True)
class Fp8Weight(QuantizedWeight):
    """Every layout of scales is held as one scale for each output feature and group of inputs.

    That lets matrices with different scales be fused, as Q, K and V are.
    """

    scheme = "FP8"
    values: Tensor  # [..., out_features, in_features] uint8, the bits of E4M3 numbers
    scales: Tensor  # [..., out_features, groups] float32
    group_size: int = 0  # 0 is one group of all the input features

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"weight": self.values, "scales": self.scales}

    @property
    def takes_fp8_input(self) -> bool:  # type: ignore[override]
        return self.values.is_cuda

    def with_tensors(self, tensors: Mapping[str, Any]) -> Self:
        return type(self)(tensors["weight"], tensors["scales"], self.group_size)

    def __getitem__(self, index: int | slice) -> Self:
        return self.map(lambda tensor: tensor[index])

    def columns(self, span: range) -> Self:
        scales, size = self.scales, self.group_size
        if size:
            scales = scales[:, span.start // size : cdiv(span.stop, size)]
        return replace(self, values=self.values[:, span.start : span.stop], scales=scales)

    def dequantize(self) -> Tensor:
        return dequantize(Fp8Tensor(self.values, self.scales, self.group_size))

    def copy_(self, source: Weight) -> None:
        step = cdiv(_CHUNK_ELEMENTS, self.shape[1:].numel())
        for start in range(0, self.shape[0], step):
            rows = slice(start, start + step)
            chunk = source[rows]
            if isinstance(chunk, Fp8Weight) and chunk.group_size in (0, self.group_size):
                values, scales = chunk.values, chunk.scales
            else:
                values, scales, *_ = quantize(dense(chunk).to(self.values.device), self.group_size)
            self.values[rows].copy_(values)
            self.scales[rows].copy_(scales)

    def operands(self, x: Matrix) -> tuple[Matrix, Matrix]:
        x = quantize_activations(x) if isinstance(x, Tensor) else x
        return x, Fp8Tensor(self.values, self.scales, self.group_size)

    def empty(self, shape: tuple[int, ...]) -> "Fp8Weight":
        return empty_fp8(shape, self.group_size)


def empty_fp8(shape: tuple[int, ...], group_size: int = 0) -> Fp8Weight:
    """The LinearMethod of FP8. By default it has one scale for each output feature."""
    *stack, out_features, in_features = shape
    groups = cdiv(in_features, group_size or in_features)
    # A tile reads one group's scales at a time, so those lie together.
    scales = torch.empty(*stack, groups, out_features, dtype=torch.float32).mT
    return Fp8Weight(torch.empty(shape, dtype=torch.uint8), scales, group_size)


@dataclass(frozen=True, kw_only=True)
class Fp8Config(QuantizationConfig):
    scheme = "FP8"
    block: tuple[int, int] | None = None  # the outputs and inputs under one of the stored scales

    def __post_init__(self) -> None:
        if self.block and self.group_size not in _GROUP_SIZES:
            raise UnsupportedScheme(f"blocks of {self.group_size} columns")
        super().__post_init__()

    @property
    def group_size(self) -> int:
        return self.block[1] if self.block else 0

    def linear_method(self, shape: tuple[int, ...]) -> Fp8Weight:
        return empty_fp8(shape, self.group_size)

    def standardize(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for key, stack in tensors.items():
            fused = key.endswith(".experts.gate_up_proj") and stack.dim() == 3
            if fused and self.block and stack.shape[1] // 2 % self.block[0]:
                raise SetupError(f"{key} has blocks of scales that straddle its two halves")
        return {
            key.replace("_scale_inv", _SCALE): tensor  # Despite its name, it multiplies too.
            for key, tensor in tensors.items()
            if not key.endswith("weight_zero_point") or tensor.float().any()
        }

    def stored_names(self, key: str, tensors: Mapping[str, Tensor]) -> set[str]:
        is_fp8 = key.endswith(".weight") and key in tensors and tensors[key].dtype == E4M3
        return {key, key + _SCALE} if is_fp8 else set()

    def mismatch(self, key: str, tensors: Mapping[str, Tensor], shape: torch.Size) -> str:
        values, scales = tensors[key], tensors[key + _SCALE]
        if values.shape != shape:
            return f"has shape {list(values.shape)}, but {list(shape)} is needed"
        if not self._scale_block(values, scales):
            return f"does not fit its scales: {list(scales.shape)} of {scales.dtype}"
        return ""

    def read(self, key: str, tensors: Mapping[str, Tensor]) -> Fp8Weight:
        values, scales = tensors[key], tensors[key + _SCALE]
        block = self._scale_block(values, scales)
        assert block
        by_block = scales.float().reshape(cdiv(len(values), block[0]), -1)
        by_channel = by_block.repeat_interleave(block[0], 0)[: len(values)]
        return Fp8Weight(values.view(torch.uint8), by_channel, block[1])

    def _scale_block(self, values: Tensor, scales: Tensor) -> tuple[int, int] | None:
        """The outputs and inputs (0 is all) under each scale, or None if the two do not fit."""
        if values.dim() != 2 or not scales.is_floating_point():
            return None
        out_features = len(values)
        if scales.shape in ((out_features,), (out_features, 1)):
            return 1, 0
        if self.block and scales.shape == tuple(map(cdiv, values.shape, self.block)):
            return self.block
        return (out_features, 0) if scales.numel() == 1 else None


class _Settings(BaseModel):
    """Qwen's and transformers' quantization_config, and without a block size AutoFP8's."""

    fmt: str | None = None
    expert_dtype: str | None = None
    store_dtype: str | None = None
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def read_config(section: dict[str, Any], name: str) -> Fp8Config:
    """Read a quantization_config whose `quant_method` is fp8."""
    settings = validate(_Settings, section, name, "quantization_config")
    for dtype in settings.fmt, settings.expert_dtype, settings.store_dtype:
        if dtype not in (None, "fp8", "e4m3"):
            raise UnsupportedScheme(f"{dtype} weights")
    modules = sorted({*(settings.modules_to_not_convert or ()), *(settings.ignored_layers or ())})
    # transformers takes a name as a pattern for whole leading modules, or as a plain suffix.
    # Full names need no search for a suffix, which would take seconds over a large MoE model.
    leading = any_of(modules)
    suffixes = any_of(re.escape(module) for module in modules if not module.startswith("model."))
    ignored = rf"{leading}(?:(?<=\.)|\.|$)|.*{suffixes}$"
    return Fp8Config(block=settings.weight_block_size, ignored=ignored)
