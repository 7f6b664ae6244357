"""Packs the hidden states of the committed positions into `out`, entry after entry."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Accepted, Batch, Trees, active, locate


def _reference(
    features: Tensor, batch: Batch, trees: Trees, runs: Accepted, paths: Tensor, out: Tensor
) -> None:
    filled = 0
    for entry, committed in active(runs.num_committed):
        chunk = int(trees.chunk_lens[entry])
        rows = torch.cat([torch.arange(chunk), chunk - 1 + paths[entry, 1 : committed - chunk + 1]])
        out[filled : filled + committed] = features[batch.query_starts[entry] + rows]
        filled += committed


@triton.jit
def _pack(
    features, batch, trees, runs, paths, out,
    ENTRIES: tl.constexpr, MAX_RUN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    committed = tl.load(runs.num_committed + tl.arange(0, ENTRIES))
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for target in range(tl.program_id(1), tl.sum(committed), tl.num_programs(1)):
        entry, offset = locate(committed, target)
        root = tl.load(trees.chunk_lens + entry) - 1
        node = tl.load(paths + entry * MAX_RUN + offset - root, offset > root, other=0)
        source = tl.load(batch.query_starts + entry) + tl.minimum(offset, root) + node
        moved = tl.load(features + source * WIDTH + column, column < WIDTH)
        tl.store(out + target * WIDTH + column, moved, column < WIDTH)


def _launch(
    features: Tensor, batch: Batch, trees: Trees, runs: Accepted, paths: Tensor, out: Tensor
) -> None:
    width, block = out.shape[1], 4096
    _pack[(triton.cdiv(width, block), 128)](
        features, batch, trees, runs, paths, out, *paths.shape, width, block
    )


gather_hidden = Operation(_launch, _reference)
