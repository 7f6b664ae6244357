import copy

import pytest

from longstride_kernels.delta.step import delta_step
from tests.kernels.builders import NUM_ENTRIES, Round, in_each_dtype
from tests.kernels.delta.layer import (
    QWEN,
    SMALL,
    ask_for_snapshots,
    assert_near,
    follow,
    random_layer,
)


@in_each_dtype
@pytest.mark.parametrize("sizes", [SMALL, QWEN])
def test_lone_roots_advance_their_states_in_place(compare, dtype, sizes):
    round = Round([(9, 1, []), (4, 0, []), (7, 1, [])], padding=2).prepare()
    ask_for_snapshots(round, [11, 5, 8])
    inputs, weights, state = random_layer(round, sizes, dtype)
    state, before = state.layer(0), copy.deepcopy(state.layer(0))

    def defined(out, inputs, weights, state, *_):
        saved = state.conv, state.root_conv, state.node_inputs, state.has_stepped
        return out[:2], state.recurrent.to(dtype), saved

    args = inputs, weights, state, round.batch, round.scratch_start
    out = compare(delta_step, *args, defined=defined)
    outputs, recurrent, _ = follow(before, round.future_indices[2], inputs, weights, [1])
    assert_near(out[1:2], outputs, dtype)
    assert_near(state.recurrent[NUM_ENTRIES + 2], recurrent, dtype)
    assert (state.recurrent != before.recurrent).flatten(1).any(1).sum() == 3
