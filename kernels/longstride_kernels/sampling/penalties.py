"""Repetition, frequency and presence penalties on float32 logits, in place.

Each node is penalised for its request's known tokens and for the drafts on its own path. `counts`
[entries, V] is workspace: twice a token's occurrences in the output, plus 1 if the prompt has it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Entries, Requests, Trees, token_row


class Penalties(NamedTuple):
    prompt_length: Tensor  # [R]
    repetition: Tensor  # [R] float32, as are the rest
    frequency: Tensor
    presence: Tensor


def _reference(
    logits: Tensor, requests: Requests, entries: Entries, trees: Trees, penalties: Penalties,
    counts: Tensor,
) -> None:  # fmt: skip
    for row, slot in enumerate(trees.node_future_indices[: len(logits)].tolist()):
        prompt_length, repetition, frequency, presence = (t[slot].item() for t in penalties)
        if slot < 0 or (repetition, frequency, presence) == (1, 0, 0):
            continue
        entry = int(trees.node_entries[row])
        node, history = row - int(trees.first_nodes[entry]), requests.tokens[slot]
        history = history[: requests.num_tokens[slot]]
        if node:
            history = torch.cat([history, trees.tokens[entry, trees.ancestry[entry, node] > 0]])
        seen = logits[row, history]
        logits[row, history] = torch.where(seen > 0, seen / repetition, seen * repetition)
        output, times = history[int(prompt_length) :].unique(return_counts=True)
        logits[row, output] -= frequency * times + presence


@triton.jit
def _settings(penalties, slot):
    repetition = tl.load(penalties.repetition + slot, slot >= 0, other=1)
    frequency = tl.load(penalties.frequency + slot, slot >= 0, other=0)
    presence = tl.load(penalties.presence + slot, slot >= 0, other=0)
    return (repetition != 1) | (frequency != 0) | (presence != 0), repetition, frequency, presence


@triton.jit
def _tally(requests, entries, penalties, counts, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Each program counts the tokens that fall in its own block of the vocabulary."""
    entry = tl.program_id(1)
    slot = tl.load(entries.future_indices + entry)
    penalised, _, _, _ = _settings(penalties, slot)
    if penalised:
        row, low = counts + entry * WIDTH, tl.program_id(0) * BLOCK
        column = low + tl.arange(0, BLOCK)
        tl.store(row + column, 0, column < WIDTH)
        tl.debug_barrier()
        known = tl.load(requests.num_tokens + slot)
        prompt_length = tl.load(penalties.prompt_length + slot)
        for start in range(0, known, 1024):
            position = start + tl.arange(0, 1024)
            token = tl.load(token_row(requests, slot) + position, position < known, other=-1)
            mine = (token >= low) & (token < low + BLOCK)
            tl.atomic_or(row + token, 1, mine & (position < prompt_length), sem="relaxed")
            tl.atomic_add(row + token, 2, mine & (position >= prompt_length), sem="relaxed")


@triton.jit
def _penalise(
    logits, trees, penalties, counts, NODES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(1)
    penalised, repetition, frequency, presence = _settings(
        penalties, tl.load(trees.node_future_indices + row)
    )
    if penalised:
        entry = tl.load(trees.node_entries + row)
        column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        count = tl.load(counts + entry * WIDTH + column, column < WIDTH, other=0)
        node = row - tl.load(trees.first_nodes + entry)
        while node > 0:
            count += 2 * (column == tl.load(trees.tokens + entry * NODES + node)).to(tl.int32)
            node = tl.load(trees.parents + entry * NODES + node)
        cell = logits + row.to(tl.int64) * WIDTH + column
        logit = tl.load(cell, count > 0, other=0)
        logit = tl.where(logit > 0, logit / repetition, logit * repetition)
        tl.store(
            cell, logit - tl.where(count > 1, frequency * (count >> 1) + presence, 0), count > 0
        )


def _launch(
    logits: Tensor, requests: Requests, entries: Entries, trees: Trees, penalties: Penalties,
    counts: Tensor,
) -> None:  # fmt: skip
    rows, width = logits.shape
    _tally[(triton.cdiv(width, 16384), len(counts))](
        requests, entries, penalties, counts, width, 16384
    )
    _penalise[(triton.cdiv(width, 2048), rows)](
        logits, trees, penalties, counts, trees.tokens.shape[1], width, 2048
    )


apply_penalties = Operation(_launch, _reference)
