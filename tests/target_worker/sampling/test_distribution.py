"""Sampled tokens follow the model's filtered distribution, unless a threshold says otherwise."""

import functools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from tests.support.engine_reference import adjust, noise, prompt, run_lengths
from tests.support.rig import job

NUM_SAMPLES, DEPTH = 400, 4
THREE_TOKENS = [10, 20, 30]
ALL_PAIRS = [(token, parent) for parent in range(4) for token in THREE_TOKENS]


def assert_frequencies_fit(reference, request, outputs):
    """Chi-square test the outputs' prefixes of each length against the reference model."""

    @functools.cache
    def next_token_probs(prefix):
        logits = reference.logprobs([*request.prompt, *prefix])[-1]
        return adjust(request, list(prefix), logits).softmax(0).tolist()

    expected = {(): len(outputs)}
    for depth in range(1, DEPTH + 1):
        seen = Counter(tuple(output[:depth]) for output in outputs)
        assert all(next_token_probs(text[:-1])[text[-1]] > 0 for text in seen)
        expected = {
            (*prefix, token): count * probability
            for prefix, count in expected.items()
            for token, probability in enumerate(next_token_probs(prefix))
            if count * probability >= 5
        }
        assert len(expected) > 1
        bins = [(seen[text], count) for text, count in expected.items()]
        rest = [len(outputs) - sum(column) for column in zip(*bins, strict=True)]
        bins += [rest] * (rest[1] > 0.01)
        assert chisquare(*zip(*bins, strict=True), sum_check=False).pvalue > 1e-3, depth


@pytest.mark.parametrize(
    ("drafter", "settings"),
    [
        # Proposals that ignore the seed. With three tokens, noise used twice would show.
        ({"tree": ALL_PAIRS}, {"temperature": 2, "logit_bias": dict.fromkeys(THREE_TOKENS, 100)}),
        ({"kind": "standalone"}, {"temperature": 0.8, "top_k": 4, "top_p": 0.7}),
        ({"kind": "standalone", "speculative_eagle_topk": 1}, {"temperature": 0.5, "min_p": 0.3}),
    ],
    ids=["fixed tree", "tree", "chain"],
)
def test_frequencies_fit_at_every_depth(tiny_rig, reference, drafter, settings):
    sizes = {"max_running_requests": 32, "max_batch_tokens": 512, "speculative_num_steps": 2}
    nodes = {"speculative_num_draft_tokens": 13 if "tree" in drafter else 5}
    rig = tiny_rig(**drafter, **sizes, **nodes)
    jobs = [job(prompt(0, 2), DEPTH, seed=seed, **settings) for seed in range(NUM_SAMPLES)]
    outcomes = rig.run(*jobs)
    assert_frequencies_fit(reference, jobs[0], [outcome.tokens for outcome in outcomes])
    # Two accepted drafts, and then the round's own token.
    assert sum(run_lengths(outcome) == [3] for outcome in outcomes) > NUM_SAMPLES / 20


@pytest.mark.parametrize(("name", "threshold"), [("single", 0.03), ("acc", 0.05)])
def test_a_threshold_below_one_accepts_more_and_only_what_it_names(
    tiny_rig, reference, name, threshold
):
    sampled = [job(prompt(seed), 30, temperature=1, seed=seed) for seed in range(3)]
    exact = tiny_rig("dflash", no_suffix=True).run(*sampled)
    reference.check(*exact)
    rig = tiny_rig("dflash", no_suffix=True, **{f"speculative_accept_threshold_{name}": threshold})
    greedy, *lossy = rig.run(job(prompt(0), 30), *sampled)
    reference.check(greedy)
    assert sum(len(outcome.runs) for outcome in lossy) < sum(len(each.runs) for each in exact)

    num_lossy_tokens = 0
    for request, outcome in zip(sampled, lossy, strict=True):
        rows = reference.logprobs([*request.prompt, *outcome.tokens])[len(request.prompt) - 1 :]
        for position, (token, row) in enumerate(zip(outcome.tokens, rows, strict=False)):
            noisy = row + noise(request, len(request.prompt) + position, len(row))
            if token != noisy.argmax():
                num_lossy_tokens += 1
                odds = row[token] if name == "single" else noisy[token] - noisy.max()
                assert torch.exp(odds) > threshold * 0.99
    assert num_lossy_tokens
