"""The gated MLP (SwiGLU). Tensor parallelism divides its intermediate features."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from longstride.layers.args import LayerArgs
from longstride.layers.forward_batch import ForwardBatch
from longstride.layers.linear import ColumnParallelLinear, RowParallelLinear
from longstride.weights.quantization.base import LinearMethod
from longstride.weights.sharding import split_features
from longstride_kernels.elementwise.combine import GemmOutput
from longstride_kernels.gemm.fp8 import Matrix

_GATE_UP = ("gate_proj", "up_proj")


@dataclass(frozen=True)
class MLPConfig:
    intermediate_size: int
    bias: bool = False

    def build(self, args: LayerArgs) -> "MLP":
        return MLP(self, args)


class GatedProjections(nn.Module):
    """The two matrices of an MLP, or with `num_experts` the two stacks of that many MLPs.

    `owners` are the checkpoint's names for these MLPs. One beyond `num_experts` is a shared expert.
    """

    def __init__(
        self,
        config: MLPConfig,
        args: LayerArgs,
        owners: Sequence[str] = ("mlp",),
        num_experts: int = 0,
    ) -> None:
        super().__init__()
        span = split_features(config.intermediate_size, args.group_size, args.tp.rank, args.tp.size)
        self.intermediate_size = len(span)  # on this rank
        gate_up_method, down_method = linear_methods(args, owners)
        has_shared_expert = 0 < num_experts < len(owners)
        stack = num_experts, has_shared_expert
        self.gate_up_proj = ColumnParallelLinear(
            args.hidden_size, dict.fromkeys(_GATE_UP, span), config.bias, gate_up_method, *stack
        )
        self.down_proj = RowParallelLinear(span, args.hidden_size, config.bias, down_method, *stack)


def linear_methods(
    args: LayerArgs, owners: Sequence[str]
) -> tuple[LinearMethod | None, LinearMethod | None]:
    """Return the methods of gate_up_proj and down_proj, for the MLPs `owners` in one stack."""
    return (
        args.linear_method(f"{owner}.{part}" for owner in owners for part in _GATE_UP),
        args.linear_method(f"{owner}.down_proj" for owner in owners),
    )


class MLP(GatedProjections):
    @property
    def takes_fp8_input(self) -> bool:
        return self.gate_up_proj.takes_fp8_input

    @property
    def activation_size(self) -> int:
        """An upper bound on the elements that a pass holds at once, for each token."""
        return 4 * self.intermediate_size  # Quantized inputs fit in what the fused gate saves.

    def forward(self, x: Matrix, batch: ForwardBatch) -> GemmOutput:
        """Return this rank's term of the output. Both are [T, hidden]."""
        return self.down_proj.forward_split_k(self.gate_up_proj(x, gated=True))
