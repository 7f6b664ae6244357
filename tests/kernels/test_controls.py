"""The steps that only some requests ask for."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

from longstride.config import MAX_LOGIT_BIAS
from longstride_kernels.sampling.bitmask import apply_bitmask
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.sampling.logit_bias import Biases, apply_logit_bias
from longstride_kernels.sampling.noise import gumbel_reference
from longstride_kernels.sampling.penalties import Penalties, apply_penalties
from longstride_kernels.speculation.lossy_accept import lossy_accept
from tests.kernels.tables import ENTRIES, Round, chain, full, ints, lineage, random_tree

WIDTH = 17011  # a prime, and more than one block
SLOTS = ENTRIES + 1


def nodes(round):
    """(row of logits, entry, node) for every node."""
    pairs = [
        (e, node) for e, (_, _, tree) in enumerate(round.work) for node in range(len(tree) + 1)
    ]
    return [(row, *pair) for row, pair in enumerate(pairs)]


def test_penalise_counts_known_tokens_and_each_nodes_own_path(compare):
    tree = [(WIDTH - 1, 0), (200, 0), (200, 2), (5, 3), (WIDTH - 1, 1)]
    work = [(1200, 1, tree), (9, 1, tree[:2]), (9, 1, tree[:1]), (9, 1, tree[:2])]
    round = Round(work, context=1216, padding=1).laid_out()
    round.requests.tokens[round.slots[0], [0, 1199, 1200]] = ints([16500, 16600, 16600])
    settings = [(1100, 1.3, 0.5, 0.25), (10, 0.8, 0, 0), (4, 1, 0, 0), (4, 1, -1, -2)]
    penalties = Penalties(full(SLOTS), torch.ones(SLOTS), torch.zeros(SLOTS), torch.zeros(SLOTS))
    for table, values in zip(penalties, zip(*settings, strict=True), strict=True):
        table[round.slots] = torch.tensor(values).to(table.dtype)
    logits = torch.randn(round.num_tokens, WIDTH)
    logits[:, 5] = -torch.inf

    expected = logits.clone()
    for row, entry, node in nodes(round):
        (start, _, tree), (prompt, repetition, frequency, presence) = work[entry], settings[entry]
        text = round.requests.tokens[round.slots[entry], : start + 1].tolist()
        text += [tree[above - 1][0] for above in lineage(tree, node)[1:]]
        for token in set(text):
            expected[row, token] *= 1 / repetition if logits[row, token] > 0 else repetition
        for token, times in Counter(text[prompt:]).items():
            expected[row, token] -= frequency * times + presence
    compare(
        apply_penalties, logits, round.requests, round.entries, round.trees, penalties, full(5, WIDTH),
        defined=lambda _, *args: args[:-1],
    )  # fmt: skip
    torch.testing.assert_close(logits, expected)


def test_add_biases_and_bar_early_stops(compare):
    round = Round([(9, 1, chain([1, 2])), (9, 1, [])], padding=1).laid_out()
    slot, shape = round.slots[0], (SLOTS, MAX_LOGIT_BIAS)
    biases = Biases(full(*shape, value=-1), torch.randn(shape), full(SLOTS, value=0))
    biases.tokens[slot, [0, 1, -1]], biases.first_stop[slot] = ints([0, WIDTH - 1, 7]), 12
    round.requests.stop_tokens[:, :2] = ints([7, 8])
    logits = torch.randn(round.num_tokens, WIDTH)
    expected = logits.clone()
    expected[:3, [0, -1, 7]] += biases.amounts[slot, [0, 1, -1]]
    expected[:2, 7:9] = -torch.inf  # These rows choose positions 10 and 11.
    compare(apply_logit_bias, logits, round.requests, round.trees, biases)
    assert torch.equal(logits, expected)


def test_forbid_masks_only_the_named_nodes(compare):
    round = Round([(0, 4, []), (9, 1, chain([1, 2]))], padding=1).laid_out()
    allowed = torch.rand(3, 32 * math.ceil(WIDTH / 32)) < torch.tensor([[0.5], [0], [1]])
    words = np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int32)
    masks = torch.cat([ints([[1, 2], [0, 0], [1, 0]]), torch.from_numpy(words)], dim=1)
    logits = torch.randn(round.num_tokens, WIDTH)
    expected = logits.clone()
    expected[[3, 0, 1]] = logits[[3, 0, 1]].where(allowed[:, :WIDTH], -torch.inf)
    compare(apply_bitmask, logits, round.trees, masks)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(("single", "acc"), [(1.0, 1.0), (0.2, 1.0), (1.0, 0.1)])
def test_pass_leniently(compare, single, acc):
    trees = [random_tree(size, vocab=6) for size in (24, 3)] + [[(1, 0), (2, 0)]]
    round = Round([(9, 1, tree) for tree in trees], padding=1).laid_out()
    requests, tables = round.requests, round.trees
    requests.temperature[round.slots] = torch.tensor([0.8, 0, 1])
    logits = torch.randn(round.num_tokens, WIDTH) - 20
    logits[:, [0, 1, 2, 3, 4, -1]] += 20
    logits[:, 5] = -torch.inf  # A token that is barred never passes.
    logits[tables.first_nodes[2], 9] = torch.nan
    choices = gumbel_topk.reference(
        logits, requests, tables.node_future_indices, tables.node_positions, 1
    )[0][:, 0]
    passed = compare(lossy_accept, logits, requests, tables, choices, single, acc)

    expected = [0] * round.num_tokens
    for node, (token, parent) in enumerate(trees[0], 1):
        scores, position = logits[parent].double() / 0.8, 9 + len(lineage(trees[0], parent))
        noisy = scores + gumbel_reference(requests, round.slots[0], position, torch.arange(WIDTH))
        likely = scores.softmax(0)[token] >= single
        expected[node] = int(likely or noisy[token] >= noisy.max() + math.log(acc))
    assert passed.tolist() == expected and 0 < sum(expected) < 24
