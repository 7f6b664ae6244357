"""Attention over a request's pages, then its scratch: prefill, decoding and trees in one kernel.

`q` is [T, heads, d] and `pool` is one layer's [2, slots, kv_heads, d]. A row sees keys at distances
below `window`, if that is not 0. Padding rows of the result are undefined.

The work is cut into tiles: query rows of one entry, with all the heads that share a KV head. When
there are too few tiles to fill the GPU, each is split over its context, the more the longer that
is, and a second kernel merges the parts. Tiles and splits are worked out on the device, so one CUDA
graph fits any batch.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longstride_kernels.operation import Memo, Operation
from longstride_kernels.pdl import follow, pdl_options
from longstride_kernels.tables import MAX_RUN, Batch, Requests, active, locate

MAX_SPLITS = tl.constexpr(32)
_LEAST_SHARE = tl.constexpr(64)  # keys that are worth a split


class View(NamedTuple):
    """For the reference: what one entry's rows see."""

    first_row: int
    rows: int
    slots: Tensor  # of its keys, the scratch last
    scratch: int
    fold: int  # heads that run as rows of one, and so read their keys once
    bias: Tensor  # [rows * fold, keys]: 0 or -inf


def _views(
    q: Tensor, group: int, batch: Batch, requests: Requests, window: int, causal: bool
) -> Iterator[View]:
    for entry, count in active(batch.query_lens):
        first, scratch = int(batch.query_starts[entry]), int(batch.scratch_lens[entry])
        rows, paged = slice(first, first + count), int(batch.paged_lens[entry])
        oldest = int(batch.positions[rows].min()) - window + 1 if window else 0
        key_positions = torch.arange(min(max(oldest, 0), paged), paged)
        slots = requests.kv_slots(int(batch.future_indices[entry]), key_positions)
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
        dtype = torch.promote_types(q.dtype, torch.float32)
        bias = torch.full(visible.shape, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
        yield View(first, count, slots, scratch, fold, bias.repeat_interleave(fold, 0))


def _reference(
    q: Tensor, pool: Tensor, batch: Batch, requests: Requests, window: int, causal: bool,
    memo: Memo | None = None,
) -> Tensor:  # fmt: skip
    (rows, heads, dim), memo = q.shape, {} if memo is None else memo
    if (window, causal) not in memo:
        group = heads // pool.shape[2]
        memo[window, causal] = list(_views(q, group, batch, requests, window, causal))
    out = q.new_zeros(rows, heads, dim)
    for first, count, slots, scratch, fold, bias in memo[window, causal]:
        kv, folded = pool.index_select(1, slots), (rows, heads // fold, fold, dim)
        if scratch:
            kv.narrow(1, -scratch, scratch).nan_to_num_(0, 0, 0)
        query = q.view(folded).narrow(0, first, count).transpose(0, 1)
        query = query.reshape(1, -1, count * fold, dim)
        if count * fold == 1:  # torch's 16-bit attention is at half speed for a single row.
            query, kv = query.type_as(bias), kv.type_as(bias)
        k, v = kv.transpose(1, 2).chunk(2)
        mixed = F.scaled_dot_product_attention(query, k, v, bias, enable_gqa=True)
        mixed = mixed.view(-1, count, fold, dim).transpose(0, 1)
        out.view(folded).narrow(0, first, count).copy_(mixed)
    return out


@triton.jit
def _absorb_block(state, query, keys, values, cells, loaded, visible, SCALE: tl.constexpr):
    """One step of online softmax, in base 2."""
    top, total, mixed = state
    k = tl.load(keys + cells, loaded, other=0)
    v = tl.load(values + cells, loaded, other=0)
    scores = tl.dot(query, tl.trans(k), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_top[:, None])
    fade = tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def _turn(start, split, splits):
    """The splits take the blocks in turn. This is the first of one's blocks from `start` on."""
    return start + (split + splits - start % splits) % splits


@triton.jit
def _paged_cells(page_row, key, known, kv_head, PAGE: tl.constexpr, KV_HEADS: tl.constexpr):
    page = (
        tl.load(page_row + key // PAGE)
        if known is None
        else tl.load(page_row + key // PAGE, known, other=0)
    )
    return ((page.to(tl.int64) * PAGE + key % PAGE) * KV_HEADS + kv_head)[:, None]


@triton.jit(do_not_specialize=["mask", "mask_entry", "mask_row", "page_stride", "workers"])
def _attend(
    q, keys, values, out, parts, part_sums, places,
    slots, query_starts, query_lens, paged, scratch_starts, scratch_lens, positions,
    mask, mask_entry, mask_row, pages, page_stride, workers,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr, SCALE: tl.constexpr,
    ENTRIES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, LONG: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    if USE_PDL:
        gdc_launch_dependents()
    kv_head, every = tl.program_id(0), tl.arange(0, ENTRIES)
    counts = tl.load(query_lens + every)
    tiles = tl.cdiv(counts * GROUP, BLOCK_M)
    lengths = tl.load(paged + every, counts > 0, other=0) + tl.load(scratch_lens + every)
    shares = tl.cdiv(tl.minimum(lengths, WINDOW) if WINDOW else lengths, _LEAST_SHARE)
    fair = workers * shares // tl.maximum(tl.sum(tiles * shares), 1)
    all_splits = tl.maximum(tl.minimum(tl.minimum(fair, shares), MAX_SPLITS), 1)
    items = tiles * all_splits
    item_count = tl.sum(items)
    column = tl.arange(0, BLOCK_D)[None, :]
    in_head = column < DIM

    for item in range(tl.program_id(1), item_count, tl.num_programs(1)):
        # Later tiles of a prompt see more keys, so they start first.
        entry, number = locate(items, item_count - 1 - item)
        # One sum gives the entry's splits and, above them, the parts of the entries before it.
        before = tl.where((every < entry) & (all_splits > 1), items * 64, 0)
        packed = tl.sum(tl.where(every == entry, all_splits, before))
        splits = packed % 64
        tile, split = number // splits, number % splits
        lane = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        local, head = lane // GROUP, kv_head * GROUP + lane % GROUP
        real = local < tl.load(query_lens + entry)
        row = tl.load(query_starts + entry) + local
        page_row = pages + tl.load(slots + entry) * page_stride
        scratch_start, scratch = tl.load(scratch_starts + entry), tl.load(scratch_lens + entry)
        end = tl.load(paged + entry)
        position = tl.load(positions + row, real, other=0)
        cell = row * KV_HEADS * GROUP + head

        # The blocks of the pages and then of the scratch are numbered in one sequence.
        end = tl.minimum(end, tl.max(position) + 1)
        page_blocks = tl.cdiv(end, BLOCK_N)
        first = 0
        if WINDOW:
            oldest = tl.min(tl.where(real, position, end)) - WINDOW + 1
            first = tl.minimum(tl.maximum(oldest, 0) // BLOCK_N, page_blocks)
        if USE_PDL:  # The batch was laid out before the pass began.
            gdc_wait()
        query = tl.load(q + cell[:, None] * DIM + column, real[:, None] & in_head, other=0)
        state = (
            tl.full([BLOCK_M], -1e30, tl.float32),
            tl.zeros([BLOCK_M], tl.float32),
            tl.zeros([BLOCK_M, BLOCK_D], tl.float32),
        )
        UNMASKED: tl.constexpr = LONG and not WINDOW
        if UNMASKED:  # Blocks that every row sees whole need no mask.
            first = tl.min(tl.where(real, tl.minimum(position + 1, end), end)) // BLOCK_N
            for block in range(split, first, splits):
                key = block * BLOCK_N + tl.arange(0, BLOCK_N)
                cells = _paged_cells(page_row, key, None, kv_head, PAGE, KV_HEADS) * DIM + column
                state = _absorb_block(state, query, keys, values, cells, in_head, None, SCALE)
        first = _turn(first, split, splits)
        for block in tl.range(first, page_blocks, splits, num_stages=1 if UNMASKED else None):
            key = block * BLOCK_N + tl.arange(0, BLOCK_N)
            cells = _paged_cells(page_row, key, key < end, kv_head, PAGE, KV_HEADS) * DIM + column
            visible = key[None, :] <= tl.minimum(position, end - 1)[:, None]
            if WINDOW:
                visible &= key[None, :] > position[:, None] - WINDOW
            loaded = (key < end)[:, None] & in_head
            state = _absorb_block(state, query, keys, values, cells, loaded, visible, SCALE)
        first = _turn(page_blocks, split, splits) - page_blocks
        for block in tl.range(first, tl.cdiv(scratch, BLOCK_N), splits, num_stages=1):
            key = block * BLOCK_N + tl.arange(0, BLOCK_N)
            kv_slot = (scratch_start + key).to(tl.int64)
            cells = (kv_slot * KV_HEADS + kv_head)[:, None] * DIM + column
            mask_cells = mask + entry * mask_entry + local[:, None] * mask_row + key[None, :]
            steps = tl.load(mask_cells, real[:, None] & (key < scratch)[None, :], other=0)
            visible = steps > 0 if CAUSAL else steps != 0
            if WINDOW:
                visible &= tl.abs(steps.to(tl.int32)) <= WINDOW
            loaded = (key < scratch)[:, None] & in_head
            state = _absorb_block(state, query, keys, values, cells, loaded, visible, SCALE)

        top, total, mixed = state
        mixed *= (1 / tl.maximum(total, 1e-30))[:, None]
        target, target_cell = out, cell
        if places is not None:
            part = (kv_head * workers + packed // 64 + tile * splits) * BLOCK_M
            part += tl.arange(0, BLOCK_M) * splits
            tl.store(places + cell, part * 64 + splits, real & (split == 0))
            if splits > 1:
                target, target_cell = parts, part + split
                tl.store(part_sums + target_cell, top + tl.log2(tl.maximum(total, 1e-30)), real)
        tl.store(target + target_cell[:, None] * DIM + column, mixed, real[:, None] & in_head)

    if USE_PDL:
        gdc_wait()
    if places is not None:
        tl.store(places - 1, tl.sum(counts), (kv_head == 0) & (tl.program_id(1) == 0))


@triton.jit
def _merge(
    out, parts, part_sums, places, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """`places` has each head's first part and its splits. The word before them counts the rows."""
    follow(USE_PDL)
    row = tl.program_id(1)
    cell = row * tl.num_programs(0) + tl.program_id(0)
    place, rows = tl.load(places + cell), tl.load(places - 1)
    first, splits = place // 64, place % 64
    if (splits > 1) & (row < rows):
        column = tl.arange(0, BLOCK_D)
        top, total, mixed = -1e30, 0.0, tl.zeros([BLOCK_D], tl.float32)
        for start in range(0, splits, BLOCK_S):
            split = start + tl.arange(0, BLOCK_S)[:, None]
            sums = tl.load(part_sums + first + split, split < splits, other=-float("inf"))
            cells = parts + (first + split) * DIM + column[None, :]
            block = tl.load(cells, (split < splits) & (column < DIM)[None, :], other=0)
            new_top = tl.maximum(top, tl.max(sums))
            weights, fade = tl.exp2(sums - new_top), tl.exp2(top - new_top)
            mixed = mixed * fade + tl.sum(block.to(tl.float32) * weights, 0)
            top, total = new_top, total * fade + tl.sum(weights)
        tl.store(out + cell * DIM + column, mixed / total, column < DIM)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 8
    )


class _Blocks(NamedTuple):
    lanes: int  # rows, times the heads of a group
    keys: int
    warps: int
    stages: int
    long: bool = True  # whether the blocks that need no mask get a loop of their own


def _blocks(rows: int, head_bytes: int, hopper: bool) -> _Blocks:
    if head_bytes > 256:
        return _Blocks(32, 32, 4, 3)
    if not hopper:  # sm89 has 99 KB of shared memory.
        return _Blocks(64, 64, 4, 3)
    if rows > 1024:
        return _Blocks(128, 128, 8, 5)
    # A wide tree is bound by arithmetic once its context is long.
    return _Blocks(64, 64, 4, 5) if 64 < rows <= 256 else _Blocks(64, 32, 4, 5, long=False)


def _launch(
    q: Tensor, pool: Tensor, batch: Batch, requests: Requests, window: int, causal: bool,
    memo: Memo | None = None,
) -> Tensor:  # fmt: skip
    rows, heads, dim = q.shape
    kv_heads = pool.shape[2]
    group, block_d = heads // kv_heads, max(triton.next_power_of_2(dim), 16)
    options = pdl_options(q.device)
    blocks = _blocks(rows, block_d * q.element_size(), options["USE_PDL"])
    resident = max(2 * _multiprocessors(q.device) // kv_heads, 1)
    tiles = triton.cdiv(rows * group, blocks.lanes)
    workers = resident if 2 * tiles <= resident else 1

    out = torch.empty_like(q)
    merged: tuple[Tensor | None, ...] = None, None, None
    if workers > 1:
        size = kv_heads * workers * blocks.lanes
        places = q.new_empty(4 + rows * heads, dtype=torch.int32)[4:]
        merged = q.new_empty(size, dim), q.new_empty(size, dtype=torch.float32), places
    _attend[(kv_heads, max(resident, tiles))](
        q, pool[0], pool[1], out, *merged,
        batch.future_indices, batch.query_starts, batch.query_lens, batch.paged_lens,
        batch.scratch_starts, batch.scratch_lens, batch.positions,
        batch.mask, batch.mask.stride(0), batch.mask.stride(1),
        requests.page_table, requests.page_stride, workers,
        requests.page_size, window, causal, dim**-0.5 * 1.4426950408889634,
        len(batch.query_lens), kv_heads, group, dim, blocks.lanes, blocks.keys, block_d,
        blocks.long, num_warps=blocks.warps, num_stages=blocks.stages, **options,
    )  # fmt: skip
    if workers > 1:
        at_once = min(triton.next_power_of_2(workers // tiles), 16)
        _merge[(heads, rows)](out, *merged, dim, block_d, at_once, num_warps=1, **options)
    return out


paged_attention = Operation(_launch, _reference)
