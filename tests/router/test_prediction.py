"""Counting the tokens of a prediction that an output repeats."""

import random
from collections import Counter

import pytest

from longstride.router.prediction import Prediction


@pytest.mark.parametrize(
    ("prediction", "output", "accepted"),
    [
        ("abcdefgh", "xxefghxabcd", 8),
        ("abcdefgh", "abcxefg", 0),
        ("abcdxabcd", "abcdzzzzzz", 4),
        ("ab", "xab", 2),
        ("", "abc", 0),
        ("abcd", "", 0),
    ],
)
def test_accepted_prediction_tokens(prediction, output, accepted):
    assert Prediction(prediction.encode()).accepted_tokens(output.encode()) == accepted


def test_accepted_prediction_tokens_match_their_definition():
    rng = random.Random(0)
    for _ in range(300):
        predicted, output = (rng.choices([0, 1, 256], k=rng.randrange(4, 80)) for _ in "ab")
        unused = Counter(tuple(output[i : i + 4]) for i in range(len(output) - 3))
        covered = set()
        for i in range(len(predicted) - 3):
            if unused[ngram := tuple(predicted[i : i + 4])]:
                unused[ngram] -= 1
                covered.update(range(i, i + 4))
        assert Prediction(predicted).accepted_tokens(output) == min(len(covered), len(output))
