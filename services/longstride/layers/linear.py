"""Weight matrices, and stacks of them for experts: plain or quantized, whole or sharded."""

import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from longstride.weights.quantization.base import LinearMethod, QuantizedWeight, Weight
from longstride.weights.sharding import Shard
from longstride_kernels.elementwise.combine import GemmOutput
from longstride_kernels.gemm.fp8 import Matrix, index_matrix
from longstride_kernels.gemm.linear import Epilogue, gemm, linear
from longstride_kernels.moe.experts import expert_linear
from longstride_kernels.moe.route import Routes


class Linear(nn.Module):
    """A weight [out_features, in_features] that every rank holds whole, or an embedding table.

    Where several of a checkpoint's matrices are fused, `out_features` maps their names to their
    sizes. With `num_experts` the weight is a stack of that many matrices, and of one more for a
    `shared_expert`. With a `method` it is quantized, and each of its tensors is a parameter.
    """

    weight: nn.Parameter

    def __init__(
        self,
        in_features: int,
        out_features: int | dict[str, int],
        bias: bool = False,
        method: LinearMethod | None = None,
        num_experts: int = 0,
        shared_expert: bool = False,
    ) -> None:
        super().__init__()
        self.parts = out_features if isinstance(out_features, dict) else {}
        self.num_experts = num_experts
        width = sum(out_features.values()) if isinstance(out_features, dict) else out_features
        stack = (num_experts + shared_expert,) if num_experts else ()
        shape = (*stack, width, in_features)
        self.format: QuantizedWeight | None = None  # on the meta device: the parameters hold it
        if method:
            quantized = method(shape)
            self.format = quantized.map(lambda tensor: tensor.to("meta"))
            for name, tensor in quantized.tensors.items():
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        else:
            self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(width)) if bias else None

    @property
    def matrix(self) -> Weight:
        """The weight, with its scales if it is quantized."""
        return self.weight if self.format is None else self.format.with_tensors(self._parameters)

    @property
    def takes_fp8_input(self) -> bool:
        """Whether its input is quantized to FP8, which the norm before it can do at no cost."""
        return isinstance(matrix := self.matrix, QuantizedWeight) and matrix.takes_fp8_input

    def forward(self, x: Matrix, gated: bool = False, routes: Routes | None = None) -> Tensor:
        """Multiply `x` [..., in_features], and return [..., out_features].

        With `gated`, the result is silu(its first half) * its second half. A stack of experts
        needs `routes`, and returns a row for each pair of a token and one of its experts.
        """
        if routes:
            return expert_linear(*self._operands(x), routes, gated)
        return linear(*self._operands(x), self.bias, gated)

    def forward_split_k(self, x: Matrix, epilogue: Epilogue = "split_k") -> GemmOutput:
        """As `forward`, but the result may be partial sums, which the next kernel then adds."""
        return gemm(*self._operands(x), self.bias, epilogue)

    def forward_from(self, x: Matrix, first: int) -> GemmOutput:
        """As `forward_split_k`, but only for the output features from `first` on."""
        if self.format is not None and not self.weight.is_cuda:
            # A CPU can multiply only the whole of a quantized weight, which it has prepacked.
            return self(x)[..., first:].contiguous()
        x, weight = self._operands(x)
        bias = None if self.bias is None else self.bias[first:]
        return gemm(x, index_matrix(weight, slice(first, None)), bias, "split_k")

    def unfuse(self, name: str, fused: Weight) -> Iterator[tuple[str, Weight]]:
        """Yield the checkpoint's name for each module in this one, with its view of `fused`.

        `name` is this module's, and `fused` is shaped like its weight or its bias. A stack may lack
        its shared expert.
        """
        parent, dot, own = name.rpartition(".")
        sizes = self.parts or {own: self.matrix.shape[-2]}
        experts = {f"{parent}.{expert}.": fused[expert] for expert in range(self.num_experts)}
        if experts and fused.shape[0] > self.num_experts:
            experts[parent.removesuffix("experts") + "shared_expert."] = fused[self.num_experts]
        for owner, matrix in (experts or {parent + dot: fused}).items():
            ends = itertools.accumulate(sizes.values())
            for (part, size), end in zip(sizes.items(), ends, strict=True):
                yield owner + part, matrix[end - size : end]

    def shard(self, part: str, parameter: str) -> Shard:
        """Say which part of the checkpoint's `part`.`parameter` this rank holds."""
        return Shard()

    def _operands(self, x: Matrix) -> tuple[Matrix, Matrix]:
        matrix = self.matrix
        return (x, matrix) if isinstance(matrix, Tensor) else matrix.operands(x)


class ColumnParallelLinear(Linear):
    """Holds this rank's `outputs` of each of the checkpoint's matrices that it fuses."""

    def __init__(
        self,
        in_features: int,
        outputs: Mapping[str, range | Shard],
        bias: bool = False,
        method: LinearMethod | None = None,
        num_experts: int = 0,
        shared_expert: bool = False,
    ) -> None:
        shards = {
            part: Shard((each,)) if isinstance(each, range) else each
            for part, each in outputs.items()
        }
        sizes = {part: shard.size for part, shard in shards.items()}
        super().__init__(in_features, sizes, bias, method, num_experts, shared_expert)
        self._shards = shards

    def shard(self, part: str, parameter: str) -> Shard:
        return self._shards[part]


class RowParallelLinear(Linear):
    """Holds this rank's `inputs`. The caller sums the ranks' results, so one rank adds the bias."""

    def __init__(
        self,
        inputs: range,
        out_features: int,
        bias: bool = False,
        method: LinearMethod | None = None,
        num_experts: int = 0,
        shared_expert: bool = False,
    ) -> None:
        super().__init__(
            len(inputs), out_features, bias and not inputs.start, method, num_experts, shared_expert
        )
        self._inputs = inputs

    def shard(self, part: str, parameter: str) -> Shard:
        return Shard() if parameter == "bias" else Shard((self._inputs,), dim=1)
