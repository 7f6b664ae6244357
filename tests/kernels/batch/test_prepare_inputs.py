import pytest
import torch

from longstride_kernels.batch.prepare_inputs import prepare_inputs
from longstride_kernels.speculation.validate_tree import validate_trees
from longstride_kernels.tables import MAX_RUN
from tests.kernels.builders import VOCAB_SIZE, Round, full


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_prepare_inputs_packs_chunks_and_trees(compare, page_size):
    tree = [(50, 0), (51, 0), (52, 2)]
    round = Round([(15, 1, tree), (4, 0, []), (14, 3, []), (0, 1, [(53, 0)])], page_size, padding=2)
    requests, batch, trees = round.requests, round.batch, round.trees
    scratch_start = round.scratch_start
    validate_trees.reference(requests, round.entries, round.proposals, trees, VOCAB_SIZE, MAX_RUN)
    compare(
        prepare_inputs,
        requests,
        batch,
        trees.chunk_starts,
        trees.chunk_lens,
        round.num_tokens,
        trees,
        scratch_start,
    )
    assert batch.positions.tolist() == [15, 16, 16, 17, 14, 15, 16, 0, 1, 0, 0]
    assert batch.tokens[[1, 2, 3, 8]].tolist() == [50, 51, 52, 53]
    assert batch.slot_mapping.tolist() == [
        *(round.kv_slot(0, 15), scratch_start + 1, scratch_start + 2, scratch_start + 3),
        *(round.kv_slot(2, position) for position in (14, 15, 16)),
        *(round.kv_slot(3, 0), scratch_start + 6, -1, -1),
    ]
    assert trees.node_rows[:7].tolist() == [0, 1, 2, 3, 6, 7, 8]
    assert trees.node_positions[:7].tolist() == [16, 17, 17, 18, 17, 1, 2]
    assert trees.node_future_indices[7:].eq(-1).all()


def test_prepare_inputs_with_every_entry_in_use_and_few_rows_of_logits(compare):
    round = Round([(entry, 2, []) for entry in range(16)], padding=0).prepare()
    trees = round.trees._replace(node_rows=full(16), node_future_indices=full(16))
    compare(
        prepare_inputs,
        round.requests,
        round.batch,
        trees.chunk_starts,
        trees.chunk_lens,
        32,
        trees,
        0,
    )
    assert trees.node_future_indices.tolist() == round.future_indices


@pytest.mark.parametrize("shift", [0, 1])
def test_prepare_inputs_for_a_drafter(compare, shift):
    round = Round([(4, 0, []), (14, 5, [])])
    requests, batch, entries = round.requests, round.batch, round.entries
    starts = requests.num_computed_tokens[entries.future_indices]
    compare(
        prepare_inputs,
        requests,
        batch,
        starts,
        entries.chunk_lens,
        round.num_tokens,
        None,
        0,
        shift,
    )
    assert torch.equal(
        batch.tokens[:5], requests.tokens[round.future_indices[1], 14 + shift : 19 + shift]
    )
