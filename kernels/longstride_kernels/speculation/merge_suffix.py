"""Merges each entry's suffix guess into its lattice, as new states from `root` on.

State `root + j` follows j guessed tokens. It copies the model's state at that point, if there is
one (the model starts at state 0, unless `root` is 0), and gives the guessed token the probability
`rate + (1 - rate) * p`. A token that both propose is thus one node, not two.
"""

import math

import torch
import triton
import triton.language as tl

from longstride_kernels.operation import Operation
from longstride_kernels.speculation.suffix_match import Guesses
from longstride_kernels.tables import Entries, Lattice, active


def _reference(lattice: Lattice, entries: Entries, guesses: Guesses, root: int) -> None:
    branches = lattice.tokens.shape[2]
    for entry, _ in active(entries.num_drafts[: len(lattice.tokens)]):
        slot = int(entries.future_indices[entry])
        rates = [*guesses.rates[slot].tolist(), 0]
        tokens, scores, successors = (table[entry].tolist() for table in lattice)
        state, grafted = 0 if root else -1, []
        for step, guess in enumerate(guesses.tokens[slot].tolist()):
            edges = [(-1, -math.inf, -1)] * branches
            if state >= 0:
                edges = list(zip(tokens[state], scores[state], successors[state], strict=True))
            if rate := rates[step]:
                rank = next((i for i, edge in enumerate(edges) if edge[0] == guess), None)
                _, score, state = (guess, -math.inf, -1) if rank is None else edges[rank]
                edges = [(token, s + math.log(1 - rate), after) for token, s, after in edges]
                edges[-1 if rank is None else rank] = (
                    guess,
                    math.log(rate + (1 - rate) * math.exp(score)),
                    root + step + 1 if rates[step + 1] else state,
                )
            grafted.append(sorted(edges, key=lambda edge: -edge[1]))
            if not rates[step + 1]:
                break
        columns = torch.tensor(grafted, dtype=torch.float64).unbind(2)
        for table, column in zip(lattice, columns, strict=True):
            table[entry, root : root + len(grafted)] = column


@triton.jit(do_not_specialize=["states", "root"])
def _graft(lattice, entries, guesses, states, root, MAX_RUN: tl.constexpr, BRANCHES: tl.constexpr):
    entry = tl.program_id(0)
    if tl.load(entries.num_drafts + entry) > 0:
        guessed = tl.load(entries.future_indices + entry) * MAX_RUN
        rates = tl.load(guesses.rates + guessed + tl.arange(0, MAX_RUN))
        size = tl.sum((rates > 0).to(tl.int32))
        rank = tl.arange(0, BRANCHES)
        state = tl.where(root > 0, 0, -1)
        for step in range(tl.maximum(size, 1)):
            source = (entry * states + state) * BRANCHES + rank
            token = tl.load(lattice.tokens + source, state >= 0, other=-1)
            score = tl.load(lattice.scores + source, state >= 0, other=-float("inf"))
            after = tl.load(lattice.successors + source, state >= 0, other=-1)
            if size > 0:
                guess = tl.load(guesses.tokens + guessed + step)
                rate = tl.load(guesses.rates + guessed + step)
                same = token == guess
                state = tl.max(tl.where(same, after, -1))
                merged = tl.log(rate + (1 - rate) * tl.sum(tl.where(same, tl.exp(score), 0)))
                # A token that the model did not propose takes the place of its worst.
                place = rank == tl.min(tl.where(same, rank, BRANCHES - 1))
                token = tl.where(place, guess, token)
                score = tl.where(place, merged, score + tl.log(1 - rate))
                after = tl.where(place, tl.where(step + 1 < size, root + step + 1, state), after)
            ties = (score[None, :] == score[:, None]) & (rank[None, :] < rank[:, None])
            order = tl.sum(((score[None, :] > score[:, None]) | ties).to(tl.int32), 1)
            target = (entry * states + root + step) * BRANCHES + order
            tl.store(lattice.tokens + target, token)
            tl.store(lattice.scores + target, score)
            tl.store(lattice.successors + target, after)


def _launch(lattice: Lattice, entries: Entries, guesses: Guesses, root: int) -> None:
    count, states, branches = lattice.tokens.shape
    _graft[(count,)](
        lattice, entries, guesses, states, root, guesses.tokens.shape[1], branches, num_warps=1
    )


merge_suffix = Operation(_launch, _reference)
