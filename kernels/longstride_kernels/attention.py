"""Attention over a request's pages, then its scratch: prefill, decoding and trees in one kernel.

`q` is [T, heads, d] and `pool` is one layer's [2, slots, kv_heads, d]. A row sees keys at distances
below `window`, if that is not 0. Padding rows of the result are undefined. `views` starts a pass
empty, and lets the twin work out its masks once for all layers.

The work is cut into tiles: query rows of one entry, with all the heads that share a KV head. When
there are too few tiles to fill the GPU, each is split over the context and a second kernel merges
the parts. Tiles and splits are worked out on the device, so one CUDA graph fits any batch.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.overlap import follow, overlapping
from longstride_kernels.tables import MAX_RUN, Batch, Requests, active, locate

MAX_SPLITS = tl.constexpr(16)


class View(NamedTuple):
    """For the twin: what one entry's rows see."""

    rows: slice
    slots: Tensor  # of its keys, the scratch last
    scratch: int
    fold: int  # heads that run as rows of one, and so read their keys once
    bias: Tensor  # [rows * fold, keys]: 0 or -inf


Views = dict[tuple[int, bool], list[View]]  # by window and causality


def _views(
    q: Tensor, group: int, batch: Batch, requests: Requests, window: int, causal: bool
) -> Iterator[View]:
    for entry, count in active(batch.row_counts):
        first, scratch = int(batch.row_starts[entry]), int(batch.scratch_counts[entry])
        rows, paged = slice(first, first + count), int(batch.paged[entry])
        oldest = int(batch.positions[rows].min()) - window + 1 if window else 0
        key_positions = torch.arange(min(max(oldest, 0), paged), paged)
        slots = requests.kv_slots(int(batch.slots[entry]), key_positions)
        steps = batch.positions[rows, None] - key_positions + 1
        visible = steps > 0
        if scratch:
            slots = torch.cat([slots, batch.scratch_starts[entry] + torch.arange(scratch)])
            mask = batch.mask[entry, :count, :scratch]
            steps = torch.cat([steps, mask.abs()], dim=1)
            visible = torch.cat([visible, mask > 0 if causal else mask != 0], dim=1)
        if window:
            visible &= steps <= window
        fold = group if count <= MAX_RUN else 1
        # torch's 16-bit attention is at half speed for a single row.
        dtype = q.dtype if count * fold > 1 else torch.float32
        bias = torch.full(visible.shape, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
        yield View(rows, slots, scratch, fold, bias.repeat_interleave(fold, 0))


def _twin(
    q: Tensor, pool: Tensor, batch: Batch, requests: Requests, window: int, causal: bool,
    views: Views | None = None,
) -> Tensor:  # fmt: skip
    views = {} if views is None else views
    if (window, causal) not in views:
        group = q.shape[1] // pool.shape[2]
        views[window, causal] = list(_views(q, group, batch, requests, window, causal))
    out = torch.zeros_like(q)
    for rows, slots, scratch, fold, bias in views[window, causal]:
        k, v = (half.index_select(0, slots).to(bias.dtype) for half in pool)
        for half in (k, v) if scratch else ():
            half[-scratch:].nan_to_num_(0, 0, 0)
        query, result = (x[rows].unflatten(1, (-1, fold)).transpose(0, 1) for x in (q, out))
        heads = query.flatten(1, 2).to(bias.dtype), k.transpose(0, 1), v.transpose(0, 1)
        query, k, v = (x[None] for x in heads)
        mixed = F.scaled_dot_product_attention(query, k, v, bias, enable_gqa=True)
        result.copy_(mixed.reshape(result.shape))
    return out


@triton.jit
def _absorb_block(
    state,
    query,
    keys,
    values,
    cells,
    loaded,
    visible,
    SCALE: tl.constexpr,
    DRAFTS: tl.constexpr = False,
):
    """One step of online softmax, in base 2."""
    top, total, mixed = state
    k = tl.load(keys + cells, loaded, other=0)
    v = tl.load(values + cells, loaded, other=0)
    if DRAFTS:  # A draft that overflows must not spoil the others through 0 * NaN.
        v = tl.where(tl.abs(v.to(tl.float32)) < float("inf"), v, 0)
    scores = tl.dot(query, tl.trans(k), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_top[:, None])
    fade = tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["mask", "mask_entry", "mask_row", "page_stride", "workers"])
def _attend(
    q, keys, values, out, parts, part_sums, summary,
    slots, row_starts, row_counts, paged, scratch_starts, scratch_counts, positions,
    mask, mask_entry, mask_row, pages, page_stride, workers,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr, SCALE: tl.constexpr,
    ENTRIES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0)
    counts = tl.load(row_counts + tl.arange(0, ENTRIES))
    tiles = tl.cdiv(counts * GROUP, BLOCK_M)
    tile_count = tl.sum(tiles)
    splits = tl.minimum(tl.maximum(workers // tl.maximum(tile_count, 1), 1), MAX_SPLITS)
    column = tl.arange(0, BLOCK_D)[None, :]
    in_head = column < DIM

    for item in range(tl.program_id(1), tile_count * splits, tl.num_programs(1)):
        # Later tiles of a prompt see more keys, so they start first.
        entry, tile = locate(tiles, tile_count - 1 - item // splits)
        split = item % splits
        lane = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        local, head = lane // GROUP, kv_head * GROUP + lane % GROUP
        real = local < tl.load(row_counts + entry)
        row = tl.load(row_starts + entry) + local
        page_row = pages + tl.load(slots + entry) * page_stride
        scratch_start, scratch = tl.load(scratch_starts + entry), tl.load(scratch_counts + entry)
        end = tl.load(paged + entry)
        position = tl.load(positions + row, real, other=0)
        cell = (row * KV_HEADS * GROUP + head)[:, None] * DIM + column

        # The blocks of the pages and then of the scratch are numbered in one sequence.
        end = tl.minimum(end, tl.max(position) + 1)
        page_blocks = tl.cdiv(end, BLOCK_N)
        skipped = 0
        if WINDOW:
            oldest = tl.min(tl.where(real, position, end)) - WINDOW + 1
            skipped = tl.minimum(tl.maximum(oldest, 0) // BLOCK_N, page_blocks)
        blocks = page_blocks + tl.cdiv(scratch, BLOCK_N)
        share = tl.cdiv(blocks - skipped, splits)
        first = skipped + split * share
        last = tl.minimum(first + share, blocks)

        follow(OVERLAP)  # The batch was laid out before the pass began.
        query = tl.load(q + cell, real[:, None] & in_head, other=0)
        state = (
            tl.full([BLOCK_M], -1e30, tl.float32),
            tl.zeros([BLOCK_M], tl.float32),
            tl.zeros([BLOCK_M, BLOCK_D], tl.float32),
        )
        # Blocks that every row sees whole need no mask.
        whole = first
        if not WINDOW:
            newest = tl.min(tl.where(real, tl.minimum(position + 1, end), end))
            whole = tl.minimum(tl.maximum(newest // BLOCK_N, first), last)
            for block in range(first, whole):
                key = block * BLOCK_N + tl.arange(0, BLOCK_N)
                page = tl.load(page_row + key // PAGE).to(tl.int64)
                cells = ((page * PAGE + key % PAGE) * KV_HEADS + kv_head)[:, None] * DIM + column
                state = _absorb_block(state, query, keys, values, cells, in_head, None, SCALE)
        edge = tl.minimum(last, page_blocks)
        for block in tl.range(whole, edge, num_stages=None if WINDOW else 1):
            key = block * BLOCK_N + tl.arange(0, BLOCK_N)
            page = tl.load(page_row + key // PAGE, key < end, other=0).to(tl.int64)
            cells = ((page * PAGE + key % PAGE) * KV_HEADS + kv_head)[:, None] * DIM + column
            visible = key[None, :] <= tl.minimum(position, end - 1)[:, None]
            if WINDOW:
                visible &= key[None, :] > position[:, None] - WINDOW
            loaded = (key < end)[:, None] & in_head
            state = _absorb_block(state, query, keys, values, cells, loaded, visible, SCALE)
        for block in tl.range(tl.maximum(first, page_blocks), last, num_stages=1):
            key = (block - page_blocks) * BLOCK_N + tl.arange(0, BLOCK_N)
            cells = ((scratch_start + key).to(tl.int64) * KV_HEADS + kv_head)[
                :, None
            ] * DIM + column
            mask_cells = mask + entry * mask_entry + local[:, None] * mask_row + key[None, :]
            steps = tl.load(mask_cells, real[:, None] & (key < scratch)[None, :], other=0)
            visible = steps > 0 if CAUSAL else steps != 0
            if WINDOW:
                visible &= tl.abs(steps.to(tl.int32)) <= WINDOW
            loaded = (key < scratch)[:, None] & in_head
            state = _absorb_block(state, query, keys, values, cells, loaded, visible, SCALE, True)

        top, total, mixed = state
        mixed *= (1 / tl.maximum(total, 1e-30))[:, None]
        if splits == 1:
            tl.store(out + cell, mixed, real[:, None] & in_head)
        else:
            part = (row * KV_HEADS * GROUP + head) * splits + split
            tl.store(part_sums + part, top + tl.log2(tl.maximum(total, 1e-30)), real)
            if first < last:
                tl.store(parts + part[:, None] * DIM + column, mixed, real[:, None] & in_head)

    follow(OVERLAP)
    if (kv_head == 0) & (tl.program_id(1) == 0):
        tl.store(summary, splits)
        tl.store(summary + 1, tl.sum(counts))


@triton.jit
def _merge(
    out, parts, part_sums, summary, DIM: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr
):
    follow(OVERLAP)
    row = tl.program_id(1)
    splits = tl.load(summary)
    if (splits > 1) & (row < tl.load(summary + 1)):
        cell = row * tl.num_programs(0) + tl.program_id(0)
        split, column = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_D)
        part = cell * splits + split
        sums = tl.load(part_sums + part, split < splits, other=-1e30)
        weights = tl.exp2(sums - tl.max(sums))
        # A split without keys weighs nothing, and wrote nothing.
        written = (weights != 0)[:, None] & (split < splits)[:, None] & (column < DIM)[None, :]
        mixed = tl.load(parts + part[:, None] * DIM + column[None, :], written, other=0)
        mixed = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + cell * DIM + column, mixed, column < DIM)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 8
    )


def _tiling(rows: int, head_bytes: int, hopper: bool) -> tuple[int, int, int]:
    """The side of a block of rows and keys, warps, and pipeline stages."""
    if head_bytes > 256:
        return 32, 4, 3
    if not hopper:  # sm89 has 99 KB of shared memory.
        return 64, 4, 3
    return (128, 8, 5) if rows > 1024 else (64, 4, 5)


def _launch(
    q: Tensor, pool: Tensor, batch: Batch, requests: Requests, window: int, causal: bool,
    views: Views | None = None,
) -> Tensor:  # fmt: skip
    rows, heads, dim = q.shape
    kv_heads = pool.shape[2]
    group, block_d = heads // kv_heads, max(triton.next_power_of_2(dim), 16)
    options = overlapping(q.device)
    block, warps, stages = _tiling(rows, block_d * q.element_size(), options["OVERLAP"])
    resident = max(2 * _multiprocessors(q.device) // kv_heads, 1)
    tiles = triton.cdiv(rows * group, block)
    workers = resident if 2 * tiles <= resident else 1

    out = torch.empty_like(q)
    part_sums = q.new_empty(workers * block * kv_heads, dtype=torch.float32)
    parts = part_sums.new_empty(len(part_sums), dim)
    summary = q.new_empty(2, dtype=torch.int32)
    _attend[(kv_heads, max(resident, tiles))](
        q, pool[0], pool[1], out, parts, part_sums, summary,
        batch.slots, batch.row_starts, batch.row_counts, batch.paged,
        batch.scratch_starts, batch.scratch_counts, batch.positions,
        batch.mask, batch.mask.stride(0), batch.mask.stride(1),
        requests.pages, requests.page_stride, workers,
        requests.page_size, window, causal, dim**-0.5 * 1.4426950408889634,
        len(batch.row_counts), kv_heads, group, dim, block, block, block_d,
        num_warps=warps, num_stages=stages, **options,
    )  # fmt: skip
    if workers > 1:
        _merge[(heads, rows)](out, parts, part_sums, summary, dim, block_d, num_warps=1, **options)
    return out


attend = Operation(_launch, _twin)
