import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from longstride_kernels.sampling.top_k_top_p import apply_top_k_top_p
from tests.kernels.builders import ints, make_requests

VOCAB_SIZE = 9001  # a prime, and more than one block
INF, NAN = torch.inf, torch.nan
SETTINGS = [  # temperature, top_k, top_p, min_p
    (1.0, 1, 1.0, 0.0),
    (0.7, 50, 1.0, 0.0),
    (1.0, VOCAB_SIZE + 5, 1.0, 0.0),
    (0.6, 0, 0.9, 0.0),
    (1.3, 0, 0.5, 0.0),
    (1.0, 0, 1e-6, 0.0),
    (2.0, 0, 1.0, 0.05),
    (1.0, 0, 1.0, 1.0),
    (1.5, 20, 0.8, 0.0),
    (0.8, 40, 0.95, 0.1),
]


def kept_tokens(compare, logits, settings):
    """Run `apply_top_k_top_p`, and return the tokens that each row keeps."""
    names = "temperature", "top_k", "top_p", "min_p"
    requests = make_requests(**dict(zip(names, zip(*settings[::-1], strict=True), strict=True)))
    compare(apply_top_k_top_p, logits, requests, ints(range(len(settings))[::-1]))
    return [(row != -INF).nonzero().flatten().tolist() for row in logits]


def test_top_k_top_p_keeps_what_transformers_keeps(compare):
    logits = (
        3 * torch.randn(len(SETTINGS), VOCAB_SIZE) + torch.linspace(-40, 20, len(SETTINGS))[:, None]
    )
    logits[:, ::7] = -INF
    expected = []
    for row, (temperature, top_k, top_p, min_p) in zip(logits, SETTINGS, strict=True):
        scores = row[None].double() / temperature
        for warp in TopKLogitsWarper(top_k or VOCAB_SIZE), TopPLogitsWarper(top_p):
            scores = warp(None, scores)
        scores = MinPLogitsWarper(min_p)(None, scores)
        expected.append(scores[0].isfinite().nonzero().flatten().tolist())
    assert kept_tokens(compare, logits, SETTINGS) == expected


def test_top_k_top_p_keeps_ties_with_the_last_token(compare):
    logits = torch.full((4, VOCAB_SIZE), -30.0)
    logits[:3, [1, 5000, 8500, 9000]] = torch.tensor([0.0, 1.0, -0.0, 0.0])
    settings = [(1, 2, 1, 0), (1, 0, 0.6, 0), (1, 2, 0.4, 0), (1, 3, 0.1, 0.5)]
    tied = [1, 5000, 8500, 9000]
    assert kept_tokens(compare, logits, settings) == [tied, tied, [5000], list(range(VOCAB_SIZE))]


def test_top_k_top_p_with_extreme_and_adjacent_logits(compare):
    logits = torch.full((3, VOCAB_SIZE), -INF)
    logits[0, :4] = torch.tensor([3e38, -3e38, 1e38, 0])
    logits[1:, :4] = 1.75 + torch.arange(4) * 2.0**-23
    settings = [(1, 2, 1, 0), (1, 3, 1, 0), (1, 2, 0.45, 0)]
    assert kept_tokens(compare, logits, settings) == [[0, 2], [1, 2, 3], [3]]


def test_top_k_top_p_leaves_greedy_padding_and_non_finite_rows(compare):
    logits = torch.randn(5, VOCAB_SIZE)
    logits[2, -1], logits[3, 4], logits[4] = NAN, INF, -INF
    before = logits.clone()
    requests = make_requests(temperature=[0, 1], top_k=[5, 5], top_p=[0.5, 0.5])
    compare(apply_top_k_top_p, logits, requests, ints([0, -1, 1, 1, 1]))
    torch.testing.assert_close(logits, before, equal_nan=True)
