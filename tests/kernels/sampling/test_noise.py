import itertools

import numpy as np
import torch
import triton
import triton.language as tl

from longstride_kernels.sampling.noise import gumbel_noise, gumbel_reference
from tests.kernels.builders import make_requests


@triton.jit(do_not_specialize=["position"])
def _draw_noise_kernel(requests, position, tokens_ptr, out_ptr, COUNT: tl.constexpr):
    future_index, offsets = tl.program_id(0), tl.arange(0, COUNT)
    noise = gumbel_noise(requests, future_index, position, tl.load(tokens_ptr + offsets))
    tl.store(out_ptr + future_index * COUNT + offsets, noise)


def draw_noise(requests, position, tokens):
    out = tokens.new_empty(len(requests.num_computed_tokens), len(tokens), dtype=torch.float32)
    _draw_noise_kernel[(len(out),)](requests, position, tokens, out, len(tokens))
    return out


def fmix32(x):
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        x = (x ^ x >> shift) * factor % 2**32
    return x


def invert_fmix32(x):
    for shift, factor in (16, 1), (13, 0xC2B2AE35), (16, 0x85EBCA6B):
        x = x * pow(factor, -1, 2**32) % 2**32
        x ^= x >> shift ^ x >> 2 * shift
    return x


def test_noise_is_finite_and_exact_at_the_extreme_hashes(run_kernel):
    """Runs the hash backwards to find the token ids that give them, for seed 0 and position 0."""
    hashes = np.array([0, 1, 2**28 - 99, 2**28 + 99, 2**31, 2**32 - 2**20, 2**32 - 2, 2**32 - 1])
    key = fmix32(fmix32(0x3C6EF372))
    tokens = [
        invert_fmix32((invert_fmix32(int(bits)) - fmix32(fmix32(key))) % 2**32) ^ key
        for bits in hashes
    ]
    tokens = torch.tensor(tokens).to(torch.int32)
    requests = make_requests(seed_low=[0], seed_high=[0])
    uniform = np.minimum((hashes + 0.5) / 2**32, 1 - 2**-24)
    expected = torch.from_numpy(-np.log(-np.log1p(-uniform))).float()
    for noise in (
        run_kernel(draw_noise, requests, 0, tokens)[0],
        gumbel_reference(requests, 0, 0, tokens),
    ):
        torch.testing.assert_close(noise, expected, atol=1e-5, rtol=0)


def test_noise_is_gumbel_and_independent(run_kernel):
    count = 4096
    tokens = torch.arange(count, dtype=torch.int32)
    seeds = list(itertools.product([0, 1, 2, -1], repeat=2))
    low, high = zip(*seeds, strict=True)
    requests = make_requests(len(seeds), seed_low=low, seed_high=high)
    positions = [0, 1, 2, 131071]
    noise = torch.cat(
        [run_kernel(draw_noise, requests, position, tokens) for position in positions]
    )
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
