import pytest
import torch

from longstride_kernels.speculation.validate_tree import validate_trees
from longstride_kernels.tables import FINISH_STOP, MAX_RUN
from tests.kernels.builders import MAX_NODES, ROUND, VOCAB_SIZE, Round, chain, path_to, random_tree


def validate(compare, round, max_run=MAX_RUN):
    """Run `validate_trees`, and return the number of drafts that each entry keeps."""

    def defined_nodes(_, requests, entries, proposals, trees, *limits):
        sizes = list(enumerate((trees.num_drafts + 1).tolist()))
        return (
            (requests, entries, proposals, trees.chunk_starts, trees.chunk_lens, trees.num_drafts),
            [(trees.tokens[e, 1:n], trees.parents[e, 1:n], trees.depths[e, :n]) for e, n in sizes],
            [trees.ancestry[e, :n] for e, n in sizes if n > 1],
        )

    tables = round.requests, round.entries, round.proposals, round.trees
    compare(validate_trees, *tables, VOCAB_SIZE, max_run, defined=defined_nodes)
    return round.trees.num_drafts[: len(round.specs)].tolist()


def test_validate_trees_copies_good_trees(compare):
    trees = [
        random_tree(MAX_NODES - 1),
        chain(range(MAX_RUN - 1)),
        [(0, 0), (VOCAB_SIZE - 1, 0)],
        [],
    ]
    round = Round([(9, 1, tree) for tree in trees])
    assert validate(compare, round) == [len(tree) for tree in trees]
    for entry, tree in enumerate(trees[:-1]):
        for node in range(len(tree) + 1):
            path, expected = path_to(tree, node), [0] * MAX_NODES
            for distance, ancestor in enumerate(reversed(path[1:]), 1):
                expected[ancestor] = distance
            assert round.trees.ancestry[entry, node].tolist() == expected
            assert round.trees.depths[entry, node] == len(path) - 1


BAD_VALUES = {
    "rounds": [ROUND - 1, ROUND + 1, -1],
    "positions": [8, 10, -1],
    "num_drafts": [0, -1, 7, MAX_NODES, 2**31 - 1, -(2**31)],
    "tokens": [-1, VOCAB_SIZE, 2**31 - 1, -(2**31)],
    "parents": [-1, 6, 7, MAX_NODES, 2**31 - 1, -(2**31)],
}


@pytest.mark.parametrize("field", BAD_VALUES)
def test_validate_trees_reduces_a_bad_tree_to_its_root(compare, field):
    values = BAD_VALUES[field]
    round = Round([(9, 1, random_tree(6)) for _ in range(len(values) + 1)])
    table = getattr(round.proposals, field)
    (table[:, 6] if table.dim() == 2 else table)[: len(values)] = torch.tensor(values)
    assert validate(compare, round) == [0] * len(values) + [6]
    assert round.trees.chunk_lens[: len(values)].eq(1).all()


def test_validate_trees_refuses_cycles_deep_paths_and_unplanned_trees(compare):
    cycle, fine = [(1, 2), (1, 1)], chain(range(3))
    trees = [cycle, chain(range(4)), chain(range(MAX_NODES - 1)), fine, fine, fine]
    round = Round([(9, 1, tree) for tree in trees] + [(9, 2, fine)])
    round.requests.finished[round.future_indices[3]] = FINISH_STOP
    round.entries.max_drafts[4] = 0
    assert validate(compare, round, max_run=4) == [0, 0, 0, 0, 0, 3, 0]
    assert round.trees.chunk_lens[:8].tolist() == [1, 1, 1, 0, 1, 1, 2, 0]
