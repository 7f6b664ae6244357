"""`apply_bitmask` sets to -inf, in place, the logits of the tokens that a grammar does not allow.

    logits     [L, V]
    bitmasks   [num_masks, 2 + ceil(V / 32)] each row is an entry, one of its nodes, and then one
               bit for each token, lowest first; 1 allows the token

Nodes that have no row in `bitmasks` keep their logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Trees


def _reference(logits: Tensor, trees: Trees, bitmasks: Tensor) -> None:
    for bitmask in bitmasks:
        entry, node, words = bitmask[0], bitmask[1], bitmask[2:]
        bits = (words[:, None] >> torch.arange(32, dtype=torch.int32)) & 1
        row = logits[int(trees.logit_starts[entry] + node)]
        row.masked_fill_(bits.flatten()[: len(row)] == 0, -torch.inf)


@triton.jit
def _apply_bitmask_kernel(
    logits_ptr, trees, bitmasks_ptr,
    BITMASK_STRIDE: tl.constexpr, V: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    bitmask_ptr = bitmasks_ptr + tl.program_id(1) * BITMASK_STRIDE
    entry = tl.load(bitmask_ptr)
    row = tl.load(trees.logit_starts + entry) + tl.load(bitmask_ptr + 1)
    tokens = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    words = tl.load(bitmask_ptr + 2 + tokens // 32, tokens < V, other=-1)
    banned = (words >> (tokens % 32)) & 1 == 0
    tl.store(logits_ptr + row.to(tl.int64) * V + tokens, -float("inf"), mask=banned)


def _launch(logits: Tensor, trees: Trees, bitmasks: Tensor) -> None:
    vocab_size, block_size = logits.shape[1], 2048
    _apply_bitmask_kernel[(triton.cdiv(vocab_size, block_size), len(bitmasks))](
        logits, trees, bitmasks,
        BITMASK_STRIDE=bitmasks.shape[1], V=vocab_size, BLOCK_SIZE=block_size,
    )  # fmt: skip


apply_bitmask = Operation(_launch, _reference)
