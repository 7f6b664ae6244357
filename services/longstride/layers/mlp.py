"""The gated MLP (SwiGLU). Tensor parallelism divides its intermediate features."""

from dataclasses import dataclass

from torch import nn

from longstride.layers.args import LayerArgs
from longstride.layers.forward_batch import ForwardBatch
from longstride.layers.linear import ColumnParallelLinear, RowParallelLinear
from longstride.weights.sharding import split_features
from longstride_kernels.elementwise.combine import GemmOutput
from longstride_kernels.gemm.fp8 import Matrix


@dataclass(frozen=True)
class MLPConfig:
    intermediate_size: int
    bias: bool = False

    def build(self, args: LayerArgs) -> "MLP":
        return MLP(self, args)


class GatedProjections(nn.Module):
    """The two matrices of an MLP, or with `num_experts` the two stacks of that many MLPs."""

    def __init__(self, config: MLPConfig, args: LayerArgs, num_experts: int = 0) -> None:
        super().__init__()
        span = split_features(config.intermediate_size, args.group_size, args.tp.rank, args.tp.size)
        self.intermediate_size = len(span)  # on this rank
        owners = [f"mlp.experts.{expert}" for expert in range(num_experts)] or ["mlp"]
        parts = {"gate_proj": span, "up_proj": span}
        method = args.linear_method(f"{owner}.{part}" for owner in owners for part in parts)
        self.gate_up_proj = ColumnParallelLinear(
            args.hidden_size, parts, config.bias, method, num_experts
        )
        method = args.linear_method(f"{owner}.down_proj" for owner in owners)
        self.down_proj = RowParallelLinear(span, args.hidden_size, config.bias, method, num_experts)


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
