"""The decoder layer and its parts. Parameters are named as in Hugging Face checkpoints."""

from typing import Protocol, cast

import torch
from torch import Tensor, nn

from longstride.layers.linear import Linear
from longstride.layers.parallel import NO_TP, TensorParallel
from longstride.models.config import ModelConfig, MoEConfig
from longstride_kernels.attention.rope import QKNorm
from longstride_kernels.elementwise.combine import GemmOutput, combine, reduce_split_k
from longstride_kernels.elementwise.norm import add_rms_norm
from longstride_kernels.gemm.fp8 import Matrix, index_matrix
from longstride_kernels.gemm.linear import gemm
from longstride_kernels.moe.route import Routes, route
from longstride_kernels.tables import Batch


class Context(Protocol):
    """Knows the positions of a pass's rows and what they attend to."""

    @property
    def batch(self) -> Batch | None:
        """The rows' layout, which marks those that are padding. Without one, all are real."""

    def attend(self, layer: "Attention", qkv: GemmOutput) -> Tensor:
        """Rotate and keep the rows' keys and values, and return [..., heads * d]."""

    def store(self, layer: "Attention", kv: GemmOutput) -> None:
        """Rotate and keep keys and values that have no queries."""


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: GemmOutput, residual: Tensor | None = None) -> Tensor:
        return cast(Tensor, self.feeding(None, x, residual)[0])

    def feeding(
        self, linear: Linear | None, x: GemmOutput, residual: Tensor | None
    ) -> tuple[Matrix, Tensor]:
        """The norm of `x + residual` in the form that `linear` takes, and that sum."""
        return add_rms_norm(x, residual, self.weight, self.eps, bool(linear and linear.rounds))


class Attention(nn.Module):
    def __init__(self, shape: ModelConfig, index: int, inputs: int, causal: bool) -> None:
        super().__init__()
        self.index, self.window, self.causal = index, shape.windows[index], causal
        self.kv_heads = shape.kv_heads
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        first = shape.fp8_group(index, (f"self_attn.{part}" for part in parts))
        second = shape.fp8_group(index, ["self_attn.o_proj"])
        self.qkv_proj = Linear(inputs, parts, shape.qkv_bias, first)
        self.o_proj = Linear(queries, shape.hidden, shape.output_bias, second)
        self.q_norm = Norm(shape.head_dim, shape.eps) if shape.qk_norm else None
        self.k_norm = Norm(shape.head_dim, shape.eps) if shape.qk_norm else None

    @property
    def norms(self) -> QKNorm | None:
        query, key = self.q_norm, self.k_norm
        return QKNorm(query.weight, key.weight, key.eps) if query and key else None

    def forward(self, x: Matrix, context: Context) -> GemmOutput:
        return self.o_proj.in_parts(context.attend(self, self.qkv_proj.in_parts(x, "heads")))

    def remember(self, x: Matrix, context: Context) -> None:
        """Keep the keys and values of `x` without attending."""
        fused, own = self.qkv_proj, slice(self.qkv_proj.parts["q_proj"], None)
        if fused.scales is None or fused.rounds:
            bias = None if fused.bias is None else fused.bias[own]
            context.store(
                self, gemm(fused.inputs(x), index_matrix(fused.matrix, own), bias, "parts")
            )
        else:  # A CPU has only the whole FP8 matrix in a form that it can multiply.
            context.store(self, fused(x)[..., own].contiguous())


class MLP(nn.Module):
    """With `experts`, that many side by side."""

    def __init__(self, shape: ModelConfig, index: int, width: int, experts: int = 0) -> None:
        super().__init__()
        owners = [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]
        parts = {"gate_proj": width, "up_proj": width}
        first = shape.fp8_group(index, (f"{owner}.{part}" for owner in owners for part in parts))
        second = shape.fp8_group(index, (f"{owner}.down_proj" for owner in owners))
        bias = shape.mlp_bias and not experts
        self.gate_up_proj = Linear(shape.hidden, parts, bias, first, experts)
        self.down_proj = Linear(width, shape.hidden, bias, second, experts)

    def forward(self, x: Matrix, routes: Routes | None = None) -> GemmOutput:
        inner = self.gate_up_proj(x, gated=True, routes=routes)
        return self.down_proj(inner, routes=routes) if routes else self.down_proj.in_parts(inner)


class SparseMLP(nn.Module):
    """A mixture of experts."""

    def __init__(self, shape: ModelConfig, index: int, mixture: MoEConfig) -> None:
        super().__init__()
        self.mixture = mixture
        self.gate = Linear(shape.hidden, mixture.experts)
        self.experts = MLP(shape, index, mixture.width, mixture.experts)

    def forward(self, x: Tensor, batch: Batch | None) -> Tensor:
        rows, top = x.flatten(0, -2), self.mixture.top
        routes = route(self.gate(rows), top, batch.slot_mapping if batch else None)
        parts = self.experts(rows, routes).view(len(rows), top, -1)
        return combine(parts, x.dtype, routes.shares, self.mixture.normalised).view(x.shape)


class Layer(nn.Module):
    """Each residual addition is left to the norm that follows it, so a layer returns two terms."""

    def __init__(
        self,
        shape: ModelConfig,
        index: int,
        inputs: int = 0,
        causal: bool = True,
        ranks: TensorParallel = NO_TP,
    ) -> None:
        """With several `ranks`, `shape` is that of this one's shard."""
        super().__init__()
        self.ranks = ranks
        self.input_layernorm = Norm(shape.hidden, shape.eps)
        self.self_attn = Attention(shape, index, inputs or shape.hidden, causal)
        self.post_attention_layernorm = Norm(shape.hidden, shape.eps)
        self.mlp: MLP | SparseMLP
        if shape.mixture and index in shape.mixture.layers:
            self.mlp = SparseMLP(shape, index, shape.mixture)
        else:
            self.mlp = MLP(shape, index, shape.intermediate)
        if ranks.rank:  # The ranks' outputs are summed, so only rank 0 adds their biases.
            self.self_attn.o_proj.bias = None
            if isinstance(self.mlp, MLP):
                self.mlp.down_proj.bias = None

    def forward(
        self, x: GemmOutput, residual: Tensor | None, context: Context
    ) -> tuple[GemmOutput, Tensor, Tensor]:
        """The two terms of the output, and the sum that entered."""
        normed, entering = self.input_layernorm.feeding(self.self_attn.qkv_proj, x, residual)
        return *self.after_norm(normed, entering, context), entering

    def after_norm(
        self, normed: Matrix, residual: Tensor, context: Context
    ) -> tuple[GemmOutput, Tensor]:
        norm, mlp = self.post_attention_layernorm, self.mlp
        attended = self._over_ranks(self.self_attn(normed, context))
        if isinstance(mlp, SparseMLP):  # Its router reads 16 bits.
            normed, residual = norm.feeding(None, attended, residual)
            return self._over_ranks(mlp(normed, context.batch)), residual
        normed, residual = norm.feeding(mlp.gate_up_proj, attended, residual)
        return self._over_ranks(mlp(normed)), residual

    def _over_ranks(self, x: GemmOutput) -> GemmOutput:
        return self.ranks.all_reduce(reduce_split_k(x)) if self.ranks.size > 1 else x
