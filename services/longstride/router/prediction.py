"""Counts how much of a predicted output came true."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# Shorter matches happen by chance in any two texts.
MATCH_TOKENS = 4


class Prediction:
    """Sorts its stretches once, so that each choice of a call costs only its own length."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._width = min(MATCH_TOKENS, len(tokens))
        if self._width:
            stretches = self._stretches(tokens)
            self._starts = np.argsort(stretches, kind="stable")
            self._sorted = stretches[self._starts]

    def accepted_tokens(self, output: Sequence[int]) -> int:
        """Its tokens that lie in a stretch of MATCH_TOKENS which the output repeats.

        A stretch that the output has n times matches its first n places in the prediction.
        """
        if not 0 < self._width <= len(output):
            return 0
        stretches = np.sort(self._stretches(output))
        earlier_copies = np.arange(len(stretches)) - stretches.searchsorted(stretches)
        places = self._sorted.searchsorted(stretches) + earlier_copies
        matched = places[places < self._sorted.searchsorted(stretches, "right")]
        steps = np.diff(np.sort(self._starts[matched]), prepend=-self._width)
        return min(int(steps.clip(max=self._width).sum()), len(output))

    def _stretches(self, tokens: Sequence[int]) -> np.ndarray:
        """[len(tokens) - width + 1]: the bytes of the ids from each place on."""
        windows = sliding_window_view(np.fromiter(tokens, np.int32), self._width)
        return windows.copy().view(f"S{4 * self._width}").ravel()
