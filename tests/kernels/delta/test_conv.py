import pytest
import torch

from longstride_kernels.delta.conv import delta_conv
from tests.kernels.builders import Round, in_each_dtype, random_tree
from tests.kernels.delta.layer import SMALL, ask_for_snapshots, random_layer


@in_each_dtype
@pytest.mark.parametrize("sizes", [SMALL, (1, 1, 8, 8, 2)])
def test_prefixes_nodes_and_saved_inputs_match_the_reference(compare, dtype, sizes):
    specs = [(9, 1, random_tree(9)), (4, 0, []), (7, 6, []), (0, 2, []), (3, 1, [])]
    round = ask_for_snapshots(Round(specs, padding=2).prepare(), [11, 4, 9, 1, 3])
    inputs, weights, state = random_layer(round, sizes, dtype)
    inputs.qkv[9, -1], inputs.a[2], inputs.a[3] = torch.inf, -12, 30
    prefix_rows = [10, 11, 12, 13, 14, 16]

    def defined(rows, inputs, weights, state, *_):
        return [x[prefix_rows] for x in rows], state

    args = inputs, weights, state.layer(0), round.batch, round.scratch_start
    compare(delta_conv, *args, defined=defined)
