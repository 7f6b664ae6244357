"""RMSNorm, fused with the residual addition before it."""

from typing import cast

import torch
from torch import Tensor, nn

from longstride.layers.linear import LayerOutput, PendingGemm
from longstride_kernels.elementwise.norm import add_rms_norm
from longstride_kernels.gemm.linear import GemmInput, gemm, gemm_add_norm


class RMSNorm(nn.Module):
    """If it is `zero_centered`, it multiplies by 1 + weight in float32."""

    def __init__(self, width: int, eps: float, zero_centered: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.zero_centered = eps, zero_centered

    def forward(self, x: LayerOutput, residual: Tensor | None = None) -> Tensor:
        """Return RMSNorm(x + residual), [T, width]."""
        if isinstance(x, PendingGemm):
            x = gemm(*x, None, "split_k")
        return cast(Tensor, self.fused_add(x, residual, to_fp8=False)[0])

    def fused_add(
        self, x: LayerOutput, residual: Tensor | None, to_fp8: bool
    ) -> tuple[GemmInput, Tensor]:
        """Return (RMSNorm(x + residual), x + residual), both [T, width].

        Only a `Linear` can read the first, unless `x` is a plain GEMM output and `to_fp8` is off.
        """
        if isinstance(x, PendingGemm):
            assert residual is not None
            return gemm_add_norm(*x, residual, self.weight, self.eps, self.zero_centered)
        return add_rms_norm(x, residual, self.weight, self.eps, to_fp8, self.zero_centered)
