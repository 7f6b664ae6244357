"""The decoder layer and its parts. Parameters are named as in Hugging Face checkpoints."""

from typing import Protocol

import torch
from torch import Tensor, nn

from longstride.models.shape import Shape
from longstride_kernels.linear import linear
from longstride_kernels.norm import add_rms_norm
from longstride_kernels.rope import HeadNorms


class Context(Protocol):
    """Knows the positions of a pass's rows and what they attend to."""

    def attend(self, layer: "Attention", qkv: Tensor) -> Tensor:
        """Rotate and keep the rows' keys and values, and return [..., heads * d]."""

    def store(self, layer: "Attention", kv: Tensor) -> None:
        """Rotate and keep keys and values that have no queries."""


class Linear(nn.Module):
    """Also serves as an embedding table. `parts` lists the checkpoint's matrices, if several."""

    def __init__(self, inputs: int, outputs: int | dict[str, int], bias: bool = False) -> None:
        super().__init__()
        self.parts = outputs if isinstance(outputs, dict) else {}
        rows = sum(outputs.values()) if isinstance(outputs, dict) else outputs
        self.weight = nn.Parameter(torch.empty(rows, inputs))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None

    def forward(self, x: Tensor, gated: bool = False) -> Tensor:
        return linear(x, self.weight, self.bias, gated)


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.after_adding(x, None)[0]

    def after_adding(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        return add_rms_norm(x, residual, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, shape: Shape, index: int, inputs: int, causal: bool) -> None:
        super().__init__()
        self.index, self.window, self.causal = index, shape.windows[index], causal
        self.kv_heads = shape.kv_heads
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv_proj = Linear(inputs, parts, shape.qkv_bias)
        self.o_proj = Linear(queries, shape.hidden, shape.output_bias)
        self.q_norm = Norm(shape.head_dim, shape.eps) if shape.qk_norm else None
        self.k_norm = Norm(shape.head_dim, shape.eps) if shape.qk_norm else None

    @property
    def norms(self) -> HeadNorms | None:
        query, key = self.q_norm, self.k_norm
        return HeadNorms(query.weight, key.weight, key.eps) if query and key else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.o_proj(context.attend(self, self.qkv_proj(x)))

    def remember(self, x: Tensor, context: Context) -> None:
        """Keep the keys and values of `x` without attending."""
        fused, first = self.qkv_proj, self.qkv_proj.parts["q_proj"]
        bias = None if fused.bias is None else fused.bias[first:]
        context.store(self, linear(x, fused.weight[first:], bias))


class MLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        parts = {"gate_proj": shape.intermediate, "up_proj": shape.intermediate}
        self.gate_up_proj = Linear(shape.hidden, parts, shape.mlp_bias)
        self.down_proj = Linear(shape.intermediate, shape.hidden, shape.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, gated=True))


class Layer(nn.Module):
    """Each residual addition is left to the norm that follows it, so a layer returns two terms."""

    def __init__(self, shape: Shape, index: int, inputs: int = 0, causal: bool = True) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden, shape.eps)
        self.self_attn = Attention(shape, index, inputs or shape.hidden, causal)
        self.post_attention_layernorm = Norm(shape.hidden, shape.eps)
        self.mlp = MLP(shape)

    def forward(
        self, x: Tensor, residual: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The two terms of the output, and the sum that entered."""
        normed, entering = self.input_layernorm.after_adding(x, residual)
        return *self.after_norm(normed, entering, context), entering

    def after_norm(
        self, normed: Tensor, residual: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        attended = self.self_attn(normed, context)
        normed, residual = self.post_attention_layernorm.after_adding(attended, residual)
        return self.mlp(normed), residual
