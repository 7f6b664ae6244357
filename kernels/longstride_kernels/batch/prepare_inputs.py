"""Fills a batch of `rows` rows: for each entry a chunk of known tokens, then its tree's drafts.

A chunk's K and V go to its pages and the drafts' to the scratch, which starts at slot `scratch`.
With `shift` 1, each row of a chunk takes the token after its position, as EAGLE does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Batch, Requests, Trees, active, kv_slot, locate, token_row


def _reference(
    requests: Requests, batch: Batch, starts: Tensor, chunks: Tensor, rows: int,
    trees: Trees | None = None, scratch: int = 0, shift: int = 0,
) -> None:  # fmt: skip
    drafts = torch.zeros_like(chunks) if trees is None else trees.num_drafts
    nodes = drafts + (chunks > 0)
    first_nodes = nodes.cumsum(0) - nodes
    batch.query_lens.copy_(chunks + drafts)
    batch.query_starts.copy_(batch.query_lens.cumsum(0) - batch.query_lens)
    batch.paged_lens.copy_(starts + chunks)
    batch.scratch_starts.copy_(scratch + first_nodes + 1)
    batch.scratch_lens.copy_(drafts)
    batch.tokens[:rows], batch.positions[:rows], batch.slot_mapping[:rows] = 0, 0, -1
    if trees is not None:
        trees.node_counts.copy_(nodes)
        trees.first_nodes.copy_(first_nodes)
        trees.node_future_indices[:rows] = -1

    for entry, chunk in active(chunks):
        slot, start, row = (
            int(batch.future_indices[entry]),
            int(starts[entry]),
            int(batch.query_starts[entry]),
        )
        positions = torch.arange(start, start + chunk)
        batch.tokens[row : row + chunk] = requests.tokens[slot, positions + shift]
        batch.positions[row : row + chunk] = positions
        batch.slot_mapping[row : row + chunk] = requests.kv_slots(slot, positions)
        if trees is None:
            continue
        root, size, first = row + chunk - 1, int(nodes[entry]), int(first_nodes[entry])
        drafted, logits = slice(root + 1, root + size), slice(first, first + size)
        batch.tokens[drafted] = trees.tokens[entry, 1:size]
        batch.positions[drafted] = positions[-1] + trees.depths[entry, 1:size]
        batch.slot_mapping[drafted] = scratch + first + torch.arange(1, size)
        trees.node_rows[logits] = torch.arange(root, root + size)
        trees.node_entries[logits], trees.node_future_indices[logits] = entry, slot
        trees.node_positions[logits] = batch.positions[root : root + size] + 1


@triton.jit(do_not_specialize=["scratch", "shift", "logit_rows"])
def _lay_out(
    requests, batch, starts, chunks, trees, scratch, shift, logit_rows,
    ENTRIES: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    every = tl.arange(0, ENTRIES)
    all_chunks = tl.load(chunks + every)
    all_drafts = tl.zeros([ENTRIES], tl.int32)
    if trees is not None:
        all_drafts = tl.load(trees.num_drafts + every)
    counts, nodes = all_chunks + all_drafts, all_drafts + (all_chunks > 0).to(tl.int32)
    if row == 0:
        first_nodes = tl.cumsum(nodes, 0) - nodes
        tl.store(batch.query_lens + every, counts)
        tl.store(batch.query_starts + every, tl.cumsum(counts, 0) - counts)
        tl.store(batch.paged_lens + every, tl.load(starts + every) + all_chunks)
        tl.store(batch.scratch_starts + every, scratch + first_nodes + 1)
        tl.store(batch.scratch_lens + every, all_drafts)
        if trees is not None:
            tl.store(trees.node_counts + every, nodes)
            tl.store(trees.first_nodes + every, first_nodes)

    entry, offset = locate(counts, row)
    real = entry < ENTRIES
    slot = tl.load(batch.future_indices + entry, real, other=0)
    chunk = tl.load(chunks + entry, real, other=0)
    known = offset < chunk
    position = tl.load(starts + entry, real, other=0) + tl.minimum(offset, chunk - 1)
    token = tl.load(token_row(requests, slot) + position + shift, known, other=0)
    target = tl.where(known, kv_slot(requests, slot, position, known), -1)
    if trees is not None:
        node = offset - chunk + 1
        logit_row = tl.sum(tl.where(every < entry, nodes, 0)) + node
        if real & ~known:
            token = tl.load(trees.tokens + entry * NODES + node)
            position += tl.load(trees.depths + entry * NODES + node)
            target = scratch + logit_row
        if real & (node >= 0):
            tl.store(trees.node_rows + logit_row, row)
            tl.store(trees.node_entries + logit_row, entry)
            tl.store(trees.node_future_indices + logit_row, slot)
            tl.store(trees.node_positions + logit_row, position + 1)
        tl.store(trees.node_future_indices + row, -1, (row >= tl.sum(nodes)) & (row < logit_rows))
    tl.store(batch.tokens + row, token)
    tl.store(batch.positions + row, tl.where(real, position, 0))
    tl.store(batch.slot_mapping + row, target)


def _launch(
    requests: Requests, batch: Batch, starts: Tensor, chunks: Tensor, rows: int,
    trees: Trees | None = None, scratch: int = 0, shift: int = 0,
) -> None:  # fmt: skip
    logit_rows, nodes = (0, 0) if trees is None else (len(trees.node_rows), trees.tokens.shape[1])
    _lay_out[(rows,)](
        requests, batch, starts, chunks, trees, scratch, shift, logit_rows, len(chunks), nodes,
        num_warps=1,
    )  # fmt: skip


prepare_inputs = Operation(_launch, _reference)
