"""Guesses each request's next tokens from the longest earlier match of its latest ones.

The search covers the request's own tokens and its prediction, which lies in the same row from
column `prediction_start`. Of equally long matches the last wins. Each guessed token gets the
request's own hit rate after matches of that length, smoothed towards 1 - 1.5 / (length + 1).

An edited copy goes on soon after the place where it left its source. So the anchor is where the
latest good guess failed, and a match that ends just past it counts as longer.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Entries, Requests, active, token_row

MAX_MATCH = 32
PRIOR_WEIGHT = 4
RESUME = 4  # the match that sets an anchor, how far past it one may end, and what that adds
LENGTHS = 16  # hit counts are kept for each match length below this; longer ones share the last


class Guesses(NamedTuple):
    """Suffix matching's state for each slot."""

    tokens: Tensor  # [R, MAX_RUN] the latest guess; -1 past its end
    rates: Tensor  # [R, MAX_RUN] float32; 0 past its end
    matched: Tensor  # [R] the length of the match behind it
    known: Tensor  # [R] tokens known when it was made
    hits: Tensor  # [R, LENGTHS]
    tries: Tensor  # [R, LENGTHS]
    predicted: Tensor  # [R] tokens in the prediction
    source: Tensor  # [R] the column that the guess was copied from
    anchor: Tensor  # [R] a column, or 0


def _reference(
    requests: Requests, entries: Entries, guesses: Guesses, count: int, prediction_start: int
) -> None:
    for entry, _ in active(entries.num_drafts[:count]):
        slot = int(entries.future_indices[entry])
        row, known = requests.tokens[slot].numpy(), int(requests.num_tokens[slot])
        guess, rates, matched, then, hits, tries, predicted, sources, anchor = map(
            Tensor.numpy, guesses
        )
        seen, streak = min(known - then[slot], int((rates[slot] > 0).sum())), 0
        while streak < seen:
            bucket = min(matched[slot] + streak, LENGTHS - 1)
            tries[slot, bucket] += 1
            if guess[slot, streak] != row[then[slot] + streak]:
                break
            hits[slot, bucket] += 1
            streak += 1
        if seen > 0 and matched[slot] + streak >= RESUME:
            anchor[slot] = sources[slot] + streak

        length, source = 0, 0
        prediction_end = prediction_start + predicted[slot]
        for first, end in (0, known), (prediction_start, prediction_end):
            after, size = np.arange(first + 1, end), 0
            while size < min(MAX_MATCH, known):
                after = after[
                    (after - size > first) & (row[after - size - 1] == row[known - size - 1])
                ]
                if not len(after):
                    break
                size += 1
                length, source = max((length, source), (size, after[-1]))
                near = after[(after >= anchor[slot]) & (after <= anchor[slot] + RESUME)]
                if anchor[slot] and len(near):
                    length, source = max((length, source), (size + RESUME, near[-1]))

        steps = np.arange(guess.shape[1])
        if source < known:  # A guess that reaches the present repeats itself.
            columns, real = source + steps % (known - source), length + 0 * steps > 0
        else:
            real = source + steps < prediction_end
            columns = (source + steps) * real
        reach = length + steps
        buckets = reach.clip(max=LENGTHS - 1)
        smoothed = hits[slot, buckets] + PRIOR_WEIGHT * (1 - 1.5 / (reach + 1))
        guess[slot] = np.where(real, row[columns], -1)
        rates[slot] = np.where(real, smoothed / (tries[slot, buckets] + PRIOR_WEIGHT), 0)
        matched[slot], then[slot], sources[slot] = length, known, source


@triton.jit
def _longest(
    row, known, first, end, anchor,
    MAX_MATCH: tl.constexpr, RESUME: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The best match that ends in [first, end - 1), as its length << 32 | the column after it."""
    best = tl.zeros([], tl.int64)
    for start in range(first + 1, end, BLOCK):
        after = start + tl.arange(0, BLOCK)
        alive = after < end
        near = (anchor > 0) & (after >= anchor) & (after <= anchor + RESUME)
        longer = (tl.where(near, RESUME, 0).to(tl.int64) << 32) + after
        size = known * 0
        found = best * 0 + 1
        while (found > 0) & (size < tl.minimum(MAX_MATCH, known)):
            alive &= after - size > first
            alive &= tl.load(row + after - size - 1, alive) == tl.load(row + known - size - 1)
            size += 1
            found = tl.max(tl.where(alive, (size.to(tl.int64) << 32) + longer, 0))
            best = tl.maximum(best, found)
    return best


@triton.jit
def _match(
    requests, entries, guesses, prediction_start,
    MAX_RUN: tl.constexpr, MAX_MATCH: tl.constexpr, LENGTHS: tl.constexpr,
    PRIOR_WEIGHT: tl.constexpr, RESUME: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(0)
    if tl.load(entries.num_drafts + entry) > 0:
        slot = tl.load(entries.future_indices + entry)
        row, known = token_row(requests, slot), tl.load(requests.num_tokens + slot)
        step, bucket = tl.arange(0, MAX_RUN), tl.arange(0, LENGTHS)
        cell, counter = slot * MAX_RUN + step, slot * LENGTHS + bucket

        # Score the previous guess against the tokens that came.
        then = tl.load(guesses.known + slot)
        seen = (then + step < known) & (tl.load(guesses.rates + cell) > 0)
        right = seen & (tl.load(guesses.tokens + cell) == tl.load(row + then + step, seen))
        streak = tl.min(tl.where(right, MAX_RUN, step))
        matched = tl.load(guesses.matched + slot)
        counted = tl.minimum(matched + step, LENGTHS - 1) == bucket[:, None]
        hits = tl.load(guesses.hits + counter) + tl.sum((counted & (step < streak)).to(tl.int32), 1)
        tried = counted & (seen & (step <= streak))
        tries = tl.load(guesses.tries + counter) + tl.sum(tried.to(tl.int32), 1)
        good = (tl.max(seen.to(tl.int32)) > 0) & (matched + streak >= RESUME)
        failed_at = tl.load(guesses.source + slot) + streak
        anchor = tl.where(good, failed_at, tl.load(guesses.anchor + slot))

        prediction_end = prediction_start + tl.load(guesses.predicted + slot)
        best = tl.maximum(
            _longest(row, known, 0, known, anchor, MAX_MATCH, RESUME, BLOCK),
            _longest(
                row, known, prediction_start, prediction_end, anchor, MAX_MATCH, RESUME, BLOCK
            ),
        )
        length, source = (best >> 32).to(tl.int32), best.to(tl.int32)
        column = source + tl.where(source < known, step % tl.maximum(known - source, 1), step)
        real = (length > 0) & (column < prediction_end)
        reach = length + step
        index = tl.minimum(reach, LENGTHS - 1)
        smoothed = tl.gather(hits, index, 0) + PRIOR_WEIGHT * (1 - 1.5 / (reach + 1))
        rate = smoothed / (tl.gather(tries, index, 0) + PRIOR_WEIGHT)
        tl.debug_barrier()
        tl.store(guesses.tokens + cell, tl.load(row + column, real, other=-1))
        tl.store(guesses.rates + cell, tl.where(real, rate, 0))
        tl.store(guesses.matched + slot, length)
        tl.store(guesses.known + slot, known)
        tl.store(guesses.source + slot, source)
        tl.store(guesses.anchor + slot, anchor)
        tl.store(guesses.hits + counter, hits)
        tl.store(guesses.tries + counter, tries)


def _launch(
    requests: Requests, entries: Entries, guesses: Guesses, count: int, prediction_start: int
) -> None:
    _match[(count,)](
        requests, entries, guesses, prediction_start,
        guesses.tokens.shape[1], MAX_MATCH, LENGTHS, PRIOR_WEIGHT, RESUME, 2048,
    )  # fmt: skip


match_suffixes = Operation(_launch, _reference)
