"""`merge_suffix` merges each entry's suffix guess into its lattice, as states from `root_state` on.

The draft model's states come before `root_state`, and start at state 0. A `root_state` of 0 means
that there is no draft model.

State `root_state + j` follows the first j guessed tokens. It is a copy of the model's state after
the same tokens, if there is one. The next guessed token gets the probability
`rate + (1 - rate) * p`, where `rate` is the guess's hit rate and `p` is the model's probability,
and every other token gets `(1 - rate) * p`. A token that both propose is thus one node, not two.
"""

import math

import torch
import triton
import triton.language as tl

from longstride_kernels.operation import Operation
from longstride_kernels.speculation.suffix_match import SuffixState
from longstride_kernels.tables import Entries, Lattice, descending_ranks, positive_counts


def _reference(lattice: Lattice, entries: Entries, guesses: SuffixState, root_state: int) -> None:
    num_branches = lattice.tokens.shape[2]
    for entry, _ in positive_counts(entries.max_drafts[: len(lattice.tokens)]):
        future_index = int(entries.future_indices[entry])
        hit_rates = [*guesses.hit_rates[future_index].tolist(), 0]
        tokens, scores, successors = (table[entry].tolist() for table in lattice)
        state, new_states = 0 if root_state else -1, []
        for step, guess in enumerate(guesses.tokens[future_index].tolist()):
            edges = [(-1, -math.inf, -1)] * num_branches  # (token, score, successor)
            if state >= 0:
                edges = list(zip(tokens[state], scores[state], successors[state], strict=True))
            if rate := hit_rates[step]:
                branch = next((i for i, edge in enumerate(edges) if edge[0] == guess), None)
                _, model_score, state = (guess, -math.inf, -1) if branch is None else edges[branch]
                edges = [(token, score + math.log(1 - rate), to) for token, score, to in edges]
                edges[-1 if branch is None else branch] = (
                    guess,
                    math.log(rate + (1 - rate) * math.exp(model_score)),
                    root_state + step + 1 if hit_rates[step + 1] else state,
                )
            new_states.append(sorted(edges, key=lambda edge: -edge[1]))
            if not hit_rates[step + 1]:
                break
        fields = torch.tensor(new_states, dtype=torch.float64).unbind(2)
        for table, values in zip(lattice, fields, strict=True):
            table[entry, root_state : root_state + len(new_states)] = values


@triton.jit(do_not_specialize=["num_states", "root_state"])
def _merge_suffix_kernel(
    lattice, entries, guesses, num_states, root_state, MAX_RUN: tl.constexpr, BRANCHES: tl.constexpr
):
    entry = tl.program_id(0)
    if tl.load(entries.max_drafts + entry) > 0:
        guess_start = tl.load(entries.future_indices + entry) * MAX_RUN
        hit_rates = tl.load(guesses.hit_rates + guess_start + tl.arange(0, MAX_RUN))
        guess_len = tl.sum((hit_rates > 0).to(tl.int32))
        branches = tl.arange(0, BRANCHES)
        state = tl.where(root_state > 0, 0, -1)  # The model's state after `step` guessed tokens.
        for step in range(tl.maximum(guess_len, 1)):
            src = (entry * num_states + state) * BRANCHES + branches
            tokens = tl.load(lattice.tokens + src, state >= 0, other=-1)
            scores = tl.load(lattice.scores + src, state >= 0, other=-float("inf"))
            successors = tl.load(lattice.successors + src, state >= 0, other=-1)
            if guess_len > 0:
                guess = tl.load(guesses.tokens + guess_start + step)
                rate = tl.load(guesses.hit_rates + guess_start + step)
                agrees = tokens == guess
                state = tl.max(tl.where(agrees, successors, -1))
                merged = tl.log(rate + (1 - rate) * tl.sum(tl.where(agrees, tl.exp(scores), 0)))
                # A token that the model did not propose takes the place of its worst.
                is_guess = branches == tl.min(tl.where(agrees, branches, BRANCHES - 1))
                tokens = tl.where(is_guess, guess, tokens)
                scores = tl.where(is_guess, merged, scores + tl.log(1 - rate))
                next_state = tl.where(step + 1 < guess_len, root_state + step + 1, state)
                successors = tl.where(is_guess, next_state, successors)
            dst = (entry * num_states + root_state + step) * BRANCHES + descending_ranks(scores)
            tl.store(lattice.tokens + dst, tokens)
            tl.store(lattice.scores + dst, scores)
            tl.store(lattice.successors + dst, successors)


def _launch(lattice: Lattice, entries: Entries, guesses: SuffixState, root_state: int) -> None:
    num_trees, num_states, num_branches = lattice.tokens.shape
    _merge_suffix_kernel[(num_trees,)](
        lattice, entries, guesses, num_states, root_state,
        MAX_RUN=guesses.tokens.shape[1], BRANCHES=num_branches, num_warps=1,
    )  # fmt: skip


merge_suffix = Operation(_launch, _reference)
