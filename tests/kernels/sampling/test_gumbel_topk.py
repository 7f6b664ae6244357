import pytest
import torch
import triton

from longstride.config import MAX_LOGPROBS
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.tables import BRANCHES
from tests.kernels.builders import in_each_dtype, ints, make_requests

VOCAB_SIZE = 9001  # a prime, and more than one block
INF, NAN = torch.inf, torch.nan


def distinct_logits(num_rows):
    """Return logits in which each row's 64 best are distinct in any dtype."""
    logits = -torch.rand(num_rows, VOCAB_SIZE) * 8
    for row in logits:
        row[torch.randperm(VOCAB_SIZE)[:64]] = torch.arange(1, 65) / 8
    return logits


@in_each_dtype
@pytest.mark.parametrize("k", [1, BRANCHES])
def test_gumbel_topk_for_greedy_sampled_and_padding_rows(compare, dtype, k):
    requests = make_requests(temperature=[0, 0.7, 5])
    logits = distinct_logits(4).to(dtype)
    logits[0, -1] = 9
    tokens, scores = compare(
        gumbel_topk, logits, requests, ints([0, 2, -1, 1]), ints([3, 4, 5, 6]), k
    )
    best = logits[0].float().log_softmax(0).topk(k)
    assert tokens[0].tolist() == best.indices.tolist()
    torch.testing.assert_close(scores[0], best.values if k > 1 else torch.zeros(1))
    assert tokens[2].eq(-1).all() and scores[2].eq(-INF).all()


def test_a_drafter_is_no_surer_at_a_low_temperature_than_when_greedy(compare):
    logits, requests = distinct_logits(1).repeat(2, 1), make_requests(temperature=[0, 0.001])
    tokens, scores = compare(gumbel_topk, logits, requests, ints([0, 1]), ints([3, 3]), BRANCHES)
    assert tokens[0].tolist() == tokens[1].tolist()
    torch.testing.assert_close(scores[0], scores[1], atol=0.02, rtol=0)


def test_gumbel_topk_gives_log_probabilities_when_the_best_share_a_block(compare):
    logits, k = torch.randn(1, VOCAB_SIZE) - 300, triton.next_power_of_2(MAX_LOGPROBS)
    logits[0, -40:] += 10
    tokens, scores = compare(gumbel_topk, logits, make_requests(), ints([0]), ints([0]), k)
    best = logits.log_softmax(1).topk(k)
    assert tokens.tolist() == best.indices.tolist()
    torch.testing.assert_close(scores, best.values, atol=1e-4, rtol=0)


def test_gumbel_topk_gives_a_tie_to_the_lowest_token(compare):
    logits = torch.zeros(3, VOCAB_SIZE)
    logits[1, [8999, 4500, 4501]] = 1
    logits[2, [5, VOCAB_SIZE - 1]] = 1
    tokens, _ = compare(gumbel_topk, logits, make_requests(), ints([0] * 3), ints([0] * 3), 1)
    assert tokens.flatten().tolist() == [0, 4500, 5]


def test_gumbel_topk_lists_each_tied_token_once(compare):
    logits, tied = torch.zeros(1, VOCAB_SIZE), [3, 4, 5, 2000, 9000]
    logits[0, tied] = 1
    tokens, _ = compare(
        gumbel_topk, logits, make_requests(), ints([0]), ints([0]), BRANCHES,
        defined=lambda result, *_: result[1],
    )  # fmt: skip
    assert tokens[0].tolist() == [*tied, 0, 1, 2, *range(6, 14)]


@in_each_dtype
@pytest.mark.parametrize("k", [1, BRANCHES, 32])
def test_gumbel_topk_from_a_whole_vocabulary_with_many_ties(compare, dtype, k):
    logits = (torch.randn(2, 151936) * 4).round().to(dtype)
    logits[1] = logits[1].clamp(max=0) * (torch.rand(151936) < 0.5)  # zeros of both signs
    tokens, _ = compare(
        gumbel_topk, logits, make_requests(), ints([0, 0]), ints([0, 0]), k,
        defined=lambda result, *_: result[1],
    )  # fmt: skip
    assert tokens.tolist() == logits.argsort(dim=1, descending=True, stable=True)[:, :k].tolist()


@pytest.mark.parametrize("k", [1, BRANCHES])
def test_gumbel_topk_with_logits_that_are_not_finite(compare, k):
    logits = distinct_logits(5)
    logits[0, -1], logits[1, 5000], logits[2], logits[3], logits[4] = NAN, INF, -INF, NAN, -INF
    logits[4, [7, 8000]] = torch.tensor([-90.0, -50.0])
    requests = make_requests(temperature=[0, 1])
    tokens, scores = compare(gumbel_topk, logits, requests, ints([0, 1, 1, 1, 1]), ints([9] * 5), k)
    assert tokens[:4].eq(-1).all() and scores[:4].eq(-INF).all()
    assert tokens[4].tolist() == ([8000, 7] + [-1] * k)[:k]


@pytest.mark.parametrize("pruned_size", [5, 1500])
def test_a_pruned_vocabulary_draws_the_noise_of_the_mapped_tokens(compare, pruned_size):
    token_ids = torch.randperm(VOCAB_SIZE, dtype=torch.int32)[:pruned_size]
    logits = torch.randn(2, pruned_size + 3)[:, :pruned_size]
    unpruned = torch.full((2, VOCAB_SIZE), -INF)
    unpruned[:, token_ids] = logits
    rest = make_requests(temperature=[1, 0]), ints([0, 1]), ints([9, 9]), BRANCHES
    mapped = compare(gumbel_topk, logits, *rest, token_ids)
    torch.testing.assert_close(mapped, gumbel_topk.reference(unpruned, *rest))
