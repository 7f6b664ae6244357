import copy

import pytest
import torch

from longstride_kernels.delta.commit import commit_state
from longstride_kernels.delta.conv import delta_conv
from longstride_kernels.delta.prefill import delta_prefill
from longstride_kernels.delta.step import delta_step
from tests.kernels.builders import ACCEPTED_PATH, NUM_ENTRIES, Round, accepted_round, in_each_dtype
from tests.kernels.delta.layer import (
    QWEN,
    SMALL,
    ask_for_snapshots,
    assert_near,
    follow,
    random_layer,
)


def forward_and_commit(compare, round, sizes, dtype, in_place=False):
    """Run two layers and commit. Return a function that checks a state against the recurrence."""
    inputs, weights, state = random_layer(round, sizes, dtype, num_layers=2)
    before, batch = copy.deepcopy(state), round.batch
    for layer in map(state.layer, range(2)):
        if in_place:
            delta_step.reference(inputs, weights, layer, batch, round.scratch_start)
        else:
            operands = delta_conv.reference(inputs, weights, layer, batch, round.scratch_start)
            delta_prefill.reference(inputs.z, operands, weights, layer, batch)
    compare(commit_state, state, batch, round.accepted, round.paths, round.scratch_start)

    def check(entry, offsets, snapshot=False):
        future_index, start = round.future_indices[entry], int(batch.query_starts[entry])
        index = NUM_ENTRIES + entry if snapshot else future_index
        recurrent, conv = before.recurrent[1, index], before.conv[1, index]
        if rows := [start + offset for offset in offsets]:
            _, recurrent, conv = follow(before.layer(1), future_index, inputs, weights, rows)
        assert_near(state.recurrent[1, index], recurrent, dtype)
        assert torch.equal(state.conv[1, index], conv)

    return check


@in_each_dtype
@pytest.mark.parametrize("sizes", [SMALL, QWEN])
def test_states_and_snapshots_follow_the_accepted_paths(compare, dtype, sizes):
    round = ask_for_snapshots(accepted_round(), [14, 32, 3, 140])
    check = forward_and_commit(compare, round, sizes, dtype)
    check(0, ACCEPTED_PATH)
    check(0, ACCEPTED_PATH[:2], snapshot=True)
    check(1, [0])
    check(1, [], snapshot=True)  # The run stopped before its position.
    check(2, [])
    check(2, [], snapshot=True)
    check(3, range(140))
    check(3, range(140), snapshot=True)


def test_a_root_that_a_grammar_holds_back_changes_nothing(compare, device):
    round = ask_for_snapshots(Round([(9, 1, [(1, 0)]), (4, 3, [])]).prepare(), [10, 7])
    round.accepted.num_committed[:2] = torch.tensor([0, 2])
    check = forward_and_commit(compare, round, SMALL, torch.float32)
    check(0, [])
    check(1, [0, 1])
    for entry in range(2):
        check(entry, [], snapshot=True)


def test_a_root_that_has_stepped_is_not_replayed(compare, device):
    round = ask_for_snapshots(Round([(9, 1, [])]).prepare(), [10])
    round.accepted.num_committed[0] = 1
    check = forward_and_commit(compare, round, SMALL, torch.float32, in_place=True)
    check(0, [0])
    check(0, [0], snapshot=True)
