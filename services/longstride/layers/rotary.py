"""Rotary position embeddings (RoPE): a layer's frequencies, and tables of their rotations."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class RopeConfig:
    """RoPE rotates the first `rotary_dim` dimensions of a head, which may be all of them."""

    inv_freq: tuple[float, ...]  # [rotary_dim / 2] the angles of one position, after any scaling
    attention_factor: float = 1.0  # multiplies the cosines and sines

    @classmethod
    def identity(cls, head_dim: int) -> Self:
        """Turn nothing, so that a layer without RoPE can use the same kernel."""
        return cls((0.0,) * (head_dim // 2))


class RopeTables(dict[RopeConfig, Tensor]):
    """For each config, [max_positions, rotary_dim] float32: a position's cosines, then its sines.

    A table is made at its first use, which must come before a CUDA graph captures one.
    """

    def __init__(self, max_positions: int, device: torch.device) -> None:
        self.max_positions, self.device = max_positions, device

    def __missing__(self, rope: RopeConfig) -> Tensor:
        positions = torch.arange(self.max_positions, dtype=torch.float32, device=self.device)
        angles = positions[:, None] * torch.tensor(rope.inv_freq, device=self.device)
        self[rope] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.attention_factor
        return self[rope]
