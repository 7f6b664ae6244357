"""`grow_trees` grows each entry's tree from its lattice, likeliest path first, into `Proposals`.

    root_state     the state that lists the root's children
    max_children   the most branches of any state to follow
    max_run        the most tokens in a run through the tree

A tree ends when it has `Entries.max_drafts` drafts, or when no path is left above
`Entries.min_score`. No run through it exceeds the tokens that the request may still emit.
"""

import heapq

import torch
import triton
import triton.language as tl

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Entries, Lattice, Proposals, Requests, positive_counts


def _reference(
    lattice: Lattice, requests: Requests, entries: Entries, proposals: Proposals,
    root_state: int, max_children: int, max_run: int,
) -> None:  # fmt: skip
    for entry, max_drafts in positive_counts(entries.max_drafts[: len(lattice.tokens)]):
        future_index, min_score = int(entries.future_indices[entry]), float(entries.min_score)
        tokens_left = int(requests.max_lens[future_index] - requests.num_tokens[future_index])
        max_depth = min(max_run, tokens_left) - 1
        tokens, scores, successors = (table[entry].tolist() for table in lattice)
        drafts: list[tuple[int, int]] = []  # (token, parent)
        # A candidate is (cost, parent, the parent's cost, depth, state, branch). A cost is the
        # negated score of a path.
        heap = [(-scores[root_state][0], 0, 0.0, 1, root_state, 0)] if max_depth > 0 else []
        while heap and len(drafts) < max_drafts and -heap[0][0] > min_score:
            cost, parent, parent_cost, depth, state, branch = heapq.heappop(heap)
            drafts.append((tokens[state][branch], parent))
            if branch + 1 < max_children:
                sibling_cost = parent_cost - scores[state][branch + 1]
                heapq.heappush(heap, (sibling_cost, parent, parent_cost, depth, state, branch + 1))
            if (successor := successors[state][branch]) >= 0 and depth < max_depth:
                child_cost = cost - scores[successor][0]
                heapq.heappush(heap, (child_cost, len(drafts), cost, depth + 1, successor, 0))
        tree = torch.tensor(drafts, dtype=torch.int32).view(-1, 2)
        proposals.tokens[entry, 1 : len(drafts) + 1] = tree[:, 0]
        proposals.parents[entry, 1 : len(drafts) + 1] = tree[:, 1]
        proposals.num_drafts[entry] = len(drafts)
        proposals.positions[entry] = requests.num_computed_tokens[future_index]
        proposals.rounds[entry] = entries.round[0]


@triton.jit(do_not_specialize=["num_states", "root_state", "max_children", "max_run"])
def _grow_trees_kernel(
    lattice, requests, entries, proposals, num_states, root_state, max_children, max_run,
    BRANCHES: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(0)
    max_drafts = tl.load(entries.max_drafts + entry)
    if max_drafts > 0:
        future_index = tl.load(entries.future_indices + entry)
        min_score = tl.load(entries.min_score)
        max_len = tl.load(requests.max_lens + future_index)
        tokens_left = max_len - tl.load(requests.num_tokens + future_index)
        max_depth = tl.minimum(max_run, tokens_left) - 1
        base = entry * num_states * BRANCHES
        tokens_ptr, scores_ptr = lattice.tokens + base, lattice.scores + base

        # Each node has one candidate: its best child that is not in the tree yet. A candidate is
        # stored as edge * 64 + depth, where an edge is state * BRANCHES + branch.
        nodes = tl.arange(0, N)
        node_scores = tl.zeros([N], tl.float32)
        candidates = tl.zeros([N], tl.int32) + (root_state * BRANCHES * 64 + 1)
        score = tl.load(scores_ptr + root_state * BRANCHES, max_depth > 0, other=-float("inf"))
        candidate_scores = tl.where(nodes == 0, score, -float("inf"))
        parent, num_drafts = max_drafts * 0, max_drafts * 0
        while (num_drafts < max_drafts) & (score > min_score):
            num_drafts += 1  # This is also the new node's number.
            candidate = tl.sum(tl.where(nodes == parent, candidates, 0))
            edge, depth = candidate >> 6, candidate & 63
            successor = tl.load(lattice.successors + base + edge)
            sibling_score = tl.load(
                scores_ptr + edge + 1, edge % BRANCHES + 1 < max_children, other=-float("inf")
            )
            has_child = (successor >= 0) & (depth < max_depth)
            child_ptr = scores_ptr + successor * BRANCHES
            child_score = tl.load(child_ptr, mask=has_child, other=-float("inf"))
            tl.store(proposals.tokens + entry * N + num_drafts, tl.load(tokens_ptr + edge))
            tl.store(proposals.parents + entry * N + num_drafts, parent)

            # The parent now offers the new node's next sibling, and the new node its best child.
            is_parent = nodes == parent
            candidate_scores = tl.where(is_parent, node_scores + sibling_score, candidate_scores)
            is_new = nodes == num_drafts
            candidate_scores = tl.where(is_new, score + child_score, candidate_scores)
            candidates = tl.where(is_parent, candidate + 64, candidates)
            candidates = tl.where(is_new, successor * BRANCHES * 64 + depth + 1, candidates)
            node_scores = tl.where(is_new, score, node_scores)
            score, parent = tl.max(candidate_scores, 0, return_indices=True)
        tl.store(proposals.num_drafts + entry, num_drafts)
        tl.store(proposals.positions + entry, tl.load(requests.num_computed_tokens + future_index))
        tl.store(proposals.rounds + entry, tl.load(entries.round))


def _launch(
    lattice: Lattice, requests: Requests, entries: Entries, proposals: Proposals,
    root_state: int, max_children: int, max_run: int,
) -> None:  # fmt: skip
    num_trees, num_states, num_branches = lattice.tokens.shape
    _grow_trees_kernel[(num_trees,)](
        lattice, requests, entries, proposals, num_states, root_state, max_children, max_run,
        BRANCHES=num_branches, N=proposals.tokens.shape[1], num_warps=1,
    )  # fmt: skip


grow_trees = Operation(_launch, _reference)
