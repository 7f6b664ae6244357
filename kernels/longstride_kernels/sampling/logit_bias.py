"""`apply_logit_bias` applies each request's `logit_bias` and `min_tokens` to `logits` [L, V].

It works in place. Until a request has its `min_tokens`, the logits of its stop tokens are -inf.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Requests, Trees


class LogitBiases(NamedTuple):
    """Each request's `logit_bias` and `min_tokens`, by future index."""

    tokens: Tensor  # [R, max_biases] distinct, padded with -1; max_biases is a power of two
    amounts: Tensor  # [R, max_biases] float32; added to those tokens' logits
    min_lens: Tensor  # [R] the first position at which a stop token is allowed


def _reference(logits: Tensor, requests: Requests, trees: Trees, biases: LogitBiases) -> None:
    for row, future_index in enumerate(trees.node_future_indices[: len(logits)].tolist()):
        if future_index >= 0:
            tokens, stop_tokens = biases.tokens[future_index], requests.stop_tokens[future_index]
            logits[row, tokens[tokens >= 0]] += biases.amounts[future_index, tokens >= 0]
            if trees.node_positions[row] < biases.min_lens[future_index]:
                logits[row, stop_tokens[stop_tokens >= 0]] = -torch.inf


@triton.jit
def _logit_bias_kernel(
    logits_ptr, requests, trees, biases,
    V: tl.constexpr, MAX_BIASES: tl.constexpr, MAX_STOP_TOKENS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    future_index = tl.load(trees.node_future_indices + row)
    if future_index >= 0:
        row_ptr = logits_ptr + row.to(tl.int64) * V
        offsets = future_index * MAX_BIASES + tl.arange(0, MAX_BIASES)
        tokens = tl.load(biases.tokens + offsets)
        logits = tl.load(row_ptr + tokens, tokens >= 0) + tl.load(biases.amounts + offsets)
        tl.store(row_ptr + tokens, logits, tokens >= 0)
        tl.debug_barrier()  # A stop token may have a bias too.
        if tl.load(trees.node_positions + row) < tl.load(biases.min_lens + future_index):
            stop_tokens_ptr = requests.stop_tokens + future_index * MAX_STOP_TOKENS
            stop_tokens = tl.load(stop_tokens_ptr + tl.arange(0, MAX_STOP_TOKENS))
            tl.store(row_ptr + stop_tokens, -float("inf"), stop_tokens >= 0)


def _launch(logits: Tensor, requests: Requests, trees: Trees, biases: LogitBiases) -> None:
    num_rows, vocab_size = logits.shape
    _logit_bias_kernel[(num_rows,)](
        logits, requests, trees, biases, V=vocab_size,
        MAX_BIASES=biases.tokens.shape[1], MAX_STOP_TOKENS=requests.stop_tokens.shape[1],
    )  # fmt: skip


apply_logit_bias = Operation(_launch, _reference)
