"""Lossy acceptance: flags the drafts that may be accepted although the target chose otherwise.

A draft passes if its probability after its parent reaches `single`, or if its noisy logit is within
-log(`acc`) of the parent's choice. Greedy requests stay exact. Returns a flag for each row.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.sampling.noise import gumbel, gumbel_reference
from longstride_kernels.tables import Requests, Trees


def _reference(
    logits: Tensor, requests: Requests, trees: Trees, choices: Tensor, single: float, acc: float
) -> Tensor:
    passed = torch.zeros_like(choices)
    for row, slot in enumerate(trees.node_future_indices[: len(logits)].tolist()):
        entry = int(trees.node_entries[row])
        first, temperature = int(trees.first_nodes[entry]), float(requests.temperature[slot])
        if slot < 0 or row == first or not temperature:
            continue
        parent = first + int(trees.parents[entry, row - first])
        if choices[parent] >= 0:
            pair = torch.stack([trees.tokens[entry, row - first], choices[parent]])
            scores = (logits[parent] / temperature).log_softmax(0)[pair]
            noisy = scores + gumbel_reference(
                requests, slot, int(trees.node_positions[parent]), pair
            )
            passed[row] = (scores[0] >= math.log(single)) | (noisy[0] - noisy[1] >= math.log(acc))
    return passed


@triton.jit
def _lenient(
    logits, requests, trees, choices, passed, log_single, log_acc,
    NODES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    slot, entry = tl.load(trees.node_future_indices + row), tl.load(trees.node_entries + row)
    first = tl.load(trees.first_nodes + entry)
    temperature = tl.load(requests.temperature + slot, slot >= 0, other=0)
    flag = row * 0
    if (temperature > 0) & (row > first):
        parent = first + tl.load(trees.parents + entry * NODES + row - first)
        token, choice = (
            tl.load(trees.tokens + entry * NODES + row - first),
            tl.load(choices + parent),
        )
        if choice >= 0:
            source = logits + parent.to(tl.int64) * WIDTH
            own = tl.load(source + token)
            odds = tl.zeros([BLOCK], tl.float32)  # of each token against this one
            for start in range(0, WIDTH, BLOCK):
                column = start + tl.arange(0, BLOCK)
                logit = tl.load(source + column, column < WIDTH, other=-float("inf"))
                odds += tl.exp((logit - own) / temperature)
            position = tl.load(trees.node_positions + parent)
            noise = gumbel(requests, slot, position, token) - gumbel(
                requests, slot, position, choice
            )
            gap = (own - tl.load(source + choice)) / temperature + noise
            flag = ((-tl.log(tl.sum(odds)) >= log_single) | (gap >= log_acc)).to(tl.int32)
    tl.store(passed + row, flag)


def _launch(
    logits: Tensor, requests: Requests, trees: Trees, choices: Tensor, single: float, acc: float
) -> Tensor:
    (rows, width), passed = logits.shape, torch.empty_like(choices)
    _lenient[(rows,)](
        logits, requests, trees, choices, passed, math.log(single), math.log(acc),
        trees.tokens.shape[1], width, 4096, num_warps=8,
    )  # fmt: skip
    return passed


lossy_accept = Operation(_launch, _reference)
