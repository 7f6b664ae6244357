import copy

import torch

from longstride_kernels.delta.conv import delta_conv
from longstride_kernels.delta.prefill import delta_prefill
from tests.kernels.builders import NUM_ENTRIES, Round, in_each_dtype, random_tree
from tests.kernels.delta.layer import (
    QWEN,
    SMALL,
    ask_for_snapshots,
    assert_near,
    follow,
    random_layer,
)

SPECS = [(9, 1, random_tree(3)), (7, 140, []), (4, 0, []), (0, 65, []), (20, 2, []), (5, 4, [])]
# In the middle of a block, at the root, before the chunk and after the root.
SNAPSHOT_POSITIONS = [0, 7 + 70, 0, 64, 20, 9]


def prefill_args(sizes, dtype):
    round = ask_for_snapshots(Round(SPECS).prepare(), SNAPSHOT_POSITIONS)
    inputs, weights, state = random_layer(round, sizes, dtype)
    state = state.layer(0)
    operands = delta_conv.reference(inputs, weights, state, round.batch, round.scratch_start)
    return round, inputs, (inputs.z, operands, weights, state, round.batch)


def test_it_matches_the_reference(compare, device):
    def defined(out, z, operands, weights, state, batch):
        return out[4:143], out[144:208], state

    compare(delta_prefill, *prefill_args(SMALL, torch.float32)[2], defined=defined)


@in_each_dtype
def test_outputs_states_and_snapshots_are_those_of_the_recurrence(run_kernel, dtype):
    round, inputs, args = prefill_args(QWEN, dtype)
    _, _, weights, state, batch = args
    before = copy.deepcopy(state)
    out = run_kernel(delta_prefill.kernel, *args)

    def after(entry, num_tokens):
        rows = batch.query_starts[entry] + torch.arange(num_tokens)
        return rows, *follow(before, round.future_indices[entry], inputs, weights, rows)

    for entry in 1, 3, 4, 5:
        rows, outputs, recurrent, _ = after(entry, SPECS[entry][1] - 1)
        assert_near(out[rows], outputs, dtype)
        assert_near(state.recurrent[round.future_indices[entry]], recurrent, dtype)
    for entry, num_tokens in (1, 70), (3, 64):
        *_, recurrent, conv = after(entry, num_tokens)
        assert_near(state.recurrent[NUM_ENTRIES + entry], recurrent, dtype)
        assert torch.equal(state.conv[NUM_ENTRIES + entry], conv)
    assert (state.recurrent != before.recurrent).flatten(1).any(1).sum() == 6
