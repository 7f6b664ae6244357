"""`match_suffixes` guesses a request's next tokens from the longest earlier match of its last ones.

    guesses            holds the previous guess, and receives the new one
    num_trees          the number of entries, from the first, that can have drafts
    prediction_start   the column of `Requests.tokens` at which each request's prediction starts

The search covers the request's own tokens and its prediction: text that the caller expects the
output to resemble. Of equally long matches the last wins. Each guessed token gets the request's own
hit rate after matches of that length, smoothed towards 1 - 1.5 / (length + 1).

An edited copy tends to go on soon after the place where it left its source. So the *anchor* is the
column at which the latest good guess failed, and a match that ends just past it counts as longer.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Entries, Requests, positive_counts, request_tokens_ptr

MAX_MATCH = 32  # The most tokens that are compared.
PRIOR_WEIGHT = 4  # The number of tries that the prior hit rate is worth.
# This many tokens are the shortest match that sets an anchor, the furthest past the anchor that a
# match may end, and the length that such a match gains.
ANCHOR_LEN = 4
NUM_BUCKETS = 16  # Hits are counted for each match length below this. Longer ones share the last.


class SuffixState(NamedTuple):
    """Suffix matching's state, by future index. A column is one of `Requests.tokens`."""

    tokens: Tensor  # [R, MAX_RUN] the latest guess; -1 past its end
    hit_rates: Tensor  # [R, MAX_RUN] float32; each token's expected hit rate, and 0 past the end
    match_lens: Tensor  # [R] the length of the match that the guess continues
    positions: Tensor  # [R] the position of the guess's first token
    hits: Tensor  # [R, NUM_BUCKETS] guessed tokens that were right, by the length of the match
    tries: Tensor  # [R, NUM_BUCKETS] guessed tokens that were checked, by the length of the match
    prediction_lens: Tensor  # [R] the number of tokens in the prediction
    sources: Tensor  # [R] the column that the guess was copied from
    anchors: Tensor  # [R] the anchor's column, or 0 for none


def _reference(
    requests: Requests,
    entries: Entries,
    guesses: SuffixState,
    num_trees: int,
    prediction_start: int,
) -> None:
    for entry, _ in positive_counts(entries.max_drafts[:num_trees]):
        index = int(entries.future_indices[entry])
        tokens, num_tokens = requests.tokens[index].numpy(), int(requests.num_tokens[index])
        guess, hit_rates, match_lens, positions, hits, tries, prediction_lens, sources, anchors = (
            map(Tensor.numpy, guesses)
        )

        # Score the previous guess against the tokens that came.
        num_checked = min(num_tokens - positions[index], int((hit_rates[index] > 0).sum()))
        num_right = 0
        while num_right < num_checked:
            bucket = min(match_lens[index] + num_right, NUM_BUCKETS - 1)
            tries[index, bucket] += 1
            if guess[index, num_right] != tokens[positions[index] + num_right]:
                break
            hits[index, bucket] += 1
            num_right += 1
        if num_checked > 0 and match_lens[index] + num_right >= ANCHOR_LEN:
            anchors[index] = sources[index] + num_right

        # Find the best match. `ends` holds the column after each one that has `size` tokens.
        match_len, source, anchor = 0, 0, anchors[index]
        prediction_end = prediction_start + prediction_lens[index]
        for lo, hi in (0, num_tokens), (prediction_start, prediction_end):
            ends, size = np.arange(lo + 1, hi), 0
            while size < min(MAX_MATCH, num_tokens):
                same = tokens[ends - size - 1] == tokens[num_tokens - size - 1]
                ends = ends[(ends - size > lo) & same]
                if not len(ends):
                    break
                size += 1
                match_len, source = max((match_len, source), (size, ends[-1]))
                anchored = ends[(ends >= anchor) & (ends <= anchor + ANCHOR_LEN)]
                if anchor and len(anchored):
                    match_len, source = max((match_len, source), (size + ANCHOR_LEN, anchored[-1]))

        # Copy the tokens that follow it.
        steps = np.arange(guess.shape[1])
        if source < num_tokens:  # A guess that reaches the last token repeats itself.
            cols, valid = source + steps % (num_tokens - source), np.full(len(steps), match_len > 0)
        else:
            valid = source + steps < prediction_end
            cols = (source + steps) * valid
        lengths = match_len + steps
        buckets = lengths.clip(max=NUM_BUCKETS - 1)
        smoothed = hits[index, buckets] + PRIOR_WEIGHT * (1 - 1.5 / (lengths + 1))
        guess[index] = np.where(valid, tokens[cols], -1)
        hit_rates[index] = np.where(valid, smoothed / (tries[index, buckets] + PRIOR_WEIGHT), 0)
        match_lens[index], positions[index], sources[index] = match_len, num_tokens, source


@triton.jit
def _longest_match(
    tokens_ptr, num_tokens, lo, hi, anchor,
    MAX_MATCH: tl.constexpr, ANCHOR_LEN: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Return the best match in columns [lo, hi - 1), as its length << 32 | the column after it."""
    best = tl.zeros([], tl.int64)
    for start in range(lo + 1, hi, BLOCK_SIZE):
        ends = start + tl.arange(0, BLOCK_SIZE)
        matches = ends < hi
        anchored = (anchor > 0) & (ends >= anchor) & (ends <= anchor + ANCHOR_LEN)
        bonus_and_end = (tl.where(anchored, ANCHOR_LEN, 0).to(tl.int64) << 32) + ends
        size = num_tokens * 0
        block_best = best * 0 + 1
        # Extend all the block's matches backwards, a token at a time, until none is left.
        while (block_best > 0) & (size < tl.minimum(MAX_MATCH, num_tokens)):
            matches &= ends - size > lo
            earlier = tl.load(tokens_ptr + ends - size - 1, mask=matches)
            matches &= earlier == tl.load(tokens_ptr + num_tokens - size - 1)
            size += 1
            block_best = tl.max(tl.where(matches, (size.to(tl.int64) << 32) + bonus_and_end, 0))
            best = tl.maximum(best, block_best)
    return best


@triton.jit
def _match_suffixes_kernel(
    requests, entries, guesses, prediction_start,
    MAX_RUN: tl.constexpr, MAX_MATCH: tl.constexpr, NUM_BUCKETS: tl.constexpr,
    PRIOR_WEIGHT: tl.constexpr, ANCHOR_LEN: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(0)
    if tl.load(entries.max_drafts + entry) > 0:
        future_index = tl.load(entries.future_indices + entry)
        tokens_ptr = request_tokens_ptr(requests, future_index)
        num_tokens = tl.load(requests.num_tokens + future_index)
        steps, buckets = tl.arange(0, MAX_RUN), tl.arange(0, NUM_BUCKETS)
        guess_offsets = future_index * MAX_RUN + steps
        bucket_offsets = future_index * NUM_BUCKETS + buckets

        # Score the previous guess against the tokens that came.
        position = tl.load(guesses.positions + future_index)
        checked = (position + steps < num_tokens) & (tl.load(guesses.hit_rates + guess_offsets) > 0)
        old_guess = tl.load(guesses.tokens + guess_offsets)
        is_right = checked & (old_guess == tl.load(tokens_ptr + position + steps, mask=checked))
        num_right = tl.min(tl.where(is_right, MAX_RUN, steps))
        old_match_len = tl.load(guesses.match_lens + future_index)
        in_bucket = tl.minimum(old_match_len + steps, NUM_BUCKETS - 1) == buckets[:, None]
        hits = tl.load(guesses.hits + bucket_offsets)
        hits += tl.sum((in_bucket & (steps < num_right)).to(tl.int32), 1)
        tried = in_bucket & (checked & (steps <= num_right))
        tries = tl.load(guesses.tries + bucket_offsets) + tl.sum(tried.to(tl.int32), 1)
        was_good = (tl.max(checked.to(tl.int32)) > 0) & (old_match_len + num_right >= ANCHOR_LEN)
        failed_at = tl.load(guesses.sources + future_index) + num_right
        anchor = tl.where(was_good, failed_at, tl.load(guesses.anchors + future_index))

        # Find the best match.
        prediction_end = prediction_start + tl.load(guesses.prediction_lens + future_index)
        in_request = _longest_match(
            tokens_ptr, num_tokens, 0, num_tokens, anchor, MAX_MATCH, ANCHOR_LEN, BLOCK_SIZE
        )
        in_prediction = _longest_match(
            tokens_ptr, num_tokens, prediction_start, prediction_end, anchor,
            MAX_MATCH, ANCHOR_LEN, BLOCK_SIZE,
        )  # fmt: skip
        best = tl.maximum(in_request, in_prediction)
        match_len, source = (best >> 32).to(tl.int32), best.to(tl.int32)

        # Copy the tokens that follow it. A guess that reaches the last token repeats itself.
        cols = source + tl.where(
            source < num_tokens, steps % tl.maximum(num_tokens - source, 1), steps
        )
        valid = (match_len > 0) & (cols < prediction_end)
        lengths = match_len + steps
        step_buckets = tl.minimum(lengths, NUM_BUCKETS - 1)
        smoothed = tl.gather(hits, step_buckets, 0) + PRIOR_WEIGHT * (1 - 1.5 / (lengths + 1))
        hit_rates = smoothed / (tl.gather(tries, step_buckets, 0) + PRIOR_WEIGHT)
        tl.debug_barrier()  # Every warp has read the old state.
        tl.store(guesses.tokens + guess_offsets, tl.load(tokens_ptr + cols, mask=valid, other=-1))
        tl.store(guesses.hit_rates + guess_offsets, tl.where(valid, hit_rates, 0))
        tl.store(guesses.match_lens + future_index, match_len)
        tl.store(guesses.positions + future_index, num_tokens)
        tl.store(guesses.sources + future_index, source)
        tl.store(guesses.anchors + future_index, anchor)
        tl.store(guesses.hits + bucket_offsets, hits)
        tl.store(guesses.tries + bucket_offsets, tries)


def _launch(
    requests: Requests,
    entries: Entries,
    guesses: SuffixState,
    num_trees: int,
    prediction_start: int,
) -> None:
    _match_suffixes_kernel[(num_trees,)](
        requests, entries, guesses, prediction_start,
        MAX_RUN=guesses.tokens.shape[1], MAX_MATCH=MAX_MATCH, NUM_BUCKETS=NUM_BUCKETS,
        PRIOR_WEIGHT=PRIOR_WEIGHT, ANCHOR_LEN=ANCHOR_LEN, BLOCK_SIZE=2048,
    )  # fmt: skip


match_suffixes = Operation(_launch, _reference)
