"""A weight matrix, or a stack of them for experts, in the model's type or in FP8."""

import torch
from torch import Tensor, nn
from triton import cdiv

from longstride_kernels.elementwise.combine import GemmOutput
from longstride_kernels.gemm.fp8 import Fp8Tensor, Matrix, quantize_activations
from longstride_kernels.gemm.linear import Form, gemm, linear
from longstride_kernels.moe.experts import expert_linear
from longstride_kernels.moe.route import Routes


class Linear(nn.Module):
    """Also serves as an embedding table. `parts` lists the checkpoint's matrices, if several.

    With `fp8_group`, which is `Fp8Tensor.group`, the weight holds bytes and has scales.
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
        return (
            self.weight if scales is None else Fp8Tensor(self.weight, scales, self.fp8_group or 0)
        )

    @property
    def rounds(self) -> bool:
        """Whether its inputs are rounded to FP8, which the norm before it can do for free."""
        return self.scales is not None and self.scales.is_cuda

    def forward(self, x: Matrix, gated: bool = False, routes: Routes | None = None) -> Tensor:
        """A stack of experts needs `routes`, and returns a row for each pair."""
        if routes:
            return expert_linear(self.inputs(x), self.matrix, routes, gated)
        return linear(self.inputs(x), self.matrix, self.bias, gated)

    def in_parts(self, x: Matrix, form: Form = "parts") -> GemmOutput:
        return gemm(self.inputs(x), self.matrix, self.bias, form)

    def inputs(self, x: Matrix) -> Matrix:
        return quantize_activations(x) if self.scales is not None and isinstance(x, Tensor) else x
