"""RMSNorm, fused with the residual addition before it."""

from typing import cast

import torch
from torch import Tensor, nn

from longstride_kernels.elementwise.combine import GemmOutput
from longstride_kernels.elementwise.norm import add_rms_norm
from longstride_kernels.gemm.fp8 import Matrix


class RMSNorm(nn.Module):
    """If it is `zero_centered`, it multiplies by 1 + weight in float32."""

    def __init__(self, width: int, eps: float, zero_centered: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.zero_centered = eps, zero_centered

    def forward(self, x: GemmOutput, residual: Tensor | None = None) -> Tensor:
        """Return RMSNorm(x + residual), [T, width]."""
        return cast(Tensor, self.fused_add(x, residual, to_fp8=False)[0])

    def fused_add(
        self, x: GemmOutput, residual: Tensor | None, to_fp8: bool
    ) -> tuple[Matrix, Tensor]:
        """Return (RMSNorm(x + residual), x + residual), both [T, width]."""
        return add_rms_norm(x, residual, self.weight, self.eps, to_fp8, self.zero_centered)
