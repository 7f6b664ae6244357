"""A DeltaNet layer's state over a long request, against a float32 recurrence."""

import itertools
import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

from longstride.layers.attention.delta_state import DeltaStateSpec, gated_delta_rule
from longstride.layers.forward_batch import ForwardMode, PagedBatch
from longstride.layers.kv_pool import KVPool, PoolSize
from tests.kernels.builders import NUM_ENTRIES, Round, chain
from tests.kernels.delta.layer import (
    QWEN,
    random_projection,
    random_weights,
    recurrence,
    split_projection,
)

# Each is a mode, its chunk, its drafts and the tokens that a round commits.
PREFILL, TREES, PLAIN = (
    (ForwardMode.MIXED, 200, 0, 200),
    (ForwardMode.VERIFY, 1, 31, 8),
    (ForwardMode.DECODE, 1, 0, 1),
)


def state_errors(kind, num_tokens, device):
    """Return the worst head's relative error after each eighth of the tokens."""
    mode, chunk_len, num_drafts, num_committed = kind
    spec = DeltaStateSpec(*QWEN, torch.bfloat16)
    round = Round([(9, chunk_len, chain([0] * num_drafts))], padding=0).prepare()
    round.accepted.num_committed[0], round.paths[0] = num_committed, torch.arange(32)
    weights, projected = random_weights(spec), random_projection(spec, num_tokens + num_drafts)
    for start in range(0, num_tokens, 400):  # Half of the text is runs of one token.
        projected[start : start + 200] = projected[start]
    requests, batch, accepted, paths, device_weights, device_projected = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.to(device),
        (round.requests, round.batch, round.accepted, round.paths, weights, projected),
    )
    pool = KVPool([spec], PoolSize(round.scratch_start, 32, 0, NUM_ENTRIES, 0), requests)
    (future_index,), state = round.future_indices, pool.caches[0].state.layer(0)
    pool.restore(future_index, None)
    exact = [stack[future_index].cpu().clone() for stack in (state.recurrent, state.conv)]

    errors = []
    for start, end in itertools.pairwise(range(0, num_tokens + 1, num_tokens // 8)):
        for row in range(start, end, num_committed):
            inputs = split_projection(spec, device_projected[row : row + round.num_tokens])
            gated_delta_rule(spec, 0, inputs, device_weights, PagedBatch(pool, batch, mode))
            pool.commit(batch, accepted, paths, 1)
        _, *exact = recurrence(*exact, split_projection(spec, projected[start:end]), weights, spec)
        difference = state.recurrent[future_index].cpu() - exact[0]
        errors.append(float((difference.norm(dim=(1, 2)) / exact[0].norm(dim=(1, 2))).max()))
    return errors


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [PREFILL, TREES, PLAIN], ids=["prefill", "trees", "plain"])
@torch.no_grad()
def test_the_error_of_a_bfloat16_state_does_not_grow(kind, record_property):
    random.seed(0), torch.manual_seed(0)
    errors = state_errors(kind, 6400, "cuda")
    record_property("errors", errors)
    assert 0 < max(errors) < 0.01
    assert sum(errors[4:]) < 1.25 * sum(errors[:4])
