import pytest
import torch

from longstride_kernels.delta.conv import delta_conv
from longstride_kernels.delta.tree import _MAX_WALKS, delta_tree
from longstride_kernels.tables import MAX_RUN
from tests.kernels.builders import Round, chain, in_each_dtype, path_to, random_tree
from tests.kernels.delta.layer import QWEN, SMALL, assert_near, follow, random_layer


def tree_args(round, inputs, weights, state):
    delta_conv.reference(inputs, weights, state, round.batch, round.scratch_start)
    out = torch.zeros_like(inputs.z)
    return out, inputs.z, weights, state, round.batch, round.scratch_start


def along_each_path(round, inputs, weights, state):
    outputs = []
    for entry, (_, chunk_len, tree) in enumerate(round.specs):
        for node in range(chunk_len + len(tree)):
            rows = round.batch.query_starts[entry] + torch.tensor(path_to(tree, node))
            outputs.append(follow(state, round.future_indices[entry], inputs, weights, rows)[0][-1])
    return torch.stack(outputs)


@in_each_dtype
@pytest.mark.parametrize("sizes", [SMALL, QWEN])
def test_each_node_gets_the_recurrence_along_its_path(compare, dtype, sizes):
    specs = [(9, 1, random_tree(40)), (4, 0, []), (7, 1, chain(range(6))), (3, 1, [])]
    round = Round(specs).prepare()
    inputs, weights, state = random_layer(round, sizes, dtype)
    layer, before = (inputs, weights, state.layer(0)), state.recurrent.clone()
    out, *args = tree_args(round, *layer)
    compare(delta_tree, out, *args)
    assert_near(out[: round.num_unpadded], along_each_path(round, *layer), dtype)
    assert torch.equal(state.recurrent, before)


def test_trees_among_prefixes_with_fewer_scratch_rows_than_tokens(compare):
    specs = [(9, 1, random_tree(17)), (0, 37, []), (7, 1, chain(range(4))), (5, 2, [])]
    round = Round(specs).prepare()
    inputs, weights, state = random_layer(round, SMALL, torch.float32)
    state, num_nodes = state.layer(0), sum(1 + len(tree) for _, _, tree in specs)
    state = state._replace(node_inputs=state.node_inputs[:num_nodes])
    out, *args = tree_args(round, inputs, weights, state)
    compare(delta_tree, out, *args)
    assert out.any(1).sum() == num_nodes


def test_more_nodes_than_are_walked_at_once(compare):
    round = Round([(9, 1, [(token, 0) for token in range(43)])] * 3).prepare()
    assert round.num_unpadded > _MAX_WALKS
    inputs, weights, state = random_layer(round, (1, 2, 16, 16, 4), torch.float32)
    compare(delta_tree, *tree_args(round, inputs, weights, state.layer(0)))


@in_each_dtype
def test_a_deep_chain_of_one_repeated_token_stays_accurate(run_kernel, dtype):
    round = Round([(9, 1, chain([5] * (MAX_RUN - 1)))], padding=0).prepare()
    inputs, weights, state = random_layer(round, QWEN, dtype)
    inputs.qkv.mul_(0.05).add_(torch.randn(inputs.qkv.shape[1])), inputs.b.add_(4)
    layer = inputs, weights, state.layer(0)
    out, *args = tree_args(round, *layer)
    run_kernel(delta_tree.kernel, out, *args)
    assert_near(out, along_each_path(round, *layer), dtype)


def test_a_draft_that_is_not_finite_spoils_no_other_branch(compare, device):
    round = Round([(9, 1, [(1, 0), (2, 0), (3, 2)]), (5, 1, [])], padding=1).prepare()
    inputs, weights, state = random_layer(round, SMALL, torch.float32)
    for projected in inputs:
        projected[[1, -1]] = torch.nan  # Node 1, and the padding.
    out, *args = tree_args(round, inputs, weights, state.layer(0))
    compare(delta_tree, out, *args)
    assert out[:5].isnan().any(1).tolist() == [False, True, False, False, False]
