"""`validate_trees` copies each tree from `Proposals` into `Trees`, and validates the copy.

It fills `Trees` down to `ancestry`. A tree counts as its root alone if it was drafted for another
round or position, has more drafts than the plan allows, holds a token outside the vocabulary or a
child before its parent, or has a path of more than `max_run` nodes.
"""

import triton
import triton.language as tl

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Entries, Proposals, Requests, Trees, positive_counts


def _reference(
    requests: Requests, entries: Entries, proposals: Proposals, trees: Trees,
    vocab_size: int, max_run: int,
) -> None:  # fmt: skip
    trees.chunk_starts.copy_(requests.num_computed_tokens[entries.future_indices])
    trees.chunk_lens.copy_(entries.chunk_lens * (requests.finished[entries.future_indices] == 0))
    trees.num_drafts.zero_()
    trees.depths[:, 0] = 0
    for entry, max_drafts in positive_counts(entries.max_drafts * (trees.chunk_lens == 1)):
        num_nodes = int(proposals.num_drafts[entry]) + 1
        if (
            proposals.rounds[entry] != entries.round
            or proposals.positions[entry] != trees.chunk_starts[entry]
            or not 1 < num_nodes <= max_drafts + 1
        ):
            continue
        trees.tokens[entry, 1:num_nodes] = proposals.tokens[entry, 1:num_nodes]
        trees.parents[entry, 1:num_nodes] = proposals.parents[entry, 1:num_nodes]
        tokens, parents = trees.tokens[entry].tolist(), trees.parents[entry].tolist()
        drafts = range(1, num_nodes)
        if not all(0 <= tokens[node] < vocab_size and 0 <= parents[node] < node for node in drafts):
            continue
        ancestry, depths = trees.ancestry[entry].numpy(), trees.depths[entry].numpy()
        ancestry[:num_nodes] = 0
        for node in drafts:
            parent_ancestry = ancestry[parents[node]]
            ancestry[node] = parent_ancestry + (parent_ancestry > 0)
            ancestry[node, node] = 1
            depths[node] = depths[parents[node]] + 1
        if depths[:num_nodes].max() < max_run:
            trees.num_drafts[entry] = num_nodes - 1


@triton.jit
def _validate_trees_kernel(
    requests, entries, proposals, trees, vocab_size, max_run, N: tl.constexpr
):
    entry = tl.program_id(0)
    future_index = tl.load(entries.future_indices + entry)
    start = tl.load(requests.num_computed_tokens + future_index)
    is_running = tl.load(requests.finished + future_index) == 0
    chunk_len = tl.where(is_running, tl.load(entries.chunk_lens + entry), 0)
    num_drafts = tl.load(proposals.num_drafts + entry)
    is_valid = (chunk_len == 1) & (num_drafts > 0)
    is_valid &= num_drafts <= tl.load(entries.max_drafts + entry)
    is_valid &= tl.load(proposals.rounds + entry) == tl.load(entries.round)
    is_valid &= tl.load(proposals.positions + entry) == start

    nodes = tl.arange(0, N)
    offsets = entry * N + nodes
    depths = tl.zeros([N], tl.int32)
    if is_valid:
        is_draft = (nodes > 0) & (nodes <= num_drafts)
        tokens = tl.load(proposals.tokens + offsets, mask=is_draft, other=0)
        parents = tl.load(proposals.parents + offsets, mask=is_draft, other=0)
        in_range = ~is_draft | (
            (tokens >= 0) & (tokens < vocab_size) & (parents >= 0) & (parents < nodes)
        )
        tl.store(trees.tokens + offsets, tokens, mask=is_draft)
        tl.store(trees.parents + offsets, parents, mask=is_draft)
        ancestry_ptrs = trees.ancestry + offsets * N
        zeros = tl.zeros([N, N], tl.int8)
        tl.store(ancestry_ptrs[:, None] + nodes[None, :], zeros, (nodes <= num_drafts)[:, None])
        tl.debug_barrier()
        # All nodes climb to the root together, and mark each ancestor on the way.
        parents = tl.where(in_range, parents, 0)
        ancestors = tl.where(is_draft, nodes, 0)
        while tl.max(ancestors) > 0:
            depths += (ancestors > 0).to(tl.int32)
            tl.store(ancestry_ptrs + ancestors, depths.to(tl.int8), ancestors > 0)
            ancestors = tl.gather(parents, ancestors, 0)
        is_valid = (tl.min(in_range.to(tl.int32)) == 1) & (tl.max(depths) < max_run)
    tl.store(trees.depths + offsets, depths)
    tl.store(trees.chunk_starts + entry, start)
    tl.store(trees.chunk_lens + entry, chunk_len)
    tl.store(trees.num_drafts + entry, tl.where(is_valid, num_drafts, 0))


def _launch(
    requests: Requests, entries: Entries, proposals: Proposals, trees: Trees,
    vocab_size: int, max_run: int,
) -> None:  # fmt: skip
    num_entries, max_nodes = trees.tokens.shape
    # A late drafter may still be writing. Several warps could then read different values, and
    # diverge around the barrier, so there is only one.
    _validate_trees_kernel[(num_entries,)](
        requests, entries, proposals, trees, vocab_size, max_run, N=max_nodes, num_warps=1
    )


validate_trees = Operation(_launch, _reference)
