"""What the modules of one decoder layer are built with, besides their own configs."""

from collections.abc import Iterable
from dataclasses import dataclass

from longstride.layers.norm import RMSNorm
from longstride.layers.parallel import TensorParallel
from longstride.weights.quantization.base import LinearMethod, QuantizationConfig


@dataclass(frozen=True)
class LayerArgs:
    index: int
    prefix: str  # the layer's name in the checkpoint, such as "model.layers.0."
    hidden_size: int
    rms_norm_eps: float
    quantization: QuantizationConfig | None
    tp: TensorParallel
    zero_centered_norms: bool = False  # whether norms multiply by 1 + weight

    @property
    def group_size(self) -> int:
        """The input features that share a quantization scale, or 0."""
        return self.quantization.group_size if self.quantization else 0

    def linear_method(self, modules: Iterable[str]) -> LinearMethod | None:
        """The method for a Linear that fuses these modules, or None unless all are quantized."""
        names = (self.prefix + module for module in modules)
        if self.quantization and self.quantization.covers(names):
            return self.quantization.linear_method
        return None

    def norm(self, width: int | None = None) -> RMSNorm:
        """Make one of the layer's norms, by default over the hidden size."""
        return RMSNorm(width or self.hidden_size, self.rms_norm_eps, self.zero_centered_norms)
