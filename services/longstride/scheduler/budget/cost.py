"""Learns what a decoding round costs, from the times of the rounds that ran.

The time is a weighted sum of terms, such as rows and context. A Kalman filter tracks the weights,
starting from a rough guess. It also says how unsure it is, which is what makes the budget try a
size that it has not timed.
"""

import math
import statistics
from typing import NamedTuple

import numpy as np

from longstride.rpc.buckets import buckets
from longstride.v1.job_pb2 import Replica

# The first guess: how many rows take as long as reading the weights once.
BALANCE = {"cuda": 256, "cpu": 12}
# The rounds after which the weights are as uncertain as at first. It starts short and grows with
# each round, so that early mistakes are soon forgotten.
MEMORY, GROWTH = 100_000, 20
PACE_MEMORY, NOISE_MEMORY = 8, 32
LEAST_NOISE = 0.02  # of a time
OUTLIER = 3  # standard deviations
OUTLIER_RUN, FIRST_ROUNDS = 3, 7


class Load(NamedTuple):
    """What a round runs. Each field is an array with an element for each round in question."""

    roots: np.ndarray
    context: np.ndarray  # tokens, summed over the roots
    level: np.ndarray  # the index of the draft's depth, or -1 without drafts
    trees: np.ndarray
    tree_context: np.ndarray
    drafts: np.ndarray
    draft_context: np.ndarray


class Cost:
    def __init__(self, replica: Replica) -> None:
        self._padded = replica.device_type == "cuda"
        self._sizes = np.array(buckets(replica.max_logit_rows))
        self._depths = np.array(replica.draft_depths) / max(replica.draft_depths[-1], 1)
        row = 1 / BALANCE[replica.device_type]
        # Up to half the balance, reading the weights hides most of a row's arithmetic.
        steps = np.diff(self._sizes) * row * np.where(self._sizes[1:] * row <= 0.5, 0.25, 1)
        passes = 0.3 * np.diff(self._depths, prepend=0)
        passes[0] += 0.08  # the handover
        # For each of `_terms`, its weight and doubt in units of one request's plain round.
        guesses = [
            (1, 0),
            (0, row / 2),
            (0, 1),
            (0.002, 0.004),
            (2e-5, 4e-5),
            (row * 1e-4, row * 2e-4),
            (row * 2, row * 4),
            (5e-6, 1e-5),
            *((step, 0.08 + step / 2) for step in steps),
            *((step, step) for step in passes),
        ]
        self._weights, doubts = np.array(guesses).T
        self._doubt = np.diag(np.append(doubts, 0.5) ** 2)  # and last, that of the pace's logarithm
        self._covariance = self._doubt.copy()
        self._pace = 0.0  # seconds in a unit, which follows the machine's other work
        self._first_paces: list[float] = []
        self._noise, self._memory = 0.05**2, 10 * GROWTH
        self._outliers = 0  # in a row; negative if they were fast

    @property
    def settled(self) -> bool:
        """Whether it is past the first rounds, of which any may be slow for being the first."""
        return len(self._first_paces) == FIRST_ROUNDS

    def _terms(self, load: Load) -> np.ndarray:
        rows, sizes = load.roots + load.drafts, self._sizes
        if self._padded:
            rows = sizes[np.searchsorted(sizes, rows).clip(max=len(sizes) - 1)]
        depth = self._depths[load.level]
        return np.column_stack(
            [
                np.ones(len(rows)),
                rows,
                rows / (rows + 12),  # how the share of a mixture's experts that are read grows
                load.roots,
                load.context,
                load.draft_context,
                depth * load.trees,
                depth * load.tree_context,
                ((rows[:, None] - sizes[:-1]) / np.diff(sizes)).clip(0, 1),
                load.level[:, None] >= np.arange(len(self._depths)),
            ]
        )

    def predict(self, load: Load) -> np.ndarray:
        """Times, of which only the ratios mean anything."""
        return self._terms(load) @ self._weights

    def doubts(self, load: Load, reference: int) -> np.ndarray:
        """The relative error to expect in each time's ratio to the one at `reference`."""
        terms = self._terms(load)
        shares = terms / (terms @ self._weights)[:, None]
        shares -= shares[reference]
        return np.sqrt(np.abs((shares @ self._covariance[:-1, :-1] * shares).sum(1)))

    def observe(self, load: Load, seconds: float) -> None:
        """A step of the filter, on the logarithm of the time."""
        terms = self._terms(load)
        (expected,) = terms @ self._weights
        shares = terms[0] / expected
        if not self.settled:
            self._first_paces.append(seconds / expected)
            self._pace = statistics.median(self._first_paces)
            return
        error = math.log(seconds / (self._pace * expected))
        covariance = self._covariance
        if abs(self._outliers) >= OUTLIER_RUN:  # The machine has changed its pace.
            covariance[-1, -1] += error**2
            self._memory = 10 * GROWTH
        self._memory = min(self._memory + GROWTH, MEMORY)
        covariance += (self._doubt - covariance) / self._memory
        covariance[-1, -1] += self._noise / PACE_MEMORY**2
        slopes = np.append(shares, 1)
        leverage = covariance @ slopes
        spread = slopes @ leverage + self._noise

        # A hiccup counts for little, but raises the noise if there are many.
        surprise = min(max(error / spread**0.5, -OUTLIER), OUTLIER)
        run = self._outliers if self._outliers * surprise > 0 else 0
        self._outliers = run + int(surprise / OUTLIER) if abs(surprise) == OUTLIER else 0
        self._noise *= 1 + (surprise**2 - 1) / NOISE_MEMORY
        self._noise = min(max(self._noise, LEAST_NOISE**2), 1)
        step = leverage * surprise / spread**0.5
        covariance -= np.outer(leverage, leverage / spread)
        self._pace *= math.exp(step[-1])
        if change := shares @ step[:-1]:
            self._weights += step[:-1] * (math.expm1(change) / change)
        # No work takes less than no time. The weights that could explain as much make up for it.
        for index in np.flatnonzero(self._weights < 0):
            step = covariance[index] * (max(-self._weights[index], 0) / covariance[index, index])
            self._weights += step[:-1]
            self._pace *= math.exp(step[-1])
        self._weights.clip(min=0, out=self._weights)
