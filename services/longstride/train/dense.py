"""Attention over padded sequences, with gradients. It stands in for the server's paged KV."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from longstride.models.layers import Attention
from longstride_kernels.attention.rope import rotate_heads, rotation_from
from longstride_kernels.elementwise.combine import GemmOutput, reduce_split_k

# Not cuDNN, which builds a new plan for every shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Memory = dict[int, tuple[Tensor, Tensor]]  # each layer's keys and values so far


@dataclass(frozen=True)
class DenseContext:
    """Rows are [sequences, rows, ...]. Their keys follow those already in `memory`."""

    angles: Tensor  # each row's line of the RoPE table
    memory: Memory | None = None  # None keeps nothing
    visible: Tensor | None = None  # [sequences, rows, keys]; None is causal
    batch: None = None

    def attend(self, layer: Attention, qkv: GemmOutput) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in self._project(layer, qkv))
        mask = None if self.visible is None else self.visible[:, None]
        if mask is None and 0 < layer.window < q.shape[2]:
            mask = (
                q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(1 - layer.window)
            )
        if mask is not None:  # The kernel that takes a mask cannot share KV heads.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        with sdpa_kernel(_BACKENDS):
            mixed = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, enable_gqa=mask is None
            )
        return mixed.transpose(1, 2).flatten(2)

    def store(self, layer: Attention, kv: GemmOutput) -> None:
        self._project(layer, kv)

    def _project(self, layer: Attention, qkv: GemmOutput) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = rotate_heads(
            reduce_split_k(qkv), rotation_from(self.angles), layer.kv_heads, layer.norms
        )
        if self.memory is not None:
            if earlier := self.memory.get(layer.index):
                k, v = torch.cat([earlier[0], k], 1), torch.cat([earlier[1], v], 1)
            self.memory[layer.index] = k, v
        return q, k, v
