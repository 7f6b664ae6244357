"""What a quantization scheme implements: a QuantizationConfig and a QuantizedWeight.

The loader, tensor parallelism, weight updates and fingerprints handle a scheme's weights only
through these two classes.
"""

import abc
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from longstride_kernels.gemm.fp8 import Matrix

MATCH_ALL, MATCH_NONE = "", "(?!)"  # as regular expressions


class UnsupportedScheme(Exception):
    """Holds the part of a quantization_config that cannot be served, such as "int4 weights"."""


class QuantizedWeight(abc.ABC):
    """A quantized matrix [out_features, in_features], or a stack of them for experts.

    A subclass is a dataclass. Indexing and `columns` return views, as they do for a tensor.
    """

    scheme: ClassVar[str]  # for messages, and for files that outlast the process
    takes_fp8_input = False  # whether the norm before the product should write FP8

    @property
    @abc.abstractmethod
    def shape(self) -> torch.Size:
        """The shape of the matrix that it stands for."""

    @property
    @abc.abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Its storage by parameter name. The first is called `weight`."""

    @abc.abstractmethod
    def with_tensors(self, tensors: Mapping[str, Any]) -> Self:
        """Return the same format over other storage."""

    @abc.abstractmethod
    def __getitem__(self, index: int | slice) -> Self:
        """Index the first dimension: the output features, or the matrices of a stack."""

    @abc.abstractmethod
    def columns(self, span: range) -> Self:
        """Select input features. `span` starts at a multiple of the config's `group_size`."""

    @abc.abstractmethod
    def dequantize(self) -> Tensor:
        """Return the matrix in float32."""

    @abc.abstractmethod
    def copy_(self, source: "Weight") -> None:
        """Overwrite it in place, quantizing `source` unless that already has this format."""

    @abc.abstractmethod
    def operands(self, x: Matrix) -> tuple[Matrix, Matrix]:
        """Return `x` [T, in_features] and this weight as the GEMM kernels take them."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...]) -> "QuantizedWeight":
        """Allocate a weight of this format with another shape, on torch's default device."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return the same format over `function` of each of its tensors."""
        return self.with_tensors({name: function(each) for name, each in self.tensors.items()})


Weight = Tensor | QuantizedWeight
# Allocates a Linear's quantized weight, given its shape.
LinearMethod = Callable[[tuple[int, ...]], QuantizedWeight]


def dense(weight: Weight) -> Tensor:
    """Dequantize a quantized weight, and return a plain tensor as it is."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def storage(weight: Weight) -> dict[str, Tensor]:
    """Return the tensors that hold a weight, by parameter name."""
    return {"weight": weight} if isinstance(weight, Tensor) else weight.tensors


def copy_weight(target: Weight, source: Weight) -> None:
    """Copy in place, quantizing or dequantizing as `target` needs."""
    if isinstance(target, Tensor):
        target.copy_(dense(source))
    else:
        target.copy_(source)


def to_plain_data(weight: Weight) -> Tensor | dict[str, Any]:
    """Return what `torch.save` can write and `weights_only` loading can read."""
    return weight if isinstance(weight, Tensor) else {"scheme": weight.scheme} | vars(weight)


def from_plain_data(data: Tensor | dict[str, Any]) -> Weight:
    """Reverse `to_plain_data`."""
    if isinstance(data, Tensor):
        return data
    classes: dict[str, Any] = {each.scheme: each for each in QuantizedWeight.__subclasses__()}
    return classes[data["scheme"]](**{key: each for key, each in data.items() if key != "scheme"})


def any_of(patterns: Iterable[str]) -> str:
    """Join regular expressions into one that matches whatever any of them matches."""
    return f"(?:{'|'.join([*patterns] or [MATCH_NONE])})"


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig(abc.ABC):
    """Says which of a checkpoint's matrices are quantized, and reads them.

    In its methods, `key` is the name that a matrix would have unquantized, ending in `.weight`.
    """

    scheme: ClassVar[str]  # for messages
    targets: str = MATCH_ALL  # matches the start of the names of quantized modules,
    ignored: str = MATCH_NONE  # unless this does
    on_load: bool = False  # whether a matrix that is stored in 16 bits is quantized as it is read
    wrapper_prefix: str = "model."  # what the patterns may have in place of a leading "model."

    def __post_init__(self) -> None:
        self.covers([])  # A bad pattern raises re.error now.

    def covers(self, modules: Iterable[str]) -> bool:
        """Whether all of these modules, which are fused into one Linear, are quantized."""
        targets, ignored = re.compile(self.targets), re.compile(self.ignored)
        return all(
            any(map(targets.match, names)) and not any(map(ignored.match, names))
            for names in map(self._spellings, modules)
        )

    def _spellings(self, module: str) -> set[str]:
        inner = module.removeprefix("model.")
        return {module} if inner == module else {module, self.wrapper_prefix + inner}

    @property
    @abc.abstractmethod
    def group_size(self) -> int:
        """The input features that share a scale, and so a rank. 0 if a scale covers them all."""

    @abc.abstractmethod
    def linear_method(self, shape: tuple[int, ...]) -> QuantizedWeight:
        """Allocate a weight in the format that this checkpoint is served in."""

    @abc.abstractmethod
    def standardize(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give each tensor one spelling, and drop those that change nothing."""

    @abc.abstractmethod
    def stored_names(self, key: str, tensors: Mapping[str, Tensor]) -> set[str]:
        """The tensors that must hold this matrix. Empty if it is not stored quantized."""

    @abc.abstractmethod
    def mismatch(self, key: str, tensors: Mapping[str, Tensor], shape: torch.Size) -> str:
        """Say why the `stored_names` do not make a matrix of `shape`. Empty if they do."""

    @abc.abstractmethod
    def read(self, key: str, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
        """Read a matrix that is stored quantized, and have no mismatch."""
