"""Which matrices are FP8, as a checkpoint's quantization_config says, and how they are scaled."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, PositiveInt

from longstride.errors import SetupError
from longstride.weights.settings import validate

log = logging.getLogger(__name__)

_EVERYTHING, _NOTHING = "", "(?!)"  # as regular expressions
_BLOCK_WIDTHS = (32, 64, 128)


@dataclass(frozen=True)
class Quantization:
    block: tuple[int, int] | None = None  # lines and columns under one of the checkpoint's scales
    targets: str = _EVERYTHING  # matches the start of the names of FP8 modules,
    ignored: str = _NOTHING  # unless this does
    on_load: bool = False  # a 16-bit matrix is rounded as it is read

    def group(self, modules: Iterable[str]) -> int | None:
        """For modules that are fused: the columns under a scale (0 is all), or None for 16 bits."""
        targets, ignored = re.compile(self.targets), re.compile(self.ignored)
        if all(targets.match(module) and not ignored.match(module) for module in modules):
            return self.block[1] if self.block else 0
        return None


class _Unsupported(Exception):
    """Holds the name of a scheme."""


class _Fp8(BaseModel):
    """Qwen's and transformers' layout, and without a block size AutoFP8's."""

    fmt: str | None = None
    expert_dtype: str | None = None
    store_dtype: str | None = None
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    def read(self) -> Quantization:
        for kind in self.fmt, self.expert_dtype, self.store_dtype:
            if kind not in (None, "fp8", "e4m3"):
                raise _Unsupported(f"{kind} weights")
        names = sorted({*(self.modules_to_not_convert or ()), *(self.ignored_layers or ())})
        # transformers takes a name as a pattern for whole leading modules, or as a plain suffix.
        # Full names need no search for a suffix, which would take seconds over a large mixture.
        leading = _either(names)
        suffixes = _either(re.escape(name) for name in names if not name.startswith("model."))
        return Quantization(
            self.weight_block_size, ignored=rf"{leading}(?:(?<=\.)|\.|$)|.*{suffixes}$"
        )


class _Numbers(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None

    def check(self, what: str) -> None:
        if (self.type, self.num_bits, self.symmetric) != ("float", 8, True):
            skew = "" if self.symmetric else "asymmetric "
            raise _Unsupported(f"{skew}{self.type}{self.num_bits} {what}")


class _Scheme(BaseModel):
    targets: list[str]
    weights: _Numbers | None
    input_activations: _Numbers | None = None
    format: str | None = None


class _CompressedTensors(BaseModel):
    format: str | None = None
    config_groups: dict[str, _Scheme] | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def read(self) -> Quantization | None:
        """None if no weights are quantised, but only the KV cache or other activations."""
        if (sparse := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise _Unsupported(f"the format {sparse}")
        if self.transform_config:
            raise _Unsupported("transforms")
        blocks, targets = set(), []
        for scheme in (self.config_groups or {}).values():
            if not scheme.weights:
                continue
            scheme.weights.check("weights")
            if scheme.input_activations:
                scheme.input_activations.check("activations")
            if (layout := scheme.format or self.format) not in (
                "float-quantized",
                "naive-quantized",
            ):
                raise _Unsupported(f"the format {layout}")
            if scheme.weights.strategy not in (None, "tensor", "channel", "block"):
                raise _Unsupported(f"the strategy {scheme.weights.strategy}")
            if scheme.weights.block_structure:
                blocks.add(scheme.weights.block_structure)
            targets += scheme.targets
        if len(blocks) > 1:
            raise _Unsupported("several block sizes")
        if not targets:
            return None
        block = blocks.pop() if blocks else None
        return Quantization(block, _modules(targets), _modules(self.ignore or ()))


def _modules(names: Iterable[str]) -> str:
    """compressed-tensors names a class, a module, or after `re:` a pattern."""

    def pattern(name: str) -> str:
        if name == "Linear":
            return _EVERYTHING
        return name.removeprefix("re:") if name.startswith("re:") else re.escape(name) + "$"

    return _either(map(pattern, sorted(names)))


def _either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join([*patterns] or [_NOTHING])})"


def read_quantization(settings: dict[str, Any], name: str) -> Quantization | None:
    """From a whole config.json. Errors call the model `name`."""
    section = settings.get("quantization_config") or settings.get("compression_config")
    if not section:
        return None
    method = section.get("quant_method") if isinstance(section, dict) else None
    refusal = "which is not supported; only FP8 as fp8 or compressed-tensors is"
    if method not in ("fp8", "compressed-tensors"):
        raise SetupError(f"{name} is quantised ({method or 'somehow'}), {refusal}")
    if section.get("kv_cache_scheme") or section.get("kv_cache_quant_algo"):
        log.info("%s asks for a quantised KV cache; it is kept in --dtype instead", name)
    layout: type[_Fp8 | _CompressedTensors] = _Fp8 if method == "fp8" else _CompressedTensors
    try:
        if not (found := validate(layout, section, name, "quantization_config").read()):
            return None
        if found.block and found.block[1] not in _BLOCK_WIDTHS:
            raise _Unsupported(f"blocks of {found.block[1]} columns")
        found.group([])  # Compiles the patterns.
    except _Unsupported as scheme:
        raise SetupError(f"{name} is quantised ({method} with {scheme}), {refusal}") from None
    except re.error as error:
        raise SetupError(f"{name} has a bad pattern in quantization_config: {error.msg}") from error
    return found
