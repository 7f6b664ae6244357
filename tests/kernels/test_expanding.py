import pytest
import torch

from longstride_kernels.speculation.expand_frontier import Frontier, expand_frontier
from longstride_kernels.tables import BRANCHES, Lattice
from tests.kernels.tables import STALE, full, in_each_dtype

COUNT, STATES = 3, 60


def start(features=None):
    shape = COUNT, STATES, BRANCHES
    roots = full(COUNT, 1), torch.zeros(COUNT, 1), torch.ones(COUNT, 1, 1, dtype=torch.int8)
    return Lattice(full(*shape), torch.zeros(shape), full(*shape)), Frontier(*roots, features)


def branches(nodes):
    scores, tokens = (2 * torch.randn(COUNT * nodes, 40)).log_softmax(1).topk(BRANCHES)
    return tokens.int(), scores


@in_each_dtype
@pytest.mark.parametrize(("width", "hidden"), [(1, 0), (3, 50), (8, 4096), (BRANCHES, 0)])
def test_a_frontier_holds_the_likeliest_paths_of_its_depth(compare, dtype, width, hidden):
    lattice, nodes = start()
    paths = {0: (0.0, [0])}  # for the last entry's states: the path's score and states
    for _ in range(3):
        parents = range(STATES)[nodes.states]
        features = torch.randn(COUNT, len(parents), hidden).to(dtype) if hidden else None
        nodes = nodes._replace(features=features)
        nodes = compare(expand_frontier, lattice, nodes, *branches(len(parents)), width)
        tokens, scores, successors = (table[-1].tolist() for table in lattice)
        edges = [(paths[p][0] + s, p, rank) for p in parents for rank, s in enumerate(scores[p])]
        for node, (score, parent, rank) in enumerate(sorted(edges, reverse=True)[:width]):
            state = successors[parent][rank]
            paths[state] = score, [state, *paths[parent][1]]
            assert state == parents.stop + node and nodes.tokens[-1, node] == tokens[parent][rank]
            assert nodes.scores[-1, node] == pytest.approx(score, abs=1e-4)
            ancestry = {key: up for key, up in enumerate(nodes.ancestry[-1, node].tolist()) if up}
            assert ancestry == {key: up for up, key in enumerate(paths[state][1], 1)}
        assert lattice.successors[:, nodes.states.start :].eq(STALE).all()


@pytest.mark.parametrize("width", [1, 3, BRANCHES])
@pytest.mark.parametrize("bad", [-torch.inf, torch.nan, -torch.nan])
def test_a_frontier_without_good_branches_is_still_a_tree(run_kernel, width, bad):
    lattice, nodes = start(torch.randn(COUNT, 1, 8))
    for depth in 1, 2:
        parents, rows = nodes.states, nodes.scores.numel()
        best = full(rows, BRANCHES, value=-1), torch.full((rows, BRANCHES), bad)
        nodes = run_kernel(expand_frontier.kernel, lattice, nodes, *best, width)
        assert nodes.tokens.eq(0).all() and nodes.features.isfinite().all()
        assert nodes.ancestry[:, :, 0].eq(depth + 1).all()
        for successors in lattice.successors[:, parents]:
            assert successors[successors >= 0].tolist() == [*range(STATES)[nodes.states]]
