"""Adds each request's logit bias, and bars its stop tokens before position `first_stop`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Requests, Trees


class Biases(NamedTuple):
    tokens: Tensor  # [R, a power of two] distinct, padded with -1
    amounts: Tensor  # float32, the same shape
    first_stop: Tensor  # [R]


def _reference(logits: Tensor, requests: Requests, trees: Trees, biases: Biases) -> None:
    for row, slot in enumerate(trees.node_future_indices[: len(logits)].tolist()):
        if slot >= 0:
            tokens, stops = biases.tokens[slot], requests.stop_tokens[slot]
            logits[row, tokens[tokens >= 0]] += biases.amounts[slot, tokens >= 0]
            if trees.node_positions[row] < biases.first_stop[slot]:
                logits[row, stops[stops >= 0]] = -torch.inf


@triton.jit
def _bias(
    logits, requests, trees, biases, WIDTH: tl.constexpr, BIASES: tl.constexpr, STOPS: tl.constexpr
):
    row = tl.program_id(0)
    slot = tl.load(trees.node_future_indices + row)
    if slot >= 0:
        cells, listed = logits + row.to(tl.int64) * WIDTH, slot * BIASES + tl.arange(0, BIASES)
        token = tl.load(biases.tokens + listed)
        biased = tl.load(cells + token, token >= 0) + tl.load(biases.amounts + listed)
        tl.store(cells + token, biased, token >= 0)
        tl.debug_barrier()
        if tl.load(trees.node_positions + row) < tl.load(biases.first_stop + slot):
            stop = tl.load(requests.stop_tokens + slot * STOPS + tl.arange(0, STOPS))
            tl.store(cells + stop, -float("inf"), stop >= 0)


def _launch(logits: Tensor, requests: Requests, trees: Trees, biases: Biases) -> None:
    rows, width = logits.shape
    sizes = width, biases.tokens.shape[1], requests.stop_tokens.shape[1]
    _bias[(rows,)](logits, requests, trees, biases, *sizes)


apply_logit_bias = Operation(_launch, _reference)
