"""Sets to -inf the logits of the tokens that a grammar does not allow.

A row of `masks` is an entry, one of its nodes, and then one bit for each token, lowest first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Trees


def _reference(logits: Tensor, trees: Trees, masks: Tensor) -> None:
    for mask in masks:
        bits = (mask[2:, None] >> torch.arange(32, dtype=torch.int32)) & 1
        row = logits[int(trees.first_nodes[mask[0]] + mask[1])]
        row.masked_fill_(bits.flatten()[: len(row)] == 0, -torch.inf)


@triton.jit
def _forbid(logits, trees, masks, WORDS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    mask = masks + tl.program_id(1) * WORDS
    row = tl.load(trees.first_nodes + tl.load(mask)) + tl.load(mask + 1)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(mask + 2 + column // 32, column < WIDTH, other=-1)
    barred = (word >> (column % 32)) & 1 == 0
    tl.store(logits + row.to(tl.int64) * WIDTH + column, -float("inf"), barred)


def _launch(logits: Tensor, trees: Trees, masks: Tensor) -> None:
    width, block = logits.shape[1], 2048
    _forbid[(triton.cdiv(width, block), len(masks))](
        logits, trees, masks, masks.shape[1], width, block
    )


apply_bitmask = Operation(_launch, _reference)
