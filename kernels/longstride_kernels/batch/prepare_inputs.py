"""`prepare_inputs` fills a `Batch`: for each entry a chunk of known tokens, then its tree's drafts.

    starts          [B] the position of each chunk's first token
    chunk_lens      [B]
    num_tokens      T, the rows to fill; those that no entry needs become padding
    trees           the drafts, or None for chunks alone; its rows of logits are filled in too
    scratch_start   the first slot of the scratch
    token_shift     1 gives each row of a chunk the token after its position, as EAGLE needs

A chunk's rows are mapped to slots in the request's pages, and the drafts to slots in the scratch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import (
    Batch,
    Requests,
    Trees,
    find_segment,
    load_kv_slots,
    positive_counts,
    request_tokens_ptr,
)


def _reference(
    requests: Requests, batch: Batch, starts: Tensor, chunk_lens: Tensor, num_tokens: int,
    trees: Trees | None = None, scratch_start: int = 0, token_shift: int = 0,
) -> None:  # fmt: skip
    num_drafts = torch.zeros_like(chunk_lens) if trees is None else trees.num_drafts
    node_counts = num_drafts + (chunk_lens > 0)
    logit_starts = node_counts.cumsum(0) - node_counts
    batch.query_lens.copy_(chunk_lens + num_drafts)
    batch.query_starts.copy_(batch.query_lens.cumsum(0) - batch.query_lens)
    batch.paged_lens.copy_(starts + chunk_lens)
    batch.scratch_starts.copy_(scratch_start + logit_starts + 1)
    batch.scratch_lens.copy_(num_drafts)
    batch.tokens[:num_tokens] = 0
    batch.positions[:num_tokens] = 0
    batch.slot_mapping[:num_tokens] = -1
    if trees is not None:
        trees.node_counts.copy_(node_counts)
        trees.logit_starts.copy_(logit_starts)
        trees.node_future_indices[:num_tokens] = -1

    for entry, chunk_len in positive_counts(chunk_lens):
        future_index = int(batch.future_indices[entry])
        start, first_row = int(starts[entry]), int(batch.query_starts[entry])
        positions = torch.arange(start, start + chunk_len)
        chunk_rows = slice(first_row, first_row + chunk_len)
        batch.tokens[chunk_rows] = requests.tokens[future_index, positions + token_shift]
        batch.positions[chunk_rows] = positions
        batch.slot_mapping[chunk_rows] = requests.kv_slots(future_index, positions)
        if trees is None:
            continue
        root_row = first_row + chunk_len - 1
        num_nodes, logit_start = int(node_counts[entry]), int(logit_starts[entry])
        draft_rows = slice(root_row + 1, root_row + num_nodes)
        batch.tokens[draft_rows] = trees.tokens[entry, 1:num_nodes]
        batch.positions[draft_rows] = positions[-1] + trees.depths[entry, 1:num_nodes]
        batch.slot_mapping[draft_rows] = scratch_start + logit_start + torch.arange(1, num_nodes)
        logit_rows = slice(logit_start, logit_start + num_nodes)
        trees.node_rows[logit_rows] = torch.arange(root_row, root_row + num_nodes)
        trees.node_entries[logit_rows] = entry
        trees.node_future_indices[logit_rows] = future_index
        trees.node_positions[logit_rows] = batch.positions[root_row : root_row + num_nodes] + 1


@triton.jit(do_not_specialize=["scratch_start", "token_shift", "max_logit_rows"])
def _prepare_inputs_kernel(
    requests, batch, starts_ptr, chunk_lens_ptr, trees, scratch_start, token_shift, max_logit_rows,
    B: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Each program fills one row. The first also fills the fields that have a value per entry."""
    row = tl.program_id(0)
    offs_b = tl.arange(0, B)
    chunk_lens = tl.load(chunk_lens_ptr + offs_b)
    num_drafts = tl.zeros([B], tl.int32)
    if trees is not None:
        num_drafts = tl.load(trees.num_drafts + offs_b)
    query_lens = chunk_lens + num_drafts
    node_counts = num_drafts + (chunk_lens > 0).to(tl.int32)
    if row == 0:
        logit_starts = tl.cumsum(node_counts, 0) - node_counts
        tl.store(batch.query_lens + offs_b, query_lens)
        tl.store(batch.query_starts + offs_b, tl.cumsum(query_lens, 0) - query_lens)
        tl.store(batch.paged_lens + offs_b, tl.load(starts_ptr + offs_b) + chunk_lens)
        tl.store(batch.scratch_starts + offs_b, scratch_start + logit_starts + 1)
        tl.store(batch.scratch_lens + offs_b, num_drafts)
        if trees is not None:
            tl.store(trees.node_counts + offs_b, node_counts)
            tl.store(trees.logit_starts + offs_b, logit_starts)

    entry, offset = find_segment(query_lens, row)
    has_entry = entry < B  # False for padding.
    future_index = tl.load(batch.future_indices + entry, mask=has_entry, other=0)
    chunk_len = tl.load(chunk_lens_ptr + entry, mask=has_entry, other=0)
    in_chunk = offset < chunk_len
    start = tl.load(starts_ptr + entry, mask=has_entry, other=0)
    position = start + tl.minimum(offset, chunk_len - 1)
    tokens_ptr = request_tokens_ptr(requests, future_index)
    token = tl.load(tokens_ptr + position + token_shift, mask=in_chunk, other=0)
    slot = tl.where(in_chunk, load_kv_slots(requests, future_index, position, in_chunk), -1)
    if trees is not None:
        node = offset - chunk_len + 1  # Negative before the root.
        logit_row = tl.sum(tl.where(offs_b < entry, node_counts, 0)) + node
        if has_entry & ~in_chunk:
            token = tl.load(trees.tokens + entry * N + node)
            position += tl.load(trees.depths + entry * N + node)
            slot = scratch_start + logit_row
        if has_entry & (node >= 0):
            tl.store(trees.node_rows + logit_row, row)
            tl.store(trees.node_entries + logit_row, entry)
            tl.store(trees.node_future_indices + logit_row, future_index)
            tl.store(trees.node_positions + logit_row, position + 1)
        # The program also marks the row of logits with its own number, if that is padding.
        tl.store(
            trees.node_future_indices + row,
            -1,
            (row >= tl.sum(node_counts)) & (row < max_logit_rows),
        )
    tl.store(batch.tokens + row, token)
    tl.store(batch.positions + row, tl.where(has_entry, position, 0))
    tl.store(batch.slot_mapping + row, slot)


def _launch(
    requests: Requests, batch: Batch, starts: Tensor, chunk_lens: Tensor, num_tokens: int,
    trees: Trees | None = None, scratch_start: int = 0, token_shift: int = 0,
) -> None:  # fmt: skip
    max_logit_rows = 0 if trees is None else len(trees.node_rows)
    max_nodes = 0 if trees is None else trees.tokens.shape[1]
    _prepare_inputs_kernel[(num_tokens,)](
        requests, batch, starts, chunk_lens, trees, scratch_start, token_shift, max_logit_rows,
        B=len(chunk_lens), N=max_nodes, num_warps=1,
    )  # fmt: skip


prepare_inputs = Operation(_launch, _reference)
