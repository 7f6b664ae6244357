import pytest
import torch

from longstride_kernels.elementwise.combine import SplitK
from longstride_kernels.speculation.select_candidates import Codebooks, select_candidates
from longstride_kernels.tables import BRANCHES
from tests.kernels.builders import VOCAB_SIZE, empty_lattice, ints

RANK = 24


def inputs(num_trees, depth, top_k):
    """The lattice has a spare state, and the codebooks are in 16 bits, as when serving."""
    scores, tokens = torch.randn(num_trees * depth, VOCAB_SIZE).log_softmax(1).topk(BRANCHES)
    lattice, roots = empty_lattice(num_trees, 2 + (depth - 1) * top_k), ints(range(num_trees)) + 5
    projected = SplitK(torch.randn(num_trees, depth, 2, RANK))
    codebooks = Codebooks(*(torch.randn(2, VOCAB_SIZE, RANK) / 2).half())
    return lattice, roots, tokens.int(), scores, projected, codebooks, top_k


@pytest.mark.parametrize(("depth", "top_k"), [(2, BRANCHES), (3, 3), (1, 3)])
def test_each_state_shares_out_its_candidates_probability(compare, depth, top_k):
    lattice, _, tokens, scores, *_ = args = inputs(2, depth, top_k)
    compare(select_candidates, *args)
    state = 0
    for row in range(depth, 2 * depth):  # along a path of second choices in the second tree
        offered, offered_scores, successors = (table[1, state] for table in lattice)
        assert sorted(offered[:top_k]) == sorted(tokens[row, :top_k])
        assert (offered_scores[:-1] >= offered_scores[1:]).all()
        torch.testing.assert_close(offered_scores.logsumexp(0), scores[row, :top_k].logsumexp(0))
        state = successors[1]
    assert state == -1


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_fault_empties_only_the_states_that_it_reaches(compare, bad):
    lattice, _, tokens, scores, projected, *_ = args = inputs(3, 2, 3)
    tokens[0], scores[0] = -1, -torch.inf  # as `gumbel_topk` reports NaN
    projected.values[1, 1, 0, 0] = bad
    tokens[4, 2:], scores[4, 2:] = -1, -torch.inf  # too few finite logits
    compare(select_candidates, *args)
    assert not lattice.scores.isnan().any()
    branches = (lattice.tokens[:, :4] >= 0).sum(2).tolist()
    assert branches == [[0, 0, 0, 0], [3, 0, 0, 0], [2, 3, 3, 0]]
