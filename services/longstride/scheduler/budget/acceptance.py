"""Learns what each request gains from more nodes, and from a deeper draft.

A tree grows likeliest node first, so its first n nodes are the tree of size n. One round therefore
shows what every smaller and shallower tree would have gained. Nodes are counted in groups that
double in size, under the least depth that finds them.

A request's estimate starts from the replica's, and that from a hopeful guess. Evidence fades, so
what has not been tried for a while looks worth trying again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longstride.v1.job_pb2 import Replica

REQUEST_MEMORY, REPLICA_MEMORY = 64, 1024  # rounds
# The first guess, in tokens a round for each group of nodes, and the rounds that it counts as.
SUFFIX_GUESS, MODEL_GUESS, GUESS_WEIGHT = 0.2, 0.45, 2
# The rounds that the replica's estimate counts as for a request. Suffix matching varies far more
# between requests than a model does, and each gets the benefit of the doubt.
SUFFIX_WEIGHT, MODEL_WEIGHT = 6, 32
SUFFIX_HOPE, PREDICTION_HOPE = 0.02, 1.0


class Outcome(NamedTuple):
    """One request's tree in one round."""

    slot: int
    planned: int
    grown: int
    accepted: Sequence[int]  # the numbers of the nodes on its run
    guessed: int  # how many of those suffix matching proposed


class Acceptance:
    def __init__(self, replica: Replica) -> None:
        depths = np.array(replica.draft_depths)
        self.firsts = 2 ** np.arange(max(replica.max_nodes - 1, 1).bit_length())
        self.sizes = np.minimum(2 * self.firsts, replica.max_nodes) - self.firsts
        self._levels = np.searchsorted(depths, np.arange(replica.max_run + 1)).tolist()
        self._suffix = suffix = (depths == 0)[:, None]
        self._weights = np.where(suffix, SUFFIX_WEIGHT, MODEL_WEIGHT)
        # Node n lies no deeper than n.
        reached = ~suffix & (np.append(0, depths[:-1])[:, None] < 2 * self.firsts - 1)
        accepted = SUFFIX_GUESS * suffix + MODEL_GUESS * reached / np.maximum(reached.sum(0), 1)
        self._guess = np.stack([accepted, np.minimum(2 * accepted.cumsum(0), self.sizes)])
        # [nodes or rounds, accepted or grown, depth, group]
        self._replica = np.zeros((2, *self._guess.shape))
        self._requests = np.zeros((replica.max_running_requests, *self._replica.shape))
        self._hopes = np.zeros(replica.max_running_requests)

    def admit(self, slot: int, predicted: bool) -> None:
        self._requests[slot] = 0
        self._hopes[slot] = PREDICTION_HOPE if predicted else SUFFIX_HOPE

    def observe(self, level: int, outcomes: list[Outcome]) -> None:
        """Takes a round. `level` is the index of its depth."""
        self._requests *= 1 - 1 / REQUEST_MEMORY
        self._replica *= 1 - 1 / REPLICA_MEMORY
        if not outcomes:
            return
        seen = np.zeros((len(outcomes), *self._replica.shape))
        for counts, outcome in zip(seen, outcomes, strict=True):
            for depth, node in enumerate(outcome.accepted, 1):
                needed = 0 if depth <= outcome.guessed else self._levels[depth]
                if needed <= level:  # Only simulated acceptance goes deeper.
                    counts[0, 0, needed, node.bit_length() - 1] += 1
        totals = np.array([(outcome.planned, outcome.grown) for outcome in outcomes])
        planned, grown = (totals.T[:, :, None] + 1 - self.firsts).clip(0, self.sizes)
        seen[:, 0, 1, level], seen[:, 1, 1, level] = grown, planned / self.sizes
        seen[:, 1, 0, : level + 1] = seen[:, 1, 1, level, None]
        self._requests[[outcome.slot for outcome in outcomes]] += seen
        self._replica += seen.sum(0)

    def expect(self, slots: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """[depth, request, group]: the nodes that a round would accept, and those it would grow."""
        common = self._blend(self._replica, self._guess, GUESS_WEIGHT, True)
        # Copied text says little about what the model would add to other text.
        copying = (common[0, 0, 0] * self._suffix[0]) ** 2
        common = np.maximum(common, self._guess * copying * ~self._suffix)
        hoped = common + self._hopes[slots, None, None, None] * self._suffix
        own = self._blend(self._requests[slots].swapaxes(0, 1), hoped, self._weights, self._suffix)
        accepted, grown = own.transpose(1, 2, 0, 3)
        accepted = np.minimum(accepted.cumsum(0), self.sizes)
        return accepted, grown.clip(accepted, self.sizes)

    def _blend(
        self,
        counts: np.ndarray,
        guess: np.ndarray,
        weight: np.ndarray | float,
        chained: np.ndarray | bool,
    ) -> np.ndarray:
        """Nodes a round. Along a chain, the next group is twice as deep: its rate is the square."""
        nodes, rounds = counts
        rates = ((nodes + weight * guess) / (rounds + weight) / self.sizes).clip(max=1)
        # The more suffix matching finds, the less is left to the model.
        found = ((rates - guess)[..., :1, :1, :1] * self._suffix[0]).clip(min=0)
        guess = guess * (1 - found * ~self._suffix)
        guess[..., 1:] = np.maximum(guess[..., 1:], chained * rates[..., :-1] ** 2 * self.sizes[1:])
        return (nodes + weight * guess) / (rounds + weight)
