"""Learns what each request gains from more draft nodes, and from a deeper draft.

A tree grows likeliest node first, so its first n nodes are the tree of size n. One round therefore
shows what every smaller and shallower tree would have gained. Nodes are counted in *tiers* that
double in size (node 1, nodes 2 and 3, nodes 4 to 7, ...), under the least depth that finds them.
A depth index refers to `Replica.draft_depths`, in which depth 0 is suffix matching alone.

The prior of a request's estimate is the replica's estimate, and the prior of that is optimistic.
Counts decay, so what has not been tried for a while looks worth trying again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longstride.v1.job_pb2 import Replica

# The time constants of the counts' decay, in rounds.
REQUEST_DECAY_ROUNDS, REPLICA_DECAY_ROUNDS = 64, 1024
# The replica's prior, in accepted tokens a round for each tier, and the rounds that it counts as.
SUFFIX_PRIOR, MODEL_PRIOR, PRIOR_ROUNDS = 0.2, 0.45, 2
# The rounds that the replica's estimate counts as in a request's. Suffix matching varies far more
# between requests than a draft model does.
SUFFIX_PRIOR_ROUNDS, MODEL_PRIOR_ROUNDS = 6, 32
# Added to a request's prior for suffix matching, so that each request tries it. The larger bonus
# is for a request that has a prediction.
SUFFIX_BONUS, PREDICTION_BONUS = 0.02, 1.0

# Counts have the shape [NODES or ROUNDS, ACCEPTED or GROWN, depths, tiers]: a number of nodes, and
# the number of rounds in which they could have been seen.
NODES, ROUNDS = 0, 1
ACCEPTED, GROWN = 0, 1


class TreeOutcome(NamedTuple):
    """What became of one request's tree in one round."""

    future_index: int
    num_planned: int  # draft nodes that the plan allowed
    num_grown: int  # draft nodes that the drafter proposed
    accepted_nodes: Sequence[int]  # the numbers of the nodes on the run
    num_by_suffix: int  # how many of the first of those suffix matching proposed


class AcceptanceModel:
    """Keeps decaying counts of grown and accepted nodes, for the replica and for each request."""

    def __init__(self, replica: Replica) -> None:
        depths = np.array(replica.draft_depths)
        # [tiers]: the number of each tier's first node, and how many nodes the tier has
        self.tier_starts = starts = 2 ** np.arange(max(replica.max_nodes - 1, 1).bit_length())
        self.tier_sizes = np.minimum(2 * starts, replica.max_nodes) - starts
        # For each depth of a node, the index of the least draft depth that reaches it.
        self._depth_indices = np.searchsorted(depths, np.arange(replica.max_run + 1)).tolist()
        self._is_suffix = is_suffix = (depths == 0)[:, None]  # [depths, 1]
        self._prior_rounds = np.where(is_suffix, SUFFIX_PRIOR_ROUNDS, MODEL_PRIOR_ROUNDS)

        # Node n lies no deeper than n. A tier's prior is spread over the depths that can add to it.
        adds = ~is_suffix & (np.append(0, depths[:-1])[:, None] < 2 * starts - 1)
        accepted = SUFFIX_PRIOR * is_suffix + MODEL_PRIOR * adds / np.maximum(adds.sum(0), 1)
        grown = np.minimum(2 * accepted.cumsum(0), self.tier_sizes)
        self._prior = np.stack([accepted, grown])
        self._replica_counts = np.zeros((2, *self._prior.shape))
        self._request_counts = np.zeros((replica.max_running_requests, 2, *self._prior.shape))
        self._suffix_bonuses = np.zeros(replica.max_running_requests)

    def reset_request(self, future_index: int, has_prediction: bool) -> None:
        self._request_counts[future_index] = 0
        self._suffix_bonuses[future_index] = PREDICTION_BONUS if has_prediction else SUFFIX_BONUS

    def observe(self, depth_index: int, outcomes: list[TreeOutcome]) -> None:
        """Decay all counts by one round, and add the trees of a round at the given draft depth."""
        self._request_counts *= 1 - 1 / REQUEST_DECAY_ROUNDS
        self._replica_counts *= 1 - 1 / REPLICA_DECAY_ROUNDS
        if not outcomes:
            return
        new = np.zeros((len(outcomes), *self._replica_counts.shape))
        for counts, outcome in zip(new, outcomes, strict=True):
            for depth, node in enumerate(outcome.accepted_nodes, 1):
                least_index = 0 if depth <= outcome.num_by_suffix else self._depth_indices[depth]
                if least_index <= depth_index:  # Only simulated acceptance goes deeper.
                    counts[NODES, ACCEPTED, least_index, node.bit_length() - 1] += 1
        totals = np.array([(outcome.num_planned, outcome.num_grown) for outcome in outcomes])
        planned, grown = (totals.T[:, :, None] + 1 - self.tier_starts).clip(0, self.tier_sizes)
        rounds = planned / self.tier_sizes  # [trees, tiers]; half a tier counts as half a round
        new[:, NODES, GROWN, depth_index] = grown
        new[:, ROUNDS, GROWN, depth_index] = rounds
        new[:, ROUNDS, ACCEPTED, : depth_index + 1] = rounds[:, None]
        self._request_counts[[outcome.future_index for outcome in outcomes]] += new
        self._replica_counts += new.sum(0)

    def predict(self, future_indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes that a round would accept and grow, both [depths, requests, tiers]."""
        is_suffix = self._is_suffix
        shared = self._estimate(self._replica_counts, self._prior, PRIOR_ROUNDS, is_chain=True)
        # Copied text says little about what the model would add to other text.
        copying = (shared[ACCEPTED, 0, 0] * is_suffix[0]) ** 2
        shared = np.maximum(shared, self._prior * copying * ~is_suffix)

        priors = shared + self._suffix_bonuses[future_indices, None, None, None] * is_suffix
        counts = self._request_counts[future_indices].swapaxes(0, 1)
        estimates = self._estimate(counts, priors, self._prior_rounds, is_chain=is_suffix)
        accepted, grown = estimates.transpose(1, 2, 0, 3)
        accepted = np.minimum(accepted.cumsum(0), self.tier_sizes)
        return accepted, grown.clip(accepted, self.tier_sizes)

    def _estimate(
        self,
        counts: np.ndarray,
        prior: np.ndarray,
        prior_rounds: np.ndarray | float,
        is_chain: np.ndarray | bool,
    ) -> np.ndarray:
        """Return the nodes a round, as a weighted mean of `counts` and `prior`.

        The prior and the result are [..., ACCEPTED or GROWN, depths, tiers], and `counts` is two of
        those. `prior_rounds` and `is_chain` are scalars or [depths, 1].
        """
        nodes, rounds = counts
        sizes, is_suffix = self.tier_sizes, self._is_suffix
        rates = ((nodes + prior_rounds * prior) / (rounds + prior_rounds) / sizes).clip(max=1)
        # The more suffix matching finds, the less is left to the model.
        suffix_excess = ((rates - prior)[..., :1, :1, :1] * is_suffix[0]).clip(min=0)
        prior = prior * (1 - suffix_excess * ~is_suffix)
        # Along a chain the next tier is twice as deep, so its rate is the square of this one's.
        prior[..., 1:] = np.maximum(prior[..., 1:], is_chain * rates[..., :-1] ** 2 * sizes[1:])
        return (nodes + prior_rounds * prior) / (rounds + prior_rounds)
