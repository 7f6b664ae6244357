"""Counts the tokens of a request's predicted output that the real output repeats."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# Shorter matches happen by chance in any two texts.
MATCH_TOKENS = 4


class Prediction:
    """A predicted output. Its n-grams are sorted once, so each choice costs only its own length."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._ngram_size = min(MATCH_TOKENS, len(tokens))
        if self._ngram_size:
            ngrams = self._ngrams(tokens)
            self._starts = np.argsort(ngrams, kind="stable")
            self._sorted_ngrams = ngrams[self._starts]

    def accepted_tokens(self, output: Sequence[int]) -> int:
        """Count the predicted tokens that lie in an n-gram of MATCH_TOKENS which `output` has too.

        An n-gram that the output has k times matches its first k occurrences in the prediction.
        """
        if not 0 < self._ngram_size <= len(output):
            return 0
        ngrams = np.sort(self._ngrams(output))
        earlier_copies = np.arange(len(ngrams)) - ngrams.searchsorted(ngrams)
        indices = self._sorted_ngrams.searchsorted(ngrams) + earlier_copies
        matched = indices[indices < self._sorted_ngrams.searchsorted(ngrams, "right")]
        gaps = np.diff(np.sort(self._starts[matched]), prepend=-self._ngram_size)
        return min(int(gaps.clip(max=self._ngram_size).sum()), len(output))

    def _ngrams(self, tokens: Sequence[int]) -> np.ndarray:
        """Return the n-gram at each position as a byte string, [len(tokens) - ngram_size + 1]."""
        windows = sliding_window_view(np.fromiter(tokens, np.int32), self._ngram_size)
        return windows.copy().view(f"S{4 * self._ngram_size}").ravel()
