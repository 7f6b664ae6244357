"""Copies each proposed tree to the target's own memory and checks the copy.

A tree for another round or position, with too many nodes, a token outside the vocabulary, a child
before its parent or a path longer than `max_run` counts as root only.
"""

import triton
import triton.language as tl

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Entries, Proposals, Requests, Trees, active


def _reference(
    requests: Requests, entries: Entries, proposals: Proposals, trees: Trees,
    vocab: int, max_run: int,
) -> None:  # fmt: skip
    trees.starts.copy_(requests.seq_lens[entries.future_indices])
    trees.chunk_lens.copy_(entries.chunk_lens * (requests.finished[entries.future_indices] == 0))
    trees.num_drafts.zero_()
    trees.depths[:, 0] = 0
    for entry, budget in active(entries.num_drafts * (trees.chunk_lens == 1)):
        size = int(proposals.num_drafts[entry]) + 1
        if (
            proposals.rounds[entry] != entries.round
            or proposals.positions[entry] != trees.starts[entry]
            or not 1 < size <= budget + 1
        ):
            continue
        trees.tokens[entry, 1:size] = proposals.tokens[entry, 1:size]
        trees.parents[entry, 1:size] = proposals.parents[entry, 1:size]
        tokens, parents = trees.tokens[entry].tolist(), trees.parents[entry].tolist()
        if not all(0 <= tokens[n] < vocab and 0 <= parents[n] < n for n in range(1, size)):
            continue
        ancestry, depths = trees.ancestry[entry].numpy(), trees.depths[entry].numpy()
        ancestry[:size] = 0
        for node in range(1, size):
            above = ancestry[parents[node]]
            ancestry[node] = above + (above > 0)
            ancestry[node, node] = 1
            depths[node] = depths[parents[node]] + 1
        if depths[:size].max() < max_run:
            trees.num_drafts[entry] = size - 1


@triton.jit
def _take(requests, entries, proposals, trees, vocab, max_run, NODES: tl.constexpr):
    entry = tl.program_id(0)
    slot = tl.load(entries.future_indices + entry)
    start = tl.load(requests.seq_lens + slot)
    chunk = tl.where(tl.load(requests.finished + slot) == 0, tl.load(entries.chunk_lens + entry), 0)
    drafts = tl.load(proposals.num_drafts + entry)
    good = (chunk == 1) & (drafts > 0) & (drafts <= tl.load(entries.num_drafts + entry))
    good &= tl.load(proposals.rounds + entry) == tl.load(entries.round)
    good &= tl.load(proposals.positions + entry) == start

    node = tl.arange(0, NODES)
    cell = entry * NODES + node
    depth = tl.zeros([NODES], tl.int32)
    if good:
        drafted = (node > 0) & (node <= drafts)
        token = tl.load(proposals.tokens + cell, drafted, other=0)
        parent = tl.load(proposals.parents + cell, drafted, other=0)
        sound = ~drafted | ((token >= 0) & (token < vocab) & (parent >= 0) & (parent < node))
        tl.store(trees.tokens + cell, token, drafted)
        tl.store(trees.parents + cell, parent, drafted)
        ancestry = trees.ancestry + cell * NODES
        blank = tl.zeros([NODES, NODES], tl.int8)
        tl.store(ancestry[:, None] + node[None, :], blank, (node <= drafts)[:, None])
        tl.debug_barrier()
        # All nodes climb to the root together.
        parent = tl.where(sound, parent, 0)
        above = tl.where(drafted, node, 0)
        while tl.max(above) > 0:
            depth += (above > 0).to(tl.int32)
            tl.store(ancestry + above, depth.to(tl.int8), above > 0)
            above = tl.gather(parent, above, 0)
        good = (tl.min(sound.to(tl.int32)) == 1) & (tl.max(depth) < max_run)
    tl.store(trees.depths + cell, depth)
    tl.store(trees.starts + entry, start)
    tl.store(trees.chunk_lens + entry, chunk)
    tl.store(trees.num_drafts + entry, tl.where(good, drafts, 0))


def _launch(
    requests: Requests, entries: Entries, proposals: Proposals, trees: Trees,
    vocab: int, max_run: int,
) -> None:  # fmt: skip
    count, nodes = trees.tokens.shape
    # Several warps could read different headers from a late drafter, and part ways at a barrier.
    _take[(count,)](requests, entries, proposals, trees, vocab, max_run, nodes, num_warps=1)


validate_trees = Operation(_launch, _reference)
