import torch

from longstride.config import MAX_LOGIT_BIAS
from longstride_kernels.sampling.logit_bias import LogitBiases, apply_logit_bias
from tests.kernels.builders import NUM_ENTRIES, Round, chain, full, ints

VOCAB_SIZE = 17011  # a prime
NUM_REQUESTS = NUM_ENTRIES + 1


def test_logit_bias_is_added_and_early_stop_tokens_are_banned(compare):
    round = Round([(9, 1, chain([1, 2])), (9, 1, [])], padding=1).prepare()
    future_index, shape = round.future_indices[0], (NUM_REQUESTS, MAX_LOGIT_BIAS)
    biases = LogitBiases(full(*shape, value=-1), torch.randn(shape), full(NUM_REQUESTS, value=0))
    biases.tokens[future_index, [0, 1, -1]] = ints([0, VOCAB_SIZE - 1, 7])
    biases.min_lens[future_index] = 12
    round.requests.stop_tokens[:, :2] = ints([7, 8])
    logits = torch.randn(round.num_tokens, VOCAB_SIZE)
    expected = logits.clone()
    expected[:3, [0, -1, 7]] += biases.amounts[future_index, [0, 1, -1]]
    expected[:2, 7:9] = -torch.inf  # These rows choose positions 10 and 11.
    compare(apply_logit_bias, logits, round.requests, round.trees, biases)
    assert torch.equal(logits, expected)
