from collections import Counter

import torch

from longstride_kernels.sampling.penalties import Penalties, apply_penalties
from tests.kernels.builders import NUM_ENTRIES, Round, full, ints, path_to

VOCAB_SIZE = 17011  # a prime, and more than one block
NUM_REQUESTS = NUM_ENTRIES + 1


def logit_rows(round):
    """Return (row of logits, entry, node) for every node."""
    pairs = [
        (e, node) for e, (_, _, tree) in enumerate(round.specs) for node in range(len(tree) + 1)
    ]
    return [(row, *pair) for row, pair in enumerate(pairs)]


def test_penalties_count_known_tokens_and_each_nodes_own_path(compare):
    tree = [(VOCAB_SIZE - 1, 0), (200, 0), (200, 2), (5, 3), (VOCAB_SIZE - 1, 1)]
    specs = [(1200, 1, tree), (9, 1, tree[:2]), (9, 1, tree[:1]), (9, 1, tree[:2])]
    round = Round(specs, max_len=1216, padding=1).prepare()
    round.requests.tokens[round.future_indices[0], [0, 1199, 1200]] = ints([16500, 16600, 16600])
    settings = [(1100, 1.3, 0.5, 0.25), (10, 0.8, 0, 0), (4, 1, 0, 0), (4, 1, -1, -2)]
    penalties = Penalties(
        full(NUM_REQUESTS),
        torch.ones(NUM_REQUESTS),
        torch.zeros(NUM_REQUESTS),
        torch.zeros(NUM_REQUESTS),
    )
    for table, values in zip(penalties, zip(*settings, strict=True), strict=True):
        table[round.future_indices] = torch.tensor(values).to(table.dtype)
    logits = torch.randn(round.num_tokens, VOCAB_SIZE)
    logits[:, 5] = -torch.inf

    expected = logits.clone()
    for row, entry, node in logit_rows(round):
        start, _, tree = specs[entry]
        prompt_len, repetition, frequency, presence = settings[entry]
        text = round.requests.tokens[round.future_indices[entry], : start + 1].tolist()
        text += [tree[ancestor - 1][0] for ancestor in path_to(tree, node)[1:]]
        for token in set(text):
            expected[row, token] *= 1 / repetition if logits[row, token] > 0 else repetition
        for token, count in Counter(text[prompt_len:]).items():
            expected[row, token] -= frequency * count + presence
    compare(
        apply_penalties, logits, round.requests, round.entries, round.trees, penalties,
        full(5, VOCAB_SIZE), defined=lambda _, *args: args[:-1],
    )  # fmt: skip
    torch.testing.assert_close(logits, expected)
