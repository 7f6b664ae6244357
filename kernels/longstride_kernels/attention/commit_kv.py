"""`commit_kv` copies the K and V of the accepted drafts from the scratch to their requests' pages.

kv_cache    [num_layers, 2, num_slots, num_kv_heads, head_dim] the whole KV pool
paths       [B, MAX_RUN] each entry's accepted nodes, as `accept` wrote them
num_trees   the number of entries, from the first, that can have drafts
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Accepted, Batch, Requests, load_kv_slots, positive_counts


def _reference(
    kv_cache: Tensor, requests: Requests, batch: Batch, accepted: Accepted, paths: Tensor,
    num_trees: int,
) -> None:  # fmt: skip
    for entry, num_accepted in positive_counts(accepted.num_emitted[:num_trees] - 1):
        positions = batch.paged_lens[entry] + torch.arange(num_accepted)
        src_slots = batch.scratch_starts[entry] + paths[entry, 1 : num_accepted + 1] - 1
        dst_slots = requests.kv_slots(int(batch.future_indices[entry]), positions)
        kv_cache[:, :, dst_slots] = kv_cache[:, :, src_slots]


@triton.jit(do_not_specialize=["num_slots"])
def _commit_kv_kernel(
    kv_cache_ptr, requests, batch, accepted, paths_ptr, num_slots,
    SLOT_SIZE: tl.constexpr, MAX_RUN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Each program copies one layer's K or V for one entry, BLOCK_M drafts at a time."""
    entry = tl.program_id(1)
    num_emitted = tl.load(accepted.num_emitted + entry)
    cache_ptr = kv_cache_ptr + tl.program_id(0).to(tl.int64) * num_slots * SLOT_SIZE
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    for start in range(1, num_emitted, BLOCK_M):
        depths = start + tl.arange(0, BLOCK_M)
        on_path = depths < num_emitted
        nodes = tl.load(paths_ptr + entry * MAX_RUN + depths, mask=on_path, other=1)
        src_slots = (tl.load(batch.scratch_starts + entry) + nodes - 1).to(tl.int64)
        positions = tl.load(batch.paged_lens + entry) + depths - 1
        future_index = tl.load(batch.future_indices + entry)
        dst_slots = load_kv_slots(requests, future_index, positions, on_path).to(tl.int64)
        mask = on_path[:, None] & (offs_d < SLOT_SIZE)
        kv = tl.load(cache_ptr + src_slots[:, None] * SLOT_SIZE + offs_d, mask=mask)
        tl.store(cache_ptr + dst_slots[:, None] * SLOT_SIZE + offs_d, kv, mask=mask)


def _launch(
    kv_cache: Tensor, requests: Requests, batch: Batch, accepted: Accepted, paths: Tensor,
    num_trees: int,
) -> None:  # fmt: skip
    num_layers, _, num_slots, num_kv_heads, head_dim = kv_cache.shape
    slot_size = num_kv_heads * head_dim
    _commit_kv_kernel[(2 * num_layers, num_trees)](
        kv_cache, requests, batch, accepted, paths, num_slots, SLOT_SIZE=slot_size,
        MAX_RUN=paths.shape[1], BLOCK_M=4, BLOCK_D=triton.next_power_of_2(slot_size),
    )  # fmt: skip


commit_kv = Operation(_launch, _reference)
