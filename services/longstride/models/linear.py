"""A weight matrix, or a stack of them for experts, in the model's type or in FP8."""

import torch
from torch import Tensor, nn
from triton import cdiv

from longstride_kernels.experts import expert_linear
from longstride_kernels.fp8 import Matrix, Scaled, narrow
from longstride_kernels.fp8_linear import fp8_linear
from longstride_kernels.linear import linear
from longstride_kernels.route import Routes


class Linear(nn.Module):
    """Also serves as an embedding table. `parts` lists the checkpoint's matrices, if several.

    With `fp8_group`, which is `Scaled.group`, the weight holds bytes and has scales.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int | dict[str, int],
        bias: bool = False,
        fp8_group: int | None = None,
        experts: int = 0,
    ) -> None:
        super().__init__()
        self.parts = outputs if isinstance(outputs, dict) else {}
        self.fp8_group, self.experts = fp8_group, experts
        lines = sum(outputs.values()) if isinstance(outputs, dict) else outputs
        stack = [experts] if experts else []
        self.scales: nn.Parameter | None = None
        if fp8_group is None:
            self.weight = nn.Parameter(torch.empty(*stack, lines, inputs))
        else:
            self.weight = nn.Parameter(torch.empty(*stack, lines, inputs, dtype=torch.uint8), False)
            # A tile reads one group's scales at a time, so those lie together.
            groups = cdiv(inputs, fp8_group or inputs)
            self.scales = nn.Parameter(torch.empty(*stack, groups, lines).mT, False)
        self.bias = nn.Parameter(torch.empty(lines)) if bias else None

    @property
    def matrix(self) -> Matrix:
        scales = self.scales
        return self.weight if scales is None else Scaled(self.weight, scales, self.fp8_group or 0)

    def forward(self, x: Tensor, gated: bool = False, routes: Routes | None = None) -> Tensor:
        """A stack of experts needs `routes`, and returns a row for each pair."""
        matrix = self.matrix
        inputs = narrow(x) if isinstance(matrix, Scaled) else x
        if routes:
            return expert_linear(inputs, matrix, routes, x.dtype, gated)
        if isinstance(matrix, Scaled):
            return fp8_linear(inputs, matrix, self.bias, x.dtype, gated)
        return linear(x, matrix, self.bias, gated)
