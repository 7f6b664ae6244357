"""Copies the K and V of the accepted drafts from the scratch to their requests' pages.

`pool` is [layers, 2, slots, kv_heads, d]. Only the first `count` entries can have drafts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Accepted, Batch, Requests, active, kv_slot


def _reference(
    pool: Tensor, requests: Requests, batch: Batch, runs: Accepted, paths: Tensor, count: int
) -> None:
    for entry, accepted in active(runs.num_emitted[:count] - 1):
        positions = batch.paged_lens[entry] + torch.arange(accepted)
        sources = batch.scratch_starts[entry] + paths[entry, 1 : accepted + 1] - 1
        pool[:, :, requests.kv_slots(int(batch.future_indices[entry]), positions)] = pool[
            :, :, sources
        ]


@triton.jit(do_not_specialize=["slots"])
def _commit(
    pool, requests, batch, runs, paths, slots,
    WIDTH: tl.constexpr, MAX_RUN: tl.constexpr, STEPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(1)
    emitted = tl.load(runs.num_emitted + entry)
    plane = pool + tl.program_id(0).to(tl.int64) * slots * WIDTH
    column = tl.arange(0, BLOCK)[None, :]
    for first in range(1, emitted, STEPS):
        step = first + tl.arange(0, STEPS)
        accepted = step < emitted
        node = tl.load(paths + entry * MAX_RUN + step, accepted, other=1)
        source = (tl.load(batch.scratch_starts + entry) + node - 1).to(tl.int64)
        position = tl.load(batch.paged_lens + entry) + step - 1
        target = kv_slot(requests, tl.load(batch.future_indices + entry), position, accepted).to(
            tl.int64
        )
        inside = accepted[:, None] & (column < WIDTH)
        moved = tl.load(plane + source[:, None] * WIDTH + column, inside)
        tl.store(plane + target[:, None] * WIDTH + column, moved, inside)


def _launch(
    pool: Tensor, requests: Requests, batch: Batch, runs: Accepted, paths: Tensor, count: int
) -> None:
    layers, _, slots, kv_heads, dim = pool.shape
    width = kv_heads * dim
    _commit[(2 * layers, count)](
        pool, requests, batch, runs, paths, slots,
        width, paths.shape[1], 4, triton.next_power_of_2(width),
    )  # fmt: skip


commit_kv = Operation(_launch, _reference)
