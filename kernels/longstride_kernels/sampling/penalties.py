"""`apply_penalties` applies repetition, frequency and presence penalties to logits, in place.

    logits         [L, V] float32
    token_counts   [entries in use, V] workspace. The first kernel fills it with twice a token's
                   occurrences in the output, plus 1 if the token is in the prompt.

Each node is penalized for its request's known tokens and for the drafts on its own path.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Entries, Requests, Trees, request_tokens_ptr


class Penalties(NamedTuple):
    """Each request's penalties, by future index."""

    prompt_lens: Tensor  # [R] only the repetition penalty counts the prompt's tokens
    repetition: Tensor  # [R] float32; 1 for none
    frequency: Tensor  # [R] float32
    presence: Tensor  # [R] float32


def _reference(
    logits: Tensor, requests: Requests, entries: Entries, trees: Trees, penalties: Penalties,
    token_counts: Tensor,
) -> None:  # fmt: skip
    for row, future_index in enumerate(trees.node_future_indices[: len(logits)].tolist()):
        prompt_len, repetition, frequency, presence = (t[future_index].item() for t in penalties)
        if future_index < 0 or (repetition, frequency, presence) == (1, 0, 0):
            continue
        entry = int(trees.node_entries[row])
        node = row - int(trees.logit_starts[entry])
        history = requests.tokens[future_index, : requests.num_tokens[future_index]]
        if node:
            history = torch.cat([history, trees.tokens[entry, trees.ancestry[entry, node] > 0]])
        seen = logits[row, history]
        logits[row, history] = torch.where(seen > 0, seen / repetition, seen * repetition)
        output_tokens, counts = history[int(prompt_len) :].unique(return_counts=True)
        logits[row, output_tokens] -= frequency * counts + presence


@triton.jit
def _load_penalties(penalties, future_index):
    """Return (whether any penalty is set, repetition, frequency, presence). Index -1 has none."""
    repetition = tl.load(penalties.repetition + future_index, future_index >= 0, other=1)
    frequency = tl.load(penalties.frequency + future_index, future_index >= 0, other=0)
    presence = tl.load(penalties.presence + future_index, future_index >= 0, other=0)
    return (repetition != 1) | (frequency != 0) | (presence != 0), repetition, frequency, presence


@triton.jit
def _count_tokens_kernel(
    requests, entries, penalties, token_counts_ptr, V: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    """Each program counts those of one entry's tokens that fall in its block of the vocabulary."""
    entry = tl.program_id(1)
    future_index = tl.load(entries.future_indices + entry)
    has_penalty, _, _, _ = _load_penalties(penalties, future_index)
    if has_penalty:
        counts_ptr, block_start = token_counts_ptr + entry * V, tl.program_id(0) * BLOCK_SIZE
        cols = block_start + tl.arange(0, BLOCK_SIZE)
        tl.store(counts_ptr + cols, 0, cols < V)
        tl.debug_barrier()
        num_tokens = tl.load(requests.num_tokens + future_index)
        prompt_len = tl.load(penalties.prompt_lens + future_index)
        for start in range(0, num_tokens, 1024):
            positions = start + tl.arange(0, 1024)
            tokens_ptr = request_tokens_ptr(requests, future_index)
            tokens = tl.load(tokens_ptr + positions, positions < num_tokens, other=-1)
            in_block = (tokens >= block_start) & (tokens < block_start + BLOCK_SIZE)
            ptrs = counts_ptr + tokens
            tl.atomic_or(ptrs, 1, in_block & (positions < prompt_len), sem="relaxed")
            tl.atomic_add(ptrs, 2, in_block & (positions >= prompt_len), sem="relaxed")


@triton.jit
def _apply_penalties_kernel(
    logits_ptr, trees, penalties, token_counts_ptr,
    N: tl.constexpr, V: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1)
    future_index = tl.load(trees.node_future_indices + row)
    has_penalty, repetition, frequency, presence = _load_penalties(penalties, future_index)
    if has_penalty:
        entry = tl.load(trees.node_entries + row)
        cols = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        counts = tl.load(token_counts_ptr + entry * V + cols, cols < V, other=0)
        node = row - tl.load(trees.logit_starts + entry)
        while node > 0:  # The drafts from this node up to the root count as output.
            counts += 2 * (cols == tl.load(trees.tokens + entry * N + node)).to(tl.int32)
            node = tl.load(trees.parents + entry * N + node)
        logits_ptrs = logits_ptr + row.to(tl.int64) * V + cols
        logits = tl.load(logits_ptrs, counts > 0, other=0)
        logits = tl.where(logits > 0, logits / repetition, logits * repetition)
        logits -= tl.where(counts > 1, frequency * (counts >> 1) + presence, 0)
        tl.store(logits_ptrs, logits, counts > 0)


def _launch(
    logits: Tensor, requests: Requests, entries: Entries, trees: Trees, penalties: Penalties,
    token_counts: Tensor,
) -> None:  # fmt: skip
    num_rows, vocab_size = logits.shape
    _count_tokens_kernel[(triton.cdiv(vocab_size, 16384), len(token_counts))](
        requests, entries, penalties, token_counts, V=vocab_size, BLOCK_SIZE=16384
    )
    _apply_penalties_kernel[(triton.cdiv(vocab_size, 2048), num_rows)](
        logits, trees, penalties, token_counts,
        N=trees.tokens.shape[1], V=vocab_size, BLOCK_SIZE=2048,
    )  # fmt: skip


apply_penalties = Operation(_launch, _reference)
