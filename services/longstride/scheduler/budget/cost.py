"""Learns what a decoding round costs, from the times of the rounds that ran.

The time is modelled as `scale * (features @ weights)`, with features such as rows and context. An
extended Kalman filter tracks the weights and the logarithm of the scale, starting from a rough
prior. Its covariance is what makes the budget try a size of round that it has not timed.
"""

import math
import statistics
from typing import NamedTuple

import numpy as np

from longstride.rpc.buckets import buckets
from longstride.v1.job_pb2 import Replica

# The prior for the roofline's ridge: how many rows take as long as reading the weights once.
RIDGE_ROWS = {"cuda": 256, "cpu": 12}
# The prior for updating one request's recurrent state, as a share of reading the weights.
STATE_COST = 0.005
# The covariance relaxes to the prior's with this time constant, in rounds. It starts short and
# grows with each round, so that early mistakes are soon forgotten.
MIN_MEMORY_ROUNDS, MEMORY_GROWTH, MAX_MEMORY_ROUNDS = 200, 20, 100_000
# The time constants, in rounds, with which the scale and the noise follow the measurements.
SCALE_MEMORY_ROUNDS, NOISE_MEMORY_ROUNDS = 8, 32
MIN_NOISE_STD = 0.02  # relative to the time
OUTLIER_SIGMAS = 3
OUTLIERS_TO_RESCALE = 3  # This many in a row, on one side, mean that the machine's speed changed.
# Any of the first rounds may be slow for being first, so they only set the scale, by their median.
WARMUP_ROUNDS = 7


class RoundLoad(NamedTuple):
    """The work in some rounds, real or hypothetical. Each field is [rounds]."""

    num_roots: np.ndarray
    root_context: np.ndarray  # tokens of context, summed over the roots
    depth_index: np.ndarray  # in `Replica.draft_depths`, or -1 without drafts
    num_trees: np.ndarray
    tree_context: np.ndarray  # tokens of context, summed over the trees
    num_drafts: np.ndarray
    draft_context: np.ndarray  # tokens of context, summed over the draft nodes


class CostModel:
    """The filter's state is a weight for each feature and, last, the logarithm of the scale."""

    def __init__(self, replica: Replica) -> None:
        self._pads_rows = replica.device_type == "cuda"  # to the bucket of a CUDA graph
        self._buckets = sizes = np.array(buckets(replica.max_logit_rows))
        self._depths = np.array(replica.draft_depths) / max(replica.draft_depths[-1], 1)
        row_cost = 1 / RIDGE_ROWS[replica.device_type]
        # Up to half of the ridge, reading the weights hides most of a row's arithmetic.
        bucket_costs = np.diff(sizes) * row_cost * np.where(sizes[1:] * row_cost <= 0.5, 0.25, 1)
        depth_costs = 0.3 * np.diff(self._depths, prepend=0)
        depth_costs[0] += 0.08  # the handover between the workers
        # Each root's recurrent state is updated in place, unless the round has drafts: then it is
        # read, and the accepted tokens are replayed.
        state_cost = STATE_COST * any(spec.bytes_per_request for spec in replica.caches)
        # The mean and standard deviation of each weight, in the order of `_features`. The unit is
        # the time of a plain round with one request.
        priors = [
            (1, 0),  # constant
            (0, row_cost / 2),  # rows
            (0, 1),  # share of the experts that are read
            (0.002 + state_cost, 0.004 + state_cost / 2),  # roots
            (state_cost / 2, state_cost / 2),  # roots, in a round with drafts
            (2e-5, 4e-5),  # the roots' context
            (row_cost * 1e-4, row_cost * 2e-4),  # the draft nodes' context
            (row_cost * 2, row_cost * 4),  # depth times trees
            (5e-6, 1e-5),  # depth times the trees' context
            *((cost, 0.08 + cost / 2) for cost in bucket_costs),  # the step up to each bucket
            *((cost, cost) for cost in depth_costs),  # the step up to each draft depth
        ]
        self._weights, stds = np.array(priors).T
        self._prior_covariance = np.diag(np.append(stds, 0.5) ** 2)
        self._covariance = self._prior_covariance.copy()
        self._scale = 0.0  # seconds in a unit, which follows the machine's other work
        self._warmup_scales: list[float] = []
        self._noise_variance = 0.05**2
        self._memory_rounds = MIN_MEMORY_ROUNDS
        self._num_outliers = 0  # in a row; negative if they were fast

    @property
    def is_warm(self) -> bool:
        """Whether the warm-up rounds are over, so that a timed round updates the weights."""
        return len(self._warmup_scales) == WARMUP_ROUNDS

    def predict(self, load: RoundLoad) -> np.ndarray:
        """Return the rounds' times, [rounds], in a unit in which only their ratios have meaning."""
        return self._features(load) @ self._weights

    def relative_std(self, load: RoundLoad, reference: int) -> np.ndarray:
        """Return the relative error, [rounds], of each time's ratio to the one at `reference`."""
        features = self._features(load)
        gradients = features / (features @ self._weights)[:, None]
        gradients -= gradients[reference]
        return np.sqrt(np.abs((gradients @ self._covariance[:-1, :-1] * gradients).sum(1)))

    def observe(self, load: RoundLoad, seconds: float) -> None:
        """Run one step of the filter, on the logarithm of one round's time."""
        features = self._features(load)
        (predicted,) = features @ self._weights
        if not self.is_warm:
            self._warmup_scales.append(seconds / predicted)
            self._scale = statistics.median(self._warmup_scales)
            return
        error = math.log(seconds / (self._scale * predicted))
        self._add_process_noise(error)
        self._correct(features[0] / predicted, error)
        self._clamp_weights()

    def _features(self, load: RoundLoad) -> np.ndarray:
        """Return the quantities in which a round's time is linear, [rounds, features]."""
        rows, sizes = load.num_roots + load.num_drafts, self._buckets
        if self._pads_rows:
            rows = sizes[np.searchsorted(sizes, rows).clip(max=len(sizes) - 1)]
        depth = self._depths[load.depth_index]
        return np.column_stack(
            [
                np.ones(len(rows)),
                rows,
                rows / (rows + 12),  # how the share of a mixture's experts that are read grows
                load.num_roots,
                load.num_roots * (load.depth_index >= 0),
                load.root_context,
                load.draft_context,
                depth * load.num_trees,
                depth * load.tree_context,
                ((rows[:, None] - sizes[:-1]) / np.diff(sizes)).clip(0, 1),
                load.depth_index[:, None] >= np.arange(len(self._depths)),
            ]
        )

    def _add_process_noise(self, error: float) -> None:
        """Widen the covariance for the time that has passed, and more if the speed has changed."""
        covariance = self._covariance
        if abs(self._num_outliers) >= OUTLIERS_TO_RESCALE:
            covariance[-1, -1] += error**2
            self._memory_rounds = MIN_MEMORY_ROUNDS
        self._memory_rounds = min(self._memory_rounds + MEMORY_GROWTH, MAX_MEMORY_ROUNDS)
        covariance += (self._prior_covariance - covariance) / self._memory_rounds
        covariance[-1, -1] += self._noise_variance / SCALE_MEMORY_ROUNDS**2

    def _correct(self, gradient: np.ndarray, error: float) -> None:
        """Update the state, given the error of the log time and its gradient, [features]."""
        jacobian = np.append(gradient, 1)
        cross_covariance = self._covariance @ jacobian
        error_variance = jacobian @ cross_covariance + self._noise_variance
        # An outlier is clipped, so it counts for little, but many of them raise the noise.
        z_score = min(max(error / error_variance**0.5, -OUTLIER_SIGMAS), OUTLIER_SIGMAS)
        self._track_noise(z_score)
        step = cross_covariance * z_score / error_variance**0.5
        self._covariance -= np.outer(cross_covariance, cross_covariance / error_variance)
        self._scale *= math.exp(step[-1])
        # The step is stretched so that the time, which is linear in the weights, changes by the
        # factor that the filter chose for its logarithm.
        if log_change := gradient @ step[:-1]:
            self._weights += step[:-1] * (math.expm1(log_change) / log_change)

    def _track_noise(self, z_score: float) -> None:
        """Update the measurement noise, and the count of outliers in a row."""
        on_same_side = self._num_outliers if self._num_outliers * z_score > 0 else 0
        is_outlier = abs(z_score) == OUTLIER_SIGMAS
        self._num_outliers = on_same_side + int(z_score / OUTLIER_SIGMAS) if is_outlier else 0
        self._noise_variance *= 1 + (z_score**2 - 1) / NOISE_MEMORY_ROUNDS
        self._noise_variance = min(max(self._noise_variance, MIN_NOISE_STD**2), 1)

    def _clamp_weights(self) -> None:
        """Raise negative weights to zero, and let the correlated ones make up for the change."""
        covariance = self._covariance
        for index in np.flatnonzero(self._weights < 0):
            step = covariance[index] * (max(-self._weights[index], 0) / covariance[index, index])
            self._weights += step[:-1]
            self._scale *= math.exp(step[-1])
        self._weights.clip(min=0, out=self._weights)
