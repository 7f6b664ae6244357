"""Builds random lattices, and lists their paths by brute force."""

import math
import random

import torch

from longstride_kernels.tables import BRANCHES, MAX_RUN
from tests.kernels.builders import empty_lattice, ints

NUM_STATES = 6


def random_lattice(num_trees):
    """Return a lattice whose states lead only to later ones, with room for a suffix guess."""
    lattice = empty_lattice(num_trees, NUM_STATES + MAX_RUN)
    for entry in range(num_trees):
        for state in range(NUM_STATES):
            scores, tokens = (2 * torch.randn(40)).log_softmax(0).topk(BRANCHES)
            lattice.tokens[entry, state], lattice.scores[entry, state] = tokens, scores
            later = [-1, *range(state + 1, min(state + 3, NUM_STATES))]
            lattice.successors[entry, state] = ints(random.choices(later, k=BRANCHES))
    return lattice


def all_paths(lattice, entry, root_state, depth, max_children=BRANCHES):
    """Return the log-probability of each sequence of at most `depth` tokens in a lattice."""
    tokens, scores, successors = (table[entry, :, :max_children].tolist() for table in lattice)

    def walk(state, path, total):
        if state >= 0 and len(path) < depth:
            for token, score, successor in zip(*(t[state] for t in tables), strict=True):
                if score > -math.inf:
                    yield (*path, token), total + score
                    yield from walk(successor, (*path, token), total + score)

    tables = tokens, scores, successors
    paths = list(walk(root_state, (), 0))
    assert len(dict(paths)) == len(paths), "a sequence has two paths"
    return dict(paths)
