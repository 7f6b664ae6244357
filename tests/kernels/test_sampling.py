import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from longstride.config import MAX_LOGPROBS
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.sampling.noise import gumbel, gumbel_reference
from longstride_kernels.sampling.top_k_top_p import apply_top_k_top_p
from longstride_kernels.tables import BRANCHES
from tests.kernels.tables import in_each_dtype, ints, make_requests

WIDTH = 9001  # a prime, and more than one block
INF, NAN = torch.inf, torch.nan


def distinct_logits(rows):
    """Each row's 64 best are distinct in any dtype."""
    logits = -torch.rand(rows, WIDTH) * 8
    for row in logits:
        row[torch.randperm(WIDTH)[:64]] = torch.arange(1, 65) / 8
    return logits


@in_each_dtype
@pytest.mark.parametrize("k", [1, BRANCHES])
def test_choose_for_greedy_sampled_and_padding_rows(compare, dtype, k):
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


def test_choose_gives_log_probabilities_when_the_best_share_a_block(compare):
    logits, k = torch.randn(1, WIDTH) - 300, triton.next_power_of_2(MAX_LOGPROBS)
    logits[0, -40:] += 10
    tokens, scores = compare(gumbel_topk, logits, make_requests(), ints([0]), ints([0]), k)
    best = logits.log_softmax(1).topk(k)
    assert tokens.tolist() == best.indices.tolist()
    torch.testing.assert_close(scores, best.values, atol=1e-4, rtol=0)


def test_choose_gives_a_tie_to_the_lowest_token(compare):
    logits = torch.zeros(3, WIDTH)
    logits[1, [8999, 4500, 4501]] = 1
    logits[2, [5, WIDTH - 1]] = 1
    tokens, _ = compare(gumbel_topk, logits, make_requests(), ints([0] * 3), ints([0] * 3), 1)
    assert tokens.flatten().tolist() == [0, 4500, 5]


def test_choose_lists_each_tied_token_once(compare):
    logits, tied = torch.zeros(1, WIDTH), [3, 4, 5, 2000, 9000]
    logits[0, tied] = 1
    tokens, _ = compare(
        gumbel_topk, logits, make_requests(), ints([0]), ints([0]), BRANCHES,
        defined=lambda result, *_: result[1],
    )  # fmt: skip
    assert tokens[0].tolist() == [*tied, 0, 1, 2, *range(6, 14)]


@in_each_dtype
@pytest.mark.parametrize("k", [1, BRANCHES, 32])
def test_choose_from_a_whole_vocabulary_with_many_ties(compare, dtype, k):
    logits = (torch.randn(2, 151936) * 4).round().to(dtype)
    logits[1] = logits[1].clamp(max=0) * (torch.rand(151936) < 0.5)  # zeros of both signs
    tokens, _ = compare(
        gumbel_topk, logits, make_requests(), ints([0, 0]), ints([0, 0]), k,
        defined=lambda result, *_: result[1],
    )  # fmt: skip
    assert tokens.tolist() == logits.argsort(dim=1, descending=True, stable=True)[:, :k].tolist()


@pytest.mark.parametrize("k", [1, BRANCHES])
def test_choose_with_logits_that_are_not_finite(compare, k):
    logits = distinct_logits(5)
    logits[0, -1], logits[1, 5000], logits[2], logits[3], logits[4] = NAN, INF, -INF, NAN, -INF
    logits[4, [7, 8000]] = torch.tensor([-90.0, -50.0])
    requests = make_requests(temperature=[0, 1])
    tokens, scores = compare(gumbel_topk, logits, requests, ints([0, 1, 1, 1, 1]), ints([9] * 5), k)
    assert tokens[:4].eq(-1).all() and scores[:4].eq(-INF).all()
    assert tokens[4].tolist() == ([8000, 7] + [-1] * k)[:k]


@pytest.mark.parametrize("width", [5, 1500])
def test_choose_with_a_vocabulary_draws_the_noise_of_the_mapped_tokens(compare, width):
    vocabulary = torch.randperm(WIDTH, dtype=torch.int32)[:width]
    logits = torch.randn(2, width + 3)[:, :width]
    whole = torch.full((2, WIDTH), -INF)
    whole[:, vocabulary] = logits
    rest = make_requests(temperature=[1, 0]), ints([0, 1]), ints([9, 9]), BRANCHES
    mapped = compare(gumbel_topk, logits, *rest, vocabulary)
    torch.testing.assert_close(mapped, gumbel_topk.reference(whole, *rest))


SETTINGS = [  # temperature, top_k, top_p, min_p
    (1.0, 1, 1.0, 0.0),
    (0.7, 50, 1.0, 0.0),
    (1.0, WIDTH + 5, 1.0, 0.0),
    (0.6, 0, 0.9, 0.0),
    (1.3, 0, 0.5, 0.0),
    (1.0, 0, 1e-6, 0.0),
    (2.0, 0, 1.0, 0.05),
    (1.0, 0, 1.0, 1.0),
    (1.5, 20, 0.8, 0.0),
    (0.8, 40, 0.95, 0.1),
]


def truncated(compare, logits, settings):
    """The tokens that each row keeps."""
    names = "temperature", "top_k", "top_p", "min_p"
    requests = make_requests(**dict(zip(names, zip(*settings[::-1], strict=True), strict=True)))
    compare(apply_top_k_top_p, logits, requests, ints(range(len(settings))[::-1]))
    return [(row != -INF).nonzero().flatten().tolist() for row in logits]


def test_truncate_keeps_what_transformers_keeps(compare):
    logits = 3 * torch.randn(len(SETTINGS), WIDTH) + torch.linspace(-40, 20, len(SETTINGS))[:, None]
    logits[:, ::7] = -INF
    expected = []
    for row, (temperature, top_k, top_p, min_p) in zip(logits, SETTINGS, strict=True):
        scores = row[None].double() / temperature
        for warp in TopKLogitsWarper(top_k or WIDTH), TopPLogitsWarper(top_p):
            scores = warp(None, scores)
        scores = MinPLogitsWarper(min_p)(None, scores)
        expected.append(scores[0].isfinite().nonzero().flatten().tolist())
    assert truncated(compare, logits, SETTINGS) == expected


def test_truncate_keeps_ties_with_the_last_token(compare):
    logits = torch.full((4, WIDTH), -30.0)
    logits[:3, [1, 5000, 8500, 9000]] = torch.tensor([0.0, 1.0, -0.0, 0.0])
    settings = [(1, 2, 1, 0), (1, 0, 0.6, 0), (1, 2, 0.4, 0), (1, 3, 0.1, 0.5)]
    tied = [1, 5000, 8500, 9000]
    assert truncated(compare, logits, settings) == [tied, tied, [5000], list(range(WIDTH))]


def test_truncate_with_extreme_and_adjacent_logits(compare):
    logits = torch.full((3, WIDTH), -INF)
    logits[0, :4] = torch.tensor([3e38, -3e38, 1e38, 0])
    logits[1:, :4] = 1.75 + torch.arange(4) * 2.0**-23
    settings = [(1, 2, 1, 0), (1, 3, 1, 0), (1, 2, 0.45, 0)]
    assert truncated(compare, logits, settings) == [[0, 2], [1, 2, 3], [3]]


def test_truncate_leaves_greedy_padding_and_broken_rows(compare):
    logits = torch.randn(5, WIDTH)
    logits[2, -1], logits[3, 4], logits[4] = NAN, INF, -INF
    before = logits.clone()
    requests = make_requests(temperature=[0, 1], top_k=[5, 5], top_p=[0.5, 0.5])
    compare(apply_top_k_top_p, logits, requests, ints([0, -1, 1, 1, 1]))
    torch.testing.assert_close(logits, before, equal_nan=True)


@triton.jit(do_not_specialize=["position"])
def _draw(requests, position, tokens, out, COUNT: tl.constexpr):
    slot, index = tl.program_id(0), tl.arange(0, COUNT)
    tl.store(out + slot * COUNT + index, gumbel(requests, slot, position, tl.load(tokens + index)))


def draw(requests, position, tokens):
    out = tokens.new_empty(len(requests.seq_lens), len(tokens), dtype=torch.float32)
    _draw[(len(out),)](requests, position, tokens, out, len(tokens))
    return out


def mix(x):
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        x = (x ^ x >> shift) * factor % 2**32
    return x


def unmix(x):
    for shift, factor in (16, 1), (13, 0xC2B2AE35), (16, 0x85EBCA6B):
        x = x * pow(factor, -1, 2**32) % 2**32
        x ^= x >> shift ^ x >> 2 * shift
    return x


def test_noise_is_finite_and_exact_at_the_extreme_hashes(run_kernel):
    """Runs the hash backwards to find the token ids that give them, for seed 0 and position 0."""
    hashes = np.array([0, 1, 2**28 - 99, 2**28 + 99, 2**31, 2**32 - 2**20, 2**32 - 2, 2**32 - 1])
    inner = mix(mix(0x3C6EF372))
    tokens = [unmix((unmix(int(bits)) - mix(mix(inner))) % 2**32) ^ inner for bits in hashes]
    tokens = torch.tensor(tokens).to(torch.int32)
    requests = make_requests(seed_low=[0], seed_high=[0])
    uniform = np.minimum((hashes + 0.5) / 2**32, 1 - 2**-24)
    expected = torch.from_numpy(-np.log(-np.log1p(-uniform))).float()
    for noise in run_kernel(draw, requests, 0, tokens)[0], gumbel_reference(requests, 0, 0, tokens):
        torch.testing.assert_close(noise, expected, atol=1e-5, rtol=0)


def test_noise_is_gumbel_and_independent(run_kernel):
    count = 4096
    tokens = torch.arange(count, dtype=torch.int32)
    seeds = list(itertools.product([0, 1, 2, -1], repeat=2))
    low, high = zip(*seeds, strict=True)
    requests = make_requests(len(seeds), seed_low=low, seed_high=high)
    positions = [0, 1, 2, 131071]
    noise = torch.cat([run_kernel(draw, requests, position, tokens) for position in positions])
    reference = [
        gumbel_reference(requests, s, p, tokens) for p in positions for s in range(len(seeds))
    ]
    torch.testing.assert_close(noise, torch.stack(reference), atol=1e-5, rtol=0)

    # Kolmogorov-Smirnov at p = 0.001, then correlations within 4.5 standard errors.
    uniform = torch.exp(-torch.exp(-noise.double()))
    total = uniform.numel()
    assert (uniform.flatten().sort().values - torch.arange(total) / total).abs().max() < (
        1.95 / total**0.5
    )
    assert (uniform.corrcoef() - torch.eye(len(uniform))).abs().max() < 4.5 / count**0.5
    for lag in 1, 2, 256:
        pairs = torch.stack([uniform[:, lag:].flatten(), uniform[:, :-lag].flatten()])
        assert pairs.corrcoef()[0, 1].abs() < 4.5 / total**0.5
    # No stream is another one reordered.
    assert len(noise.sort().values[:, count // 2].unique()) == len(noise)
