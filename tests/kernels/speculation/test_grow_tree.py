import math

import pytest

from longstride_kernels.speculation.grow_tree import grow_trees
from longstride_kernels.tables import BRANCHES, MAX_RUN
from tests.kernels.builders import (
    MAX_NODES,
    ROUND,
    STALE,
    empty_lattice,
    empty_proposals,
    ints,
    make_entries,
    make_requests,
    path_to,
)
from tests.kernels.speculation.lattices import NUM_STATES, all_paths, random_lattice


def grown_paths(proposals, entry):
    nodes = range(1, proposals.num_drafts[entry] + 1)
    tree = [(int(proposals.tokens[entry, n]), int(proposals.parents[entry, n])) for n in nodes]
    return [tuple(tree[ancestor - 1][0] for ancestor in path_to(tree, node)[1:]) for node in nodes]


@pytest.mark.parametrize(
    ("root_state", "max_children", "max_run", "min_score"),
    [(0, BRANCHES, 4, -math.inf), (0, 1, MAX_RUN, -math.inf), (1, 3, MAX_RUN, -4.0)],
)
def test_grow_trees_takes_the_best_paths(compare, root_state, max_children, max_run, min_score):
    budgets, tokens_left = [MAX_NODES - 1, 1, 0, 20, 20, 20], [99, 99, 99, 1, 2, 3]
    lattice, entries = random_lattice(6), make_entries([1] * 6, budgets, min_score)
    requests, proposals = make_requests(), empty_proposals()
    future_indices = entries.future_indices[:6]
    requests.num_computed_tokens[future_indices], requests.num_tokens[future_indices] = 9, 10
    requests.max_lens[future_indices] = 10 + ints(tokens_left)
    compare(grow_trees, lattice, requests, entries, proposals, root_state, max_children, max_run)
    assert proposals.rounds[:6].tolist() == [ROUND if budget else STALE for budget in budgets]
    for entry in 0, 1, 3, 4, 5:
        paths = all_paths(
            lattice, entry, root_state, min(max_run, tokens_left[entry]) - 1, max_children
        )
        best = sorted(
            (path for path in paths if paths[path] > min_score), key=paths.get, reverse=True
        )
        assert grown_paths(proposals, entry) == best[: budgets[entry]]
        assert proposals.positions[entry] == 9


def test_grow_trees_with_certain_tied_and_missing_tokens(compare):
    lattice, proposals = empty_lattice(3, NUM_STATES + MAX_RUN), empty_proposals()
    lattice.tokens[:2, 0, :2], lattice.successors[:, 0] = ints([5, 6]), 0
    lattice.scores[0, 0, 0], lattice.scores[1, 0, :2] = 0, -1
    entries = make_entries([1] * 3, [MAX_NODES - 1, 6, 6])
    compare(grow_trees, lattice, make_requests(), entries, proposals, 0, BRANCHES, MAX_RUN)
    assert grown_paths(proposals, 0) == [(5,) * depth for depth in range(1, MAX_RUN)]
    assert grown_paths(proposals, 1) == [(5,), (6,), (5, 5), (5, 6), (6, 5), (6, 6)]
    assert grown_paths(proposals, 2) == []
