import math

import pytest
import torch

from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.sampling.noise import gumbel_reference
from longstride_kernels.speculation.lossy_accept import lossy_accept
from tests.kernels.builders import Round, path_to, random_tree

VOCAB_SIZE = 17011  # a prime, and more than one block


@pytest.mark.parametrize(
    ("threshold_single", "threshold_acc"), [(1.0, 1.0), (0.2, 1.0), (1.0, 0.1)]
)
def test_lossy_accept_flags_drafts_that_reach_a_threshold(compare, threshold_single, threshold_acc):
    trees = [random_tree(size, vocab=6) for size in (24, 3)] + [[(1, 0), (2, 0)]]
    round = Round([(9, 1, tree) for tree in trees], padding=1).prepare()
    requests, tables = round.requests, round.trees
    requests.temperature[round.future_indices] = torch.tensor([0.8, 0, 1])
    logits = torch.randn(round.num_tokens, VOCAB_SIZE) - 20
    logits[:, [0, 1, 2, 3, 4, -1]] += 20
    logits[:, 5] = -torch.inf  # A banned token is never flagged.
    logits[tables.logit_starts[2], 9] = torch.nan
    sampled = gumbel_topk.reference(
        logits, requests, tables.node_future_indices, tables.node_positions, 1
    )[0][:, 0]
    flags = compare(
        lossy_accept, logits, requests, tables, sampled, threshold_single, threshold_acc
    )

    expected = [0] * round.num_tokens
    for node, (token, parent) in enumerate(trees[0], 1):
        scores, position = logits[parent].double() / 0.8, 9 + len(path_to(trees[0], parent))
        noisy = scores + gumbel_reference(
            requests, round.future_indices[0], position, torch.arange(VOCAB_SIZE)
        )
        likely = scores.softmax(0)[token] >= threshold_single
        expected[node] = int(likely or noisy[token] >= noisy.max() + math.log(threshold_acc))
    assert flags.tolist() == expected and 0 < sum(expected) < 24
