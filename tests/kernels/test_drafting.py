import math
import random

import pytest
import torch

from longstride_kernels.speculation.grow_tree import grow_trees
from longstride_kernels.speculation.merge_suffix import merge_suffix
from longstride_kernels.speculation.suffix_match import (
    LENGTHS,
    MAX_MATCH,
    PRIOR_WEIGHT,
    RESUME,
    match_suffixes,
)
from longstride_kernels.tables import BRANCHES, MAX_RUN
from tests.kernels.tables import (
    NODES,
    ROUND,
    STALE,
    empty_guesses,
    empty_lattice,
    empty_proposals,
    ints,
    lineage,
    make_entries,
    make_requests,
)

STATES = 6
PREDICTION = 2304  # where it starts in a row; more than one block of the search comes before it


def random_lattice(entries):
    """A model's STATES states, each leading only to later ones, and room for a guess."""
    lattice = empty_lattice(entries, STATES + MAX_RUN)
    for entry in range(entries):
        for state in range(STATES):
            scores, tokens = (2 * torch.randn(40)).log_softmax(0).topk(BRANCHES)
            lattice.tokens[entry, state], lattice.scores[entry, state] = tokens, scores
            later = [-1, *range(state + 1, min(state + 3, STATES))]
            lattice.successors[entry, state] = ints(random.choices(later, k=BRANCHES))
    return lattice


def all_paths(lattice, entry, root, depth, width=BRANCHES):
    """The log-probability of each sequence of at most `depth` tokens."""
    tokens, scores, successors = (table[entry, :, :width].tolist() for table in lattice)

    def walk(state, path, total):
        if state >= 0 and len(path) < depth:
            for token, score, after in zip(*(t[state] for t in tables), strict=True):
                if score > -math.inf:
                    yield (*path, token), total + score
                    yield from walk(after, (*path, token), total + score)

    tables = tokens, scores, successors
    paths = list(walk(root, (), 0))
    assert len(dict(paths)) == len(paths), "a sequence has two paths"
    return dict(paths)


def grown_paths(proposals, entry):
    nodes = range(1, proposals.num_drafts[entry] + 1)
    tree = [(int(proposals.tokens[entry, n]), int(proposals.parents[entry, n])) for n in nodes]
    return [tuple(tree[above - 1][0] for above in lineage(tree, node)[1:]) for node in nodes]


@pytest.mark.parametrize(
    ("root", "width", "max_run", "floor"),
    [(0, BRANCHES, 4, -math.inf), (0, 1, MAX_RUN, -math.inf), (1, 3, MAX_RUN, -4.0)],
)
def test_grow_trees_takes_the_best_paths(compare, root, width, max_run, floor):
    budgets, left = [NODES - 1, 1, 0, 20, 20, 20], [99, 99, 99, 1, 2, 3]
    lattice, entries = random_lattice(6), make_entries([1] * 6, budgets, floor)
    requests, proposals, slots = make_requests(), empty_proposals(), entries.future_indices[:6]
    requests.seq_lens[slots], requests.num_tokens[slots], requests.max_lens[slots] = (
        9,
        10,
        10 + ints(left),
    )
    compare(grow_trees, lattice, requests, entries, proposals, root, width, max_run)
    assert proposals.rounds[:6].tolist() == [ROUND if budget else STALE for budget in budgets]
    for entry in 0, 1, 3, 4, 5:
        paths = all_paths(lattice, entry, root, min(max_run, left[entry]) - 1, width)
        best = sorted((path for path in paths if paths[path] > floor), key=paths.get, reverse=True)
        assert grown_paths(proposals, entry) == best[: budgets[entry]]
        assert proposals.positions[entry] == 9


def test_grow_trees_with_certain_tied_and_missing_tokens(compare):
    lattice, proposals = empty_lattice(3, STATES + MAX_RUN), empty_proposals()
    lattice.tokens[:2, 0, :2], lattice.successors[:, 0] = ints([5, 6]), 0
    lattice.scores[0, 0, 0], lattice.scores[1, 0, :2] = 0, -1
    entries = make_entries([1] * 3, [NODES - 1, 6, 6])
    compare(grow_trees, lattice, make_requests(), entries, proposals, 0, BRANCHES, MAX_RUN)
    assert grown_paths(proposals, 0) == [(5,) * depth for depth in range(1, MAX_RUN)]
    assert grown_paths(proposals, 1) == [(5,), (6,), (5, 5), (5, 6), (6, 5), (6, 6)]
    assert grown_paths(proposals, 2) == []


class Matcher:
    def __init__(self, compare, texts, predictions=()):
        self.compare, self.guesses = compare, empty_guesses()
        self.requests = make_requests(context=2 * PREDICTION)
        self.entries = make_entries([1] * len(texts), [1] * len(texts))
        self.slots = self.entries.future_indices[: len(texts)].tolist()
        self.requests.num_tokens.zero_()
        self.extend(texts)
        for slot, prediction in zip(self.slots, predictions, strict=False):
            self.requests.tokens[slot, PREDICTION:][: len(prediction)] = ints(prediction)
            self.guesses.predicted[slot] = len(prediction)

    def extend(self, texts):
        for slot, text in zip(self.slots, texts, strict=True):
            self.requests.tokens[slot, self.requests.num_tokens[slot] :][: len(text)] = ints(text)
            self.requests.num_tokens[slot] += len(text)

    def match(self):
        """Each entry's (length of the match, guess). The entry after them is padding."""
        guesses, count = self.guesses, len(self.slots) + 1
        self.compare(match_suffixes, self.requests, self.entries, guesses, count, PREDICTION)
        return [
            (int(guesses.matched[slot]), guesses.tokens[slot][guesses.rates[slot] > 0].tolist())
            for slot in self.slots
        ]


def repeated(period):
    return (period * MAX_RUN)[:MAX_RUN]


def test_match_suffixes_in_the_request_itself(compare):
    far = [1, 2, 3, *range(100, 2200), 3, 9, 1, 2, 3]
    texts = [[1], [1, 2, 3], [7, 7], [1, 2, 3] * 20 + [1], [1, 2, 8, 1, 2, 9, 1, 2], far]
    assert Matcher(compare, texts).match() == [
        (0, []),
        (0, []),
        (1, repeated([7])),
        (MAX_MATCH, repeated([2, 3, 1])),
        (2, repeated([9, 1, 2])),  # The later of two equal matches.
        (3, list(range(100, 100 + MAX_RUN))),  # A longer match beats a later one.
    ]


def test_match_suffixes_in_a_prediction(compare):
    texts = [[1, 2], [1, 2, 8, 1, 2], [1, 2, 8, 1, 2], [1, 2], [0, 5]]
    predictions = [[1, 2, 3, 4], [1, 2, 9], [2, 9], [9, 1, 2], [5, *range(100, 200)]]
    matcher = Matcher(compare, texts, predictions)
    matcher.requests.tokens[:, PREDICTION - 1] = 0  # A match must not reach back to this.
    assert matcher.match() == [
        (2, [3, 4]),
        (2, [9]),
        (2, repeated([8, 1, 2])),
        (0, []),
        (1, list(range(100, 100 + MAX_RUN))),
    ]


def test_match_suffixes_counts_hits_up_to_the_first_miss(compare):
    text = [*range(40), 0, 1]
    matcher = Matcher(compare, [text] * 3)
    matcher.match()
    matcher.extend([[2, 3, 99, 5, 0, 1], list(range(2, 22)), []])
    matcher.match()
    hits, tries = (t[matcher.slots].tolist() for t in (matcher.guesses.hits, matcher.guesses.tries))
    assert hits[0] == [0, 0, 1, 1] + [0] * (LENGTHS - 4)
    assert tries[0] == [0, 0, 1, 1, 1] + [0] * (LENGTHS - 5)
    assert hits[1] == tries[1] == [0, 0] + [1] * (LENGTHS - 3) + [23 - LENGTHS]
    assert hits[2] == tries[2] == [0] * LENGTHS
    smoothed = [
        (hit + PRIOR_WEIGHT * (n - 0.5) / (n + 1)) / (1 + PRIOR_WEIGHT)
        for n, hit in [(2, 1), (3, 1), (4, 0)]
    ]
    assert matcher.guesses.rates[matcher.slots[0], :3].tolist() == pytest.approx(smoothed)


def test_match_suffixes_resumes_a_copy_after_an_edit(compare):
    original, elsewhere = [10, 11, 12, 13, 14, 15, 16, 17, 18, 19], [99, 16, 50]
    matcher = Matcher(compare, [original + elsewhere + start for start in ([10, 11, 12], [12])])
    matcher.match()
    matcher.extend([[13, 14, 99, 16]] * 2)  # 99 replaces 15.
    (resumed, guess), (plain, other) = matcher.match()
    assert (resumed, guess[:3]) == (1 + RESUME, [17, 18, 19])
    assert (plain, other[0]) == (2, 50)  # Too short a copy to count.


def test_match_suffixes_over_rounds_of_random_text(compare):
    matcher = Matcher(compare, [random.choices(range(vocab), k=30) for vocab in (2, 3, 9)])
    for _ in range(4):
        matcher.match()
        matcher.extend([random.choices(range(vocab), k=3) for vocab in (2, 3, 9)])
    assert 0 < matcher.guesses.hits.sum() < matcher.guesses.tries.sum()


def graft_guesses(compare, lattice, texts, root, rate):
    entries, guesses = make_entries([1] * len(texts), [1] * len(texts)), empty_guesses()
    for slot, text in zip(entries.future_indices, texts, strict=False):
        guesses.tokens[slot, : len(text)], guesses.rates[slot, : len(text)] = ints(text), rate
    compare(merge_suffix, lattice, entries, guesses, root)


def test_graft_alone_is_a_chain(compare):
    lattice, texts = empty_lattice(4, MAX_RUN), [[4, 4, 0], list(range(MAX_RUN)), []]
    lattice.scores.zero_()  # Stale states must not be read.
    graft_guesses(compare, lattice, texts, 0, 0.5)
    for entry, text in enumerate(texts):
        expected = {tuple(text[:n]): n * math.log(0.5) for n in range(1, len(text) + 1)}
        assert all_paths(lattice, entry, 0, MAX_RUN) == pytest.approx(expected)


def test_graft_merges_a_guess_with_the_model(compare):
    lattice, rate = random_lattice(5), 0.6
    lattice.successors[:, 0], lattice.successors[:, 1] = 1, 2
    first, second = lattice.tokens[:, 0, 3].tolist(), lattice.tokens[:, 1, 5].tolist()
    # Agreeing throughout, for one token, not at all, no guess, and a model whose logits were NaN.
    texts = [[first[0], second[0]], [first[1], 99, 98], [99, second[2]], [], [5, 6]]
    lattice.tokens[4, 0], lattice.scores[4, 0] = -1, -math.inf
    models = [all_paths(lattice, entry, 0, 3) for entry in range(5)]
    graft_guesses(compare, lattice, texts, STATES, rate)

    for entry, (text, model) in enumerate(zip(texts, models, strict=True)):
        paths = all_paths(lattice, entry, STATES, 3)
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
