import pytest
import torch

from longstride_kernels.speculation.expand_frontier import Frontier, expand_frontier
from longstride_kernels.tables import BRANCHES, Lattice
from tests.kernels.builders import STALE, full, in_each_dtype

NUM_TREES, NUM_STATES = 3, 60


def lattice_and_roots(features=None):
    shape = NUM_TREES, NUM_STATES, BRANCHES
    ancestry = torch.ones(NUM_TREES, 1, 1, dtype=torch.int8)
    roots = Frontier(full(NUM_TREES, 1), torch.zeros(NUM_TREES, 1), ancestry, features)
    return Lattice(full(*shape), torch.zeros(shape), full(*shape)), roots


def random_candidates(num_nodes):
    scores, tokens = (2 * torch.randn(NUM_TREES * num_nodes, 40)).log_softmax(1).topk(BRANCHES)
    return tokens.int(), scores


@in_each_dtype
@pytest.mark.parametrize(("width", "hidden"), [(1, 0), (3, 50), (8, 4096), (BRANCHES, 0)])
def test_a_frontier_holds_the_likeliest_paths_of_its_depth(compare, dtype, width, hidden):
    lattice, frontier = lattice_and_roots()
    paths = {0: (0.0, [0])}  # for the last entry's states: the path's score and states
    for _ in range(3):
        parents = range(NUM_STATES)[frontier.lattice_states]
        features = torch.randn(NUM_TREES, len(parents), hidden).to(dtype) if hidden else None
        frontier = frontier._replace(hidden_states=features)
        frontier = compare(
            expand_frontier, lattice, frontier, *random_candidates(len(parents)), width
        )
        tokens, scores, successors = (table[-1].tolist() for table in lattice)
        edges = [(paths[p][0] + s, p, rank) for p in parents for rank, s in enumerate(scores[p])]
        for node, (score, parent, rank) in enumerate(sorted(edges, reverse=True)[:width]):
            state = successors[parent][rank]
            paths[state] = score, [state, *paths[parent][1]]
            assert state == parents.stop + node
            assert frontier.tokens[-1, node] == tokens[parent][rank]
            assert frontier.path_scores[-1, node] == pytest.approx(score, abs=1e-4)
            ancestry = frontier.ancestry[-1, node].tolist()
            expected = {ancestor: distance for distance, ancestor in enumerate(paths[state][1], 1)}
            assert {s: distance for s, distance in enumerate(ancestry) if distance} == expected
        assert lattice.successors[:, frontier.lattice_states.start :].eq(STALE).all()


@pytest.mark.parametrize("width", [1, 3, BRANCHES])
@pytest.mark.parametrize("bad", [-torch.inf, torch.nan, -torch.nan])
def test_a_frontier_without_good_branches_is_still_a_tree(run_kernel, width, bad):
    lattice, frontier = lattice_and_roots(torch.randn(NUM_TREES, 1, 8))
    for depth in 1, 2:
        parents, rows = frontier.lattice_states, frontier.path_scores.numel()
        best = full(rows, BRANCHES, value=-1), torch.full((rows, BRANCHES), bad)
        frontier = run_kernel(expand_frontier.kernel, lattice, frontier, *best, width)
        assert frontier.tokens.eq(0).all() and frontier.hidden_states.isfinite().all()
        assert frontier.ancestry[:, :, 0].eq(depth + 1).all()
        for successors in lattice.successors[:, parents]:
            assert successors[successors >= 0].tolist() == [
                *range(NUM_STATES)[frontier.lattice_states]
            ]
