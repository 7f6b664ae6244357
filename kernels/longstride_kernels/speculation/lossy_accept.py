"""`lossy_accept` flags the drafts that `accept` may take although the target chose another token.

    logits    [L, V] float32
    sampled   [L] the target's token after each node
    returns   [L] 1 for a flagged draft, and otherwise 0

A draft is flagged if its probability after its parent reaches `threshold_single`, or if its logit,
with temperature and noise, is within -log(`threshold_acc`) of that of the parent's choice. Greedy
requests get no flags, and so stay exact.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.sampling.noise import gumbel_noise, gumbel_reference
from longstride_kernels.tables import Requests, Trees


def _reference(
    logits: Tensor, requests: Requests, trees: Trees, sampled: Tensor,
    threshold_single: float, threshold_acc: float,
) -> Tensor:  # fmt: skip
    flags = torch.zeros_like(sampled)
    for row, future_index in enumerate(trees.node_future_indices[: len(logits)].tolist()):
        entry = int(trees.node_entries[row])
        root_row = int(trees.logit_starts[entry])
        temperature = float(requests.temperature[future_index])
        if future_index < 0 or row == root_row or not temperature:
            continue
        parent_row = root_row + int(trees.parents[entry, row - root_row])
        if sampled[parent_row] >= 0:
            draft_and_choice = torch.stack(
                [trees.tokens[entry, row - root_row], sampled[parent_row]]
            )
            logprobs = (logits[parent_row] / temperature).log_softmax(0)[draft_and_choice]
            position = int(trees.node_positions[parent_row])
            noisy = logprobs + gumbel_reference(requests, future_index, position, draft_and_choice)
            is_likely = logprobs[0] >= math.log(threshold_single)
            flags[row] = is_likely | (noisy[0] - noisy[1] >= math.log(threshold_acc))
    return flags


@triton.jit
def _lossy_accept_kernel(
    logits_ptr, requests, trees, sampled_ptr, flags_ptr, log_threshold_single, log_threshold_acc,
    N: tl.constexpr, V: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    future_index = tl.load(trees.node_future_indices + row)
    entry = tl.load(trees.node_entries + row)
    root_row = tl.load(trees.logit_starts + entry)
    temperature = tl.load(requests.temperature + future_index, future_index >= 0, other=0)
    flag = row * 0
    if (temperature > 0) & (row > root_row):
        parent_row = root_row + tl.load(trees.parents + entry * N + row - root_row)
        draft = tl.load(trees.tokens + entry * N + row - root_row)
        choice = tl.load(sampled_ptr + parent_row)
        if choice >= 0:
            row_ptr = logits_ptr + parent_row.to(tl.int64) * V
            draft_logit = tl.load(row_ptr + draft)
            sum_exp = tl.zeros([BLOCK_SIZE], tl.float32)  # Sums to 1 / the draft's probability.
            for start in range(0, V, BLOCK_SIZE):
                cols = start + tl.arange(0, BLOCK_SIZE)
                logits = tl.load(row_ptr + cols, cols < V, other=-float("inf"))
                sum_exp += tl.exp((logits - draft_logit) / temperature)
            position = tl.load(trees.node_positions + parent_row)
            noise_gap = gumbel_noise(requests, future_index, position, draft)
            noise_gap -= gumbel_noise(requests, future_index, position, choice)
            gap = (draft_logit - tl.load(row_ptr + choice)) / temperature + noise_gap
            is_likely = -tl.log(tl.sum(sum_exp)) >= log_threshold_single
            flag = (is_likely | (gap >= log_threshold_acc)).to(tl.int32)
    tl.store(flags_ptr + row, flag)


def _launch(
    logits: Tensor, requests: Requests, trees: Trees, sampled: Tensor,
    threshold_single: float, threshold_acc: float,
) -> Tensor:  # fmt: skip
    num_rows, vocab_size = logits.shape
    flags = torch.empty_like(sampled)
    _lossy_accept_kernel[(num_rows,)](
        logits, requests, trees, sampled, flags,
        math.log(threshold_single), math.log(threshold_acc),
        N=trees.tokens.shape[1], V=vocab_size, BLOCK_SIZE=4096, num_warps=8,
    )  # fmt: skip
    return flags


lossy_accept = Operation(_launch, _reference)
