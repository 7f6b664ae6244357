import math

import numpy as np
import torch

from longstride_kernels.sampling.bitmask import apply_bitmask
from tests.kernels.builders import Round, chain, ints

VOCAB_SIZE = 17011  # a prime, and more than one block


def test_apply_bitmask_masks_only_the_named_nodes(compare):
    round = Round([(0, 4, []), (9, 1, chain([1, 2]))], padding=1).prepare()
    allowed = torch.rand(3, 32 * math.ceil(VOCAB_SIZE / 32)) < torch.tensor([[0.5], [0], [1]])
    words = np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int32)
    bitmasks = torch.cat([ints([[1, 2], [0, 0], [1, 0]]), torch.from_numpy(words)], dim=1)
    logits = torch.randn(round.num_tokens, VOCAB_SIZE)
    expected = logits.clone()
    expected[[3, 0, 1]] = logits[[3, 0, 1]].where(allowed[:, :VOCAB_SIZE], -torch.inf)
    compare(apply_bitmask, logits, round.trees, bitmasks)
    assert torch.equal(logits, expected)
