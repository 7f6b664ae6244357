"""`gather_hidden` packs the hidden states of the committed positions, for the drafter to read.

aux_hidden      [T, width] the states that the drafter reads, side by side for each token
paths           [B, MAX_RUN] each entry's accepted nodes, as `accept` wrote them
out             [at least num_committed.sum(), width] receives them entry after entry, each
                entry's in order of position
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Accepted, Batch, Trees, find_segment, positive_counts


def _reference(
    aux_hidden: Tensor, batch: Batch, trees: Trees, accepted: Accepted, paths: Tensor,
    out: Tensor,
) -> None:  # fmt: skip
    start = 0
    for entry, num_committed in positive_counts(accepted.num_committed):
        chunk_len = int(trees.chunk_lens[entry])
        drafts = paths[entry, 1 : num_committed - chunk_len + 1]
        rows = torch.cat([torch.arange(chunk_len), chunk_len - 1 + drafts])
        out[start : start + num_committed] = aux_hidden[batch.query_starts[entry] + rows]
        start += num_committed


@triton.jit
def _gather_hidden_kernel(
    hidden_states_ptr, batch, trees, accepted, paths_ptr, out_ptr,
    B: tl.constexpr, MAX_RUN: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    num_committed = tl.load(accepted.num_committed + tl.arange(0, B))
    cols = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    for dst_row in range(tl.program_id(1), tl.sum(num_committed), tl.num_programs(1)):
        entry, offset = find_segment(num_committed, dst_row)
        root = tl.load(trees.chunk_lens + entry) - 1  # The root's offset among the entry's rows.
        node = tl.load(paths_ptr + entry * MAX_RUN + offset - root, offset > root, other=0)
        src_row = tl.load(batch.query_starts + entry) + tl.minimum(offset, root) + node
        x = tl.load(hidden_states_ptr + src_row * HIDDEN + cols, cols < HIDDEN)
        tl.store(out_ptr + dst_row * HIDDEN + cols, x, cols < HIDDEN)


def _launch(
    aux_hidden: Tensor, batch: Batch, trees: Trees, accepted: Accepted, paths: Tensor,
    out: Tensor,
) -> None:  # fmt: skip
    num_entries, max_run = paths.shape
    hidden, block_size = out.shape[1], 4096
    _gather_hidden_kernel[(triton.cdiv(hidden, block_size), 128)](
        aux_hidden, batch, trees, accepted, paths, out,
        B=num_entries, MAX_RUN=max_run, HIDDEN=hidden, BLOCK_SIZE=block_size,
    )  # fmt: skip


gather_hidden = Operation(_launch, _reference)
