import random

import pytest

from longstride_kernels.speculation.suffix_match import (
    ANCHOR_LEN,
    MAX_MATCH,
    NUM_BUCKETS,
    PRIOR_WEIGHT,
    match_suffixes,
)
from longstride_kernels.tables import MAX_RUN
from tests.kernels.builders import empty_guesses, ints, make_entries, make_requests

PREDICTION_START = 2304  # More than one block of the search comes before it.


class Matcher:
    """Runs `match_suffixes` round after round, for requests whose tokens are `texts`."""

    def __init__(self, compare, texts, predictions=()):
        self.compare, self.guesses = compare, empty_guesses()
        self.requests = make_requests(max_len=2 * PREDICTION_START)
        self.entries = make_entries([1] * len(texts), [1] * len(texts))
        self.future_indices = self.entries.future_indices[: len(texts)].tolist()
        self.requests.num_tokens.zero_()
        self.extend(texts)
        for index, prediction in zip(self.future_indices, predictions, strict=False):
            self.requests.tokens[index, PREDICTION_START:][: len(prediction)] = ints(prediction)
            self.guesses.prediction_lens[index] = len(prediction)

    def extend(self, texts):
        for index, text in zip(self.future_indices, texts, strict=True):
            self.requests.tokens[index, self.requests.num_tokens[index] :][: len(text)] = ints(text)
            self.requests.num_tokens[index] += len(text)

    def match(self):
        """Return each entry's (length of the match, guess). One unused entry is run too."""
        guesses, num_trees = self.guesses, len(self.future_indices) + 1
        self.compare(
            match_suffixes, self.requests, self.entries, guesses, num_trees, PREDICTION_START
        )
        return [
            (
                int(guesses.match_lens[index]),
                guesses.tokens[index][guesses.hit_rates[index] > 0].tolist(),
            )
            for index in self.future_indices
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
    matcher.requests.tokens[:, PREDICTION_START - 1] = 0  # A match must not reach back to this.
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
    hits, tries = (
        t[matcher.future_indices].tolist() for t in (matcher.guesses.hits, matcher.guesses.tries)
    )
    assert hits[0] == [0, 0, 1, 1] + [0] * (NUM_BUCKETS - 4)
    assert tries[0] == [0, 0, 1, 1, 1] + [0] * (NUM_BUCKETS - 5)
    assert hits[1] == tries[1] == [0, 0] + [1] * (NUM_BUCKETS - 3) + [23 - NUM_BUCKETS]
    assert hits[2] == tries[2] == [0] * NUM_BUCKETS
    smoothed = [
        (hit + PRIOR_WEIGHT * (n - 0.5) / (n + 1)) / (1 + PRIOR_WEIGHT)
        for n, hit in [(2, 1), (3, 1), (4, 0)]
    ]
    assert matcher.guesses.hit_rates[matcher.future_indices[0], :3].tolist() == pytest.approx(
        smoothed
    )


def test_match_suffixes_resumes_a_copy_after_an_edit(compare):
    original, elsewhere = [10, 11, 12, 13, 14, 15, 16, 17, 18, 19], [99, 16, 50]
    matcher = Matcher(compare, [original + elsewhere + start for start in ([10, 11, 12], [12])])
    matcher.match()
    matcher.extend([[13, 14, 99, 16]] * 2)  # 99 replaces 15.
    (resumed, guess), (plain, other) = matcher.match()
    assert (resumed, guess[:3]) == (1 + ANCHOR_LEN, [17, 18, 19])
    assert (plain, other[0]) == (2, 50)  # Too short a copy to count.


def test_match_suffixes_over_rounds_of_random_text(compare):
    matcher = Matcher(compare, [random.choices(range(vocab), k=30) for vocab in (2, 3, 9)])
    for _ in range(4):
        matcher.match()
        matcher.extend([random.choices(range(vocab), k=3) for vocab in (2, 3, 9)])
    assert 0 < matcher.guesses.hits.sum() < matcher.guesses.tries.sum()
