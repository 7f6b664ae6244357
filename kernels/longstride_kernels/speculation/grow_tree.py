"""Grows each entry's tree from its lattice, likeliest path first, and writes the proposal.

Growth starts at state `root`, follows at most `width` branches of a state, and ends at the entry's
node budget or at the plan's least score. No run through the tree exceeds `max_run` tokens, or the
tokens that the request has left.
"""

import heapq

import torch
import triton
import triton.language as tl

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Entries, Lattice, Proposals, Requests, active


def _reference(
    lattice: Lattice, requests: Requests, entries: Entries, proposals: Proposals,
    root: int, width: int, max_run: int,
) -> None:  # fmt: skip
    for entry, budget in active(entries.num_drafts[: len(lattice.tokens)]):
        slot, floor = int(entries.future_indices[entry]), float(entries.min_score)
        max_depth = min(max_run, int(requests.max_lens[slot] - requests.num_tokens[slot])) - 1
        tokens, scores, successors = (table[entry].tolist() for table in lattice)
        nodes: list[tuple[int, int]] = []
        # (-score of the path, parent, the parent's score, depth, state, rank)
        heap = [(-scores[root][0], 0, 0.0, 1, root, 0)] if max_depth > 0 else []
        while heap and len(nodes) < budget and -heap[0][0] > floor:
            cost, parent, base, depth, state, rank = heapq.heappop(heap)
            nodes.append((tokens[state][rank], parent))
            if rank + 1 < width:
                sibling = (-base - scores[state][rank + 1], parent, base, depth, state, rank + 1)
                heapq.heappush(heap, sibling)
            if (after := successors[state][rank]) >= 0 and depth < max_depth:
                child = (cost - scores[after][0], len(nodes), -cost, depth + 1, after, 0)
                heapq.heappush(heap, child)
        grown = torch.tensor(nodes, dtype=torch.int32).view(-1, 2)
        proposals.tokens[entry, 1 : len(nodes) + 1] = grown[:, 0]
        proposals.parents[entry, 1 : len(nodes) + 1] = grown[:, 1]
        proposals.num_drafts[entry] = len(nodes)
        proposals.positions[entry] = requests.seq_lens[slot]
        proposals.rounds[entry] = entries.round[0]


@triton.jit(do_not_specialize=["states", "root", "width", "max_run"])
def _grow(
    lattice, requests, entries, proposals, states, root, width, max_run,
    BRANCHES: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(0)
    budget = tl.load(entries.num_drafts + entry)
    if budget > 0:
        slot, floor = tl.load(entries.future_indices + entry), tl.load(entries.min_score)
        left = tl.load(requests.max_lens + slot) - tl.load(requests.num_tokens + slot)
        max_depth = tl.minimum(max_run, left) - 1
        base = entry * states * BRANCHES
        tokens, scores = lattice.tokens + base, lattice.scores + base

        # For each node: its score, and the lattice edge and score of its best child not yet taken.
        # The child's depth rides in the edge's low six bits.
        node = tl.arange(0, NODES)
        own = tl.zeros([NODES], tl.float32)
        edges = tl.zeros([NODES], tl.int32) + (root * BRANCHES * 64 + 1)
        best = tl.load(scores + root * BRANCHES, max_depth > 0, other=-float("inf"))
        offers = tl.where(node == 0, best, -float("inf"))
        parent, grown = budget * 0, budget * 0
        while (grown < budget) & (best > floor):
            grown += 1
            packed = tl.sum(tl.where(node == parent, edges, 0))
            edge, depth = packed >> 6, packed & 63
            after = tl.load(lattice.successors + base + edge)
            sibling = tl.load(scores + edge + 1, edge % BRANCHES + 1 < width, other=-float("inf"))
            deeper = (after >= 0) & (depth < max_depth)
            child = tl.load(scores + after * BRANCHES, deeper, other=-float("inf"))
            tl.store(proposals.tokens + entry * NODES + grown, tl.load(tokens + edge))
            tl.store(proposals.parents + entry * NODES + grown, parent)
            offers = tl.where(node == parent, own + sibling, offers)
            offers = tl.where(node == grown, best + child, offers)
            edges = tl.where(node == parent, packed + 64, edges)
            edges = tl.where(node == grown, after * BRANCHES * 64 + depth + 1, edges)
            own = tl.where(node == grown, best, own)
            best, parent = tl.max(offers, 0, return_indices=True)
        tl.store(proposals.num_drafts + entry, grown)
        tl.store(proposals.positions + entry, tl.load(requests.seq_lens + slot))
        tl.store(proposals.rounds + entry, tl.load(entries.round))


def _launch(
    lattice: Lattice, requests: Requests, entries: Entries, proposals: Proposals,
    root: int, width: int, max_run: int,
) -> None:  # fmt: skip
    count, states, branches = lattice.tokens.shape
    _grow[(count,)](
        lattice, requests, entries, proposals, states, root, width, max_run,
        branches, proposals.tokens.shape[1], num_warps=1,
    )  # fmt: skip


grow_trees = Operation(_launch, _reference)
