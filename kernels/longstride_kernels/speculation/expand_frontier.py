"""`expand_frontier` is one step of a drafter's beam search.

It writes the frontier's nodes into the lattice as states, and returns the next frontier: their
`width` likeliest children.

    tokens    [num_trees * num_nodes, BRANCHES] each node's candidates, from `gumbel_topk`
    scores    [num_trees * num_nodes, BRANCHES] float32; their log-probabilities
    width     the nodes in the next frontier, from `num_nodes` up to BRANCHES
    returns   a `Frontier` of `width` nodes for each entry

States are numbered depth by depth, and the root's is 0. A candidate of -1 is taken only to fill a
frontier up, and then gets token 0.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options
from longstride_kernels.sampling.gumbel_topk import rowwise_topk
from longstride_kernels.tables import BRANCHES, MAX_RUN, Lattice


class Frontier(NamedTuple):
    """The nodes that a drafter expands at one depth: the last `num_nodes` of the states so far."""

    tokens: Tensor  # [num_trees, num_nodes]
    path_scores: Tensor  # [num_trees, num_nodes] float32; the log-probability of the node's path
    # [num_trees, num_nodes, states so far] int8: 1 for the node's own state, 2 for its parent's,
    # and so on, and 0 for a state that is not on its path.
    ancestry: Tensor
    hidden_states: Tensor | None  # [num_trees, num_nodes, hidden]; a child gets its parent's

    @property
    def lattice_states(self) -> slice:
        """The states of the lattice that belong to these nodes."""
        _, num_nodes, end = self.ancestry.shape
        return slice(end - num_nodes, end)


def _reference(
    lattice: Lattice, frontier: Frontier, tokens: Tensor, scores: Tensor, width: int
) -> Frontier:
    num_trees, states = len(frontier.path_scores), frontier.lattice_states
    tokens, scores = tokens.view(num_trees, -1, BRANCHES), scores.view(num_trees, -1, BRANCHES)
    path_scores, edges = (frontier.path_scores[:, :, None] + scores).flatten(1).topk(width)
    child_states = torch.arange(states.stop, states.stop + width, dtype=torch.int32)
    lattice.tokens[:, states], lattice.scores[:, states] = tokens, scores
    successors = lattice.successors[:, states].flatten(1)
    successors.fill_(-1).scatter_(1, edges, child_states.expand(num_trees, -1))
    parents = edges[:, :, None] // BRANCHES
    parent_ancestry = frontier.ancestry.take_along_dim(parents, dim=1)
    identity = torch.eye(width, dtype=torch.int8).expand(num_trees, -1, -1)
    return Frontier(
        F.relu(tokens.flatten(1).gather(1, edges)),
        path_scores,
        torch.cat([parent_ancestry + parent_ancestry.sign(), identity], dim=2),
        None
        if frontier.hidden_states is None
        else frontier.hidden_states.take_along_dim(parents, dim=1),
    )


@triton.jit(do_not_specialize=["max_states", "num_states"])
def _expand_frontier_kernel(
    lattice, tokens_ptr, scores_ptr, path_scores_ptr, ancestry_ptr, hidden_ptr,
    new_tokens_ptr, new_path_scores_ptr, new_ancestry_ptr, new_hidden_ptr, max_states, num_states,
    NUM_NODES: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BRANCHES: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_H: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program ranks all its entry's edges, then writes one new node and one old node's state.

    An edge is a node with one of its candidates, numbered `node * BRANCHES + branch`.
    """
    pdl_launch_and_wait(USE_PDL)
    node, entry = tl.program_id(0), tl.program_id(1)
    edges, ranks = tl.arange(0, BRANCHES * BRANCHES)[None, :], tl.arange(0, BRANCHES)
    first_row, mask = entry * NUM_NODES, edges < NUM_NODES * BRANCHES
    path_scores = tl.load(path_scores_ptr + first_row + edges // BRANCHES, mask=mask, other=0)
    path_scores += tl.load(
        scores_ptr + first_row * BRANCHES + edges, mask=mask, other=-float("inf")
    )
    top_scores, top_edges = rowwise_topk(path_scores, edges, BRANCHES)
    top_scores, top_edges = top_scores.reshape(BRANCHES), top_edges.reshape(BRANCHES)

    # Node i of the new frontier comes from the edge of rank i.
    edge = tl.sum(tl.where(ranks == node, top_edges, 0))
    new_row, parent_row = entry * WIDTH + node, first_row + edge // BRANCHES
    states = tl.arange(0, BLOCK_S)
    token = tl.load(tokens_ptr + first_row * BRANCHES + edge)
    parent_ptrs = ancestry_ptr + parent_row * num_states + states
    parent_ancestry = tl.load(parent_ptrs, states < num_states, other=0)
    if hidden_ptr is not None:
        cols = tl.arange(0, BLOCK_H)
        hidden_states = tl.load(hidden_ptr + parent_row * HIDDEN + cols, cols < HIDDEN)
        tl.store(new_hidden_ptr + new_row * HIDDEN + cols, hidden_states, cols < HIDDEN)
    on_path = (parent_ancestry > 0) | (states == num_states + node)
    ancestry = parent_ancestry + on_path.to(tl.int8)
    ancestry_ptrs = new_ancestry_ptr + new_row * (num_states + WIDTH) + states
    tl.store(ancestry_ptrs, ancestry, states < num_states + WIDTH)
    tl.store(new_tokens_ptr + new_row, tl.maximum(token, 0))
    tl.store(new_path_scores_ptr + entry * WIDTH + ranks, top_scores, ranks == node)

    # Node i of the old frontier becomes a state, whose chosen edges lead to the new nodes.
    if node < NUM_NODES:
        src = (first_row + node) * BRANCHES + ranks
        tokens, scores = tl.load(tokens_ptr + src), tl.load(scores_ptr + src)
        chosen = (top_edges[:, None] == node * BRANCHES + ranks[None, :]) & (ranks[:, None] < WIDTH)
        dst = (entry * max_states + num_states - NUM_NODES + node) * BRANCHES + ranks
        successors_ptrs = lattice.successors + dst
        tl.store(successors_ptrs, tl.max(tl.where(chosen, num_states + ranks[:, None], -1), 0))
        tl.store(lattice.tokens + dst, tokens)
        tl.store(lattice.scores + dst, scores)


def _launch(
    lattice: Lattice, frontier: Frontier, tokens: Tensor, scores: Tensor, width: int
) -> Frontier:
    _, path_scores, ancestry, hidden_states = frontier
    num_trees, num_nodes, num_states = ancestry.shape
    hidden_states = None if hidden_states is None else hidden_states.contiguous()
    hidden = 1 if hidden_states is None else hidden_states.shape[2]
    children = Frontier(
        tokens.new_empty(num_trees, width),
        path_scores.new_empty(num_trees, width),
        ancestry.new_empty(num_trees, width, num_states + width),
        None if hidden_states is None else hidden_states.new_empty(num_trees, width, hidden),
    )
    _expand_frontier_kernel[(width, num_trees)](
        lattice, tokens, scores, path_scores, ancestry, hidden_states, *children,
        lattice.tokens.shape[1], num_states,
        NUM_NODES=num_nodes, WIDTH=width, HIDDEN=hidden, BRANCHES=BRANCHES,
        BLOCK_S=MAX_RUN * BRANCHES, BLOCK_H=triton.next_power_of_2(hidden),
        num_warps=1, **pdl_options(tokens.device),
    )  # fmt: skip
    return children


expand_frontier = Operation(_launch, _reference)
