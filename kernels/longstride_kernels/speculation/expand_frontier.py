"""Writes a frontier's states into the lattice, and returns the next: their likeliest children.

`tokens` and `scores` are `gumbel_topk`'s for the frontier's nodes. States are numbered depth by depth,
from the root's 0. A child whose token is -1 can only fill a frontier up, and gets token 0.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import follow, pdl_options
from longstride_kernels.sampling.gumbel_topk import best_of
from longstride_kernels.tables import BRANCHES, MAX_RUN, Lattice


class Frontier(NamedTuple):
    """The nodes of one depth, at most BRANCHES for each entry. They are the last states so far."""

    tokens: Tensor  # [entries, nodes]
    scores: Tensor  # [entries, nodes] float32; the log-probability of the path
    ancestry: Tensor  # [entries, nodes, states] int8: 1 + the steps up to an ancestor, else 0
    features: Tensor | None  # [entries, nodes, H]; a child starts with its parent's

    @property
    def states(self) -> slice:
        _, nodes, end = self.ancestry.shape
        return slice(end - nodes, end)


def _reference(
    lattice: Lattice, frontier: Frontier, tokens: Tensor, scores: Tensor, width: int
) -> Frontier:
    count, states = len(frontier.scores), frontier.states
    tokens, scores = tokens.view(count, -1, BRANCHES), scores.view(count, -1, BRANCHES)
    paths, edges = (frontier.scores[:, :, None] + scores).flatten(1).topk(width)
    numbers = torch.arange(states.stop, states.stop + width, dtype=torch.int32).expand(count, -1)
    lattice.tokens[:, states], lattice.scores[:, states] = tokens, scores
    lattice.successors[:, states].flatten(1).fill_(-1).scatter_(1, edges, numbers)
    parents = edges[:, :, None] // BRANCHES
    above = frontier.ancestry.take_along_dim(parents, dim=1)
    itself = torch.eye(width, dtype=torch.int8).expand(count, -1, -1)
    return Frontier(
        F.relu(tokens.flatten(1).gather(1, edges)),
        paths,
        torch.cat([above + above.sign(), itself], dim=2),
        None if frontier.features is None else frontier.features.take_along_dim(parents, dim=1),
    )


@triton.jit(do_not_specialize=["states", "end"])
def _expand(
    lattice, tokens, scores, paths, ancestry, features,
    new_tokens, new_paths, new_ancestry, new_features, states, end,
    NODES: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BRANCHES: tl.constexpr,
    KEYS: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Every program ranks its entry's edges. It then writes one new node, and one old state."""
    follow(USE_PDL)
    node, entry = tl.program_id(0), tl.program_id(1)
    edge, rank = tl.arange(0, BRANCHES * BRANCHES)[None, :], tl.arange(0, BRANCHES)
    first, real = entry * NODES, edge < NODES * BRANCHES
    path = tl.load(paths + first + edge // BRANCHES, real, other=0)
    path += tl.load(scores + first * BRANCHES + edge, real, other=-float("inf"))
    best, edges = best_of(path, edge, BRANCHES)
    best, edges = best.reshape(BRANCHES), edges.reshape(BRANCHES)

    own = tl.sum(tl.where(rank == node, edges, 0))
    row, parent, key = entry * WIDTH + node, first + own // BRANCHES, tl.arange(0, KEYS)
    token = tl.load(tokens + first * BRANCHES + own)
    above = tl.load(ancestry + parent * end + key, key < end, other=0)
    if features is not None:
        column = tl.arange(0, BLOCK)
        feature = tl.load(features + parent * HIDDEN + column, column < HIDDEN)
        tl.store(new_features + row * HIDDEN + column, feature, column < HIDDEN)
    steps = above + ((above > 0) | (key == end + node)).to(tl.int8)
    tl.store(new_ancestry + row * (end + WIDTH) + key, steps, key < end + WIDTH)
    tl.store(new_tokens + row, tl.maximum(token, 0))
    tl.store(new_paths + entry * WIDTH + rank, best, rank == node)

    if node < NODES:
        source = (first + node) * BRANCHES + rank
        branches, chances = tl.load(tokens + source), tl.load(scores + source)
        taken = (edges[:, None] == node * BRANCHES + rank[None, :]) & (rank[:, None] < WIDTH)
        target = (entry * states + end - NODES + node) * BRANCHES + rank
        tl.store(lattice.successors + target, tl.max(tl.where(taken, end + rank[:, None], -1), 0))
        tl.store(lattice.tokens + target, branches)
        tl.store(lattice.scores + target, chances)


def _launch(
    lattice: Lattice, frontier: Frontier, tokens: Tensor, scores: Tensor, width: int
) -> Frontier:
    _, paths, ancestry, features = frontier
    count, nodes, end = ancestry.shape
    features = None if features is None else features.contiguous()
    hidden = 1 if features is None else features.shape[2]
    new = Frontier(
        tokens.new_empty(count, width),
        paths.new_empty(count, width),
        ancestry.new_empty(count, width, end + width),
        None if features is None else features.new_empty(count, width, hidden),
    )
    _expand[(width, count)](
        lattice, tokens, scores, paths, ancestry, features, *new, lattice.tokens.shape[1], end,
        nodes, width, hidden, BRANCHES, MAX_RUN * BRANCHES, triton.next_power_of_2(hidden),
        num_warps=1, **pdl_options(tokens.device),
    )  # fmt: skip
    return new


expand_frontier = Operation(_launch, _reference)
