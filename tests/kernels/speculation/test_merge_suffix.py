import math

import pytest
import torch

from longstride_kernels.speculation.merge_suffix import merge_suffix
from longstride_kernels.tables import MAX_RUN
from tests.kernels.builders import empty_guesses, empty_lattice, ints, make_entries
from tests.kernels.speculation.lattices import NUM_STATES, all_paths, random_lattice


def merge_guesses(compare, lattice, texts, root_state, rate):
    entries, guesses = make_entries([1] * len(texts), [1] * len(texts)), empty_guesses()
    for index, text in zip(entries.future_indices, texts, strict=False):
        guesses.tokens[index, : len(text)], guesses.hit_rates[index, : len(text)] = ints(text), rate
    compare(merge_suffix, lattice, entries, guesses, root_state)


def test_a_guess_without_a_model_is_a_chain(compare):
    lattice, texts = empty_lattice(4, MAX_RUN), [[4, 4, 0], list(range(MAX_RUN)), []]
    lattice.scores.zero_()  # Stale states must not be read.
    merge_guesses(compare, lattice, texts, 0, 0.5)
    for entry, text in enumerate(texts):
        expected = {tuple(text[:n]): n * math.log(0.5) for n in range(1, len(text) + 1)}
        assert all_paths(lattice, entry, 0, MAX_RUN) == pytest.approx(expected)


def test_a_guess_is_merged_with_the_models_candidates(compare):
    lattice, rate = random_lattice(5), 0.6
    lattice.successors[:, 0], lattice.successors[:, 1] = 1, 2
    first, second = lattice.tokens[:, 0, 3].tolist(), lattice.tokens[:, 1, 5].tolist()
    # Agreeing throughout, for one token, not at all, no guess, and a model whose logits were NaN.
    texts = [[first[0], second[0]], [first[1], 99, 98], [99, second[2]], [], [5, 6]]
    lattice.tokens[4, 0], lattice.scores[4, 0] = -1, -math.inf
    models = [all_paths(lattice, entry, 0, 3) for entry in range(5)]
    merge_guesses(compare, lattice, texts, NUM_STATES, rate)

    for entry, (text, model) in enumerate(zip(texts, models, strict=True)):
        paths = all_paths(lattice, entry, NUM_STATES, 3)
        assert {tuple(text[: n + 1]) for n in range(len(text))} <= paths.keys()
        # Only the model's worst token at one state, and what follows it, can be displaced.
        assert {path for path in model if len(path) == 1 and path not in paths} <= {
            (int(lattice.tokens[entry, 0, -1]),)
        }
        for path, score in paths.items():
            *before, token = path
            p = math.exp(model[path] - model.get(tuple(before), 0)) if path in model else 0
            if before == text[: len(before)] and len(before) < len(text):
                p = (1 - rate) * p + rate * (token == text[len(before)])
            assert math.exp(score - paths.get(tuple(before), 0)) == pytest.approx(p, rel=1e-4)
        assert torch.equal(lattice.scores[entry], lattice.scores[entry].sort(descending=True)[0])
