"""`paged_attention` attends over each request's pages and then its scratch, as `Batch` describes.

    q              [T, num_heads, head_dim] contiguous
    kv_cache       [2, num_slots, num_kv_heads, head_dim] one layer of the KV pool
    window         a row sees only keys at distances below this; 0 for no sliding window
    causal         False also shows a row the scratch keys that `Batch.mask` marks as later
    gate           shaped like q, or None; multiplies the output
    max_query_len  the most rows that an entry has, if the host knows; it only picks the tiles
    returns        [T, num_heads, head_dim], undefined for padding rows

One FlashAttention kernel serves prefill, decoding and trees. A *tile* is BLOCK_M queries of one
entry, in which the query heads that share a KV head are packed together. When there are too few
tiles to fill the GPU, each is split over its keys as in Flash-Decoding, with more splits for a
longer context, and a second kernel merges the splits. Tiles and splits are worked out on the
device, so one CUDA graph fits any batch.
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

from longstride_kernels.attention.merge_splits import PACK, merge_splits
from longstride_kernels.attention.paged_config import choose_config
from longstride_kernels.operation import Operation, PassCache
from longstride_kernels.pdl import pdl_options
from longstride_kernels.tables import MAX_RUN, Batch, Requests, find_segment, positive_counts

_LOG2_E = 1.4426950408889634


class _EntryMetadata(NamedTuple):
    """The rows, keys and mask of one entry, which the reference reuses for every layer."""

    query_start: int
    query_len: int
    slots: Tensor  # [num_keys] the keys in pages, then those in the scratch
    scratch_len: int
    packed_heads: int  # query heads that run as rows of one head, and so read their keys once
    attn_mask: Tensor  # [query_len * packed_heads, num_keys] 0 or -inf


def _entry_metadata(
    q: Tensor, queries_per_kv: int, batch: Batch, requests: Requests, window: int, causal: bool
) -> Iterator[_EntryMetadata]:
    for entry, query_len in positive_counts(batch.query_lens):
        query_start, scratch_len = int(batch.query_starts[entry]), int(batch.scratch_lens[entry])
        positions = batch.positions[query_start : query_start + query_len]
        paged_len = int(batch.paged_lens[entry])
        window_start = int(positions.min()) - window + 1 if window else 0
        key_positions = torch.arange(min(max(window_start, 0), paged_len), paged_len)
        slots = requests.kv_slots(int(batch.future_indices[entry]), key_positions)
        distances = positions[:, None] - key_positions + 1  # Counted from 1, as in `Batch.mask`.
        visible = distances > 0
        if scratch_len:
            slots = torch.cat([slots, batch.scratch_starts[entry] + torch.arange(scratch_len)])
            mask = batch.mask[entry, :query_len, :scratch_len]
            distances = torch.cat([distances, mask.abs()], dim=1)
            visible = torch.cat([visible, mask > 0 if causal else mask != 0], dim=1)
        if window:
            visible &= distances <= window
        packed_heads = queries_per_kv if query_len <= MAX_RUN else 1
        dtype = torch.promote_types(q.dtype, torch.float32)
        attn_mask = torch.full(visible.shape, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
        attn_mask = attn_mask.repeat_interleave(packed_heads, 0)
        yield _EntryMetadata(query_start, query_len, slots, scratch_len, packed_heads, attn_mask)


def _reference(
    q: Tensor, kv_cache: Tensor, batch: Batch, requests: Requests, window: int, causal: bool,
    gate: Tensor | None = None, max_query_len: int | None = None, memo: PassCache | None = None,
) -> Tensor:  # fmt: skip
    num_tokens, num_heads, head_dim = q.shape
    memo = {} if memo is None else memo
    if (window, causal) not in memo:
        queries_per_kv = num_heads // kv_cache.shape[2]
        metadata = _entry_metadata(q, queries_per_kv, batch, requests, window, causal)
        memo[window, causal] = list(metadata)
    out = q.new_zeros(num_tokens, num_heads, head_dim)
    for query_start, query_len, slots, scratch_len, packed_heads, attn_mask in memo[window, causal]:
        kv = kv_cache.index_select(1, slots)
        if scratch_len:
            kv.narrow(1, -scratch_len, scratch_len).nan_to_num_(0, 0, 0)
        packed_shape = num_tokens, num_heads // packed_heads, packed_heads, head_dim
        query = q.view(packed_shape).narrow(0, query_start, query_len).transpose(0, 1)
        query = query.reshape(1, -1, query_len * packed_heads, head_dim)
        if query_len * packed_heads == 1:  # torch's 16-bit attention is at half speed for one row.
            query, kv = query.type_as(attn_mask), kv.type_as(attn_mask)
        k, v = kv.transpose(1, 2).chunk(2)
        result = F.scaled_dot_product_attention(query, k, v, attn_mask, enable_gqa=True)
        result = result.view(-1, query_len, packed_heads, head_dim).transpose(0, 1)
        out.view(packed_shape).narrow(0, query_start, query_len).copy_(result)
    return out if gate is None else out * gate


@triton.jit
def _attend_block(state, q, kv_ptrs, kv_mask, visible, QK_SCALE: tl.constexpr):
    """Add one block of keys to the online softmax, in base 2, and return the new (m_i, l_i, acc).

    `visible` [BLOCK_M, BLOCK_N] is the attention mask, or None if every query sees every key.
    """
    m_i, l_i, acc = state
    k = tl.load(kv_ptrs[0], mask=kv_mask, other=0)
    v = tl.load(kv_ptrs[1], mask=kv_mask, other=0)
    qk = tl.dot(q, tl.trans(k), input_precision="ieee")
    if visible is not None:
        qk = tl.where(visible, qk, -float("inf"))
    m_ij = tl.maximum(m_i, tl.max(qk, 1) * QK_SCALE)
    p = tl.exp2(qk * QK_SCALE - m_ij[:, None])
    alpha = tl.exp2(m_i - m_ij)
    acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
    return m_ij, l_i * alpha + tl.sum(p, 1), acc


@triton.jit
def _first_block_of_split(start, split, num_splits):
    """Return the split's first block at or after `start`. Splits take blocks round-robin."""
    return start + (split + num_splits - start % num_splits) % num_splits


@triton.jit
def _load_slots(pages_ptr, index, mask, PER_PAGE: tl.constexpr):
    """Map a request's positions to slots, both counted in units of which a page has PER_PAGE."""
    if mask is None:
        pages = tl.load(pages_ptr + index // PER_PAGE)
    else:
        pages = tl.load(pages_ptr + index // PER_PAGE, mask=mask, other=0)
    return pages.to(tl.int64) * PER_PAGE + index % PER_PAGE


@triton.jit
def _paged_block_ptrs(
    k_ptr, v_ptr, pages_ptr, block, end_n, offs_d,
    PAGE_SIZE: tl.constexpr, SLOT_SIZE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Return pointers [BLOCK_N, BLOCK_D] to a block's K and V. A whole block needs no `end_n`."""
    offs_n = tl.arange(0, BLOCK_N)[:, None]
    RUN: tl.constexpr = 16
    if PAGE_SIZE % RUN == 0 and BLOCK_N <= 4 * RUN:
        # A run of keys lies in one page, so its addresses are one scalar pointer plus constants.
        k_runs, v_runs = k_ptr, v_ptr
        for i in tl.static_range(BLOCK_N // RUN):
            run = block * (BLOCK_N // RUN) + i
            mask = None if end_n is None else run * RUN < end_n
            start = (_load_slots(pages_ptr, run, mask, PAGE_SIZE // RUN) - i) * (RUN * SLOT_SIZE)
            k_runs = tl.where(offs_n >= i * RUN, k_ptr + start, k_runs)
            v_runs = tl.where(offs_n >= i * RUN, v_ptr + start, v_runs)
        offsets = offs_n * SLOT_SIZE + offs_d
        return k_runs + offsets, v_runs + offsets
    else:
        offs_n += block * BLOCK_N
        mask = None if end_n is None else offs_n < end_n
        offsets = _load_slots(pages_ptr, offs_n, mask, PAGE_SIZE) * SLOT_SIZE + offs_d
        return k_ptr + offsets, v_ptr + offsets


@triton.jit(
    do_not_specialize=["mask_ptr", "mask_stride_b", "mask_stride_m", "page_stride", "split_budget"]
)
def _paged_attention_kernel(
    q_ptr, k_ptr, v_ptr, gate_ptr, out_ptr, partial_out_ptr, partial_lse_ptr, split_info_ptr,
    future_indices_ptr, query_starts_ptr, query_lens_ptr, paged_lens_ptr,
    scratch_starts_ptr, scratch_lens_ptr, positions_ptr, mask_ptr, mask_stride_b, mask_stride_m,
    page_table_ptr, page_stride, split_budget,
    PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr, QK_SCALE: tl.constexpr,
    B: tl.constexpr, NUM_KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    UNMASKED_LOOP: tl.constexpr, KEYS_PER_SPLIT: tl.constexpr, MAX_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs of one KV head loop over its work items. An item is one split of one tile.

    `split_budget` is the number of items that splitting aims for. A tile with several splits
    writes partial results, which `merge_splits` describes.
    """
    if USE_PDL:
        gdc_launch_dependents()

    # Every program derives the same schedule: entries share the budget by their numbers of keys.
    kv_head, offs_b = tl.program_id(0), tl.arange(0, B)
    query_lens = tl.load(query_lens_ptr + offs_b)
    tile_counts = tl.cdiv(query_lens * QUERIES_PER_KV, BLOCK_M)
    kv_lens = tl.load(paged_lens_ptr + offs_b, query_lens > 0, other=0)
    kv_lens += tl.load(scratch_lens_ptr + offs_b)
    useful_splits = tl.cdiv(tl.minimum(kv_lens, WINDOW) if WINDOW else kv_lens, KEYS_PER_SPLIT)
    fair_splits = split_budget * useful_splits // tl.maximum(tl.sum(tile_counts * useful_splits), 1)
    split_counts = tl.maximum(tl.minimum(tl.minimum(fair_splits, useful_splits), MAX_SPLITS), 1)
    item_counts = tile_counts * split_counts
    num_items = tl.sum(item_counts)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d = offs_d < HEAD_DIM

    SLOT_SIZE: tl.constexpr = NUM_KV_HEADS * HEAD_DIM
    k_ptr += kv_head * HEAD_DIM
    v_ptr += kv_head * HEAD_DIM

    # What the compiler hoists out of loops that seldom repeat only spills registers.
    for item in tl.range(tl.program_id(1), num_items, tl.num_programs(1), disable_licm=True):
        # Later tiles of a prompt see more keys, so they start first.
        entry, item_in_entry = find_segment(item_counts, num_items - 1 - item)
        # One reduction gives both the partial tiles of earlier entries and this entry's splits.
        earlier = tl.where((offs_b < entry) & (split_counts > 1), item_counts * PACK, 0)
        packed = tl.sum(tl.where(offs_b == entry, split_counts, earlier))
        num_splits = packed % PACK
        tile, split = item_in_entry // num_splits, item_in_entry % num_splits
        offs_m = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        entry_rows = offs_m // QUERIES_PER_KV
        heads = kv_head * QUERIES_PER_KV + offs_m % QUERIES_PER_KV
        mask_m = entry_rows < tl.load(query_lens_ptr + entry)
        rows = tl.load(query_starts_ptr + entry) + entry_rows
        pages_ptr = page_table_ptr + tl.load(future_indices_ptr + entry) * page_stride
        scratch_start = tl.load(scratch_starts_ptr + entry)
        scratch_len = tl.load(scratch_lens_ptr + entry)
        paged_len = tl.load(paged_lens_ptr + entry)
        positions = tl.load(positions_ptr + rows, mask=mask_m, other=0)
        queries = rows * NUM_KV_HEADS * QUERIES_PER_KV + heads  # Indexes [T * num_heads].

        # The blocks of the pages and then of the scratch are numbered in one sequence.
        end_n = tl.minimum(paged_len, tl.max(positions) + 1)
        num_paged_blocks = tl.cdiv(end_n, BLOCK_N)
        lo = 0  # The first block that needs a mask.
        if WINDOW:
            window_start = tl.min(tl.where(mask_m, positions, end_n)) - WINDOW + 1
            lo = tl.minimum(tl.maximum(window_start, 0) // BLOCK_N, num_paged_blocks)
        PEELED: tl.constexpr = UNMASKED_LOOP and not WINDOW
        if PEELED:
            lo = tl.min(tl.where(mask_m, tl.minimum(positions + 1, end_n), end_n)) // BLOCK_N
        if USE_PDL:  # Only the batch has been read so far, and it was ready before the pass began.
            gdc_wait()
        q_ptrs = q_ptr + queries[:, None] * HEAD_DIM + offs_d
        q = tl.load(q_ptrs, mask_m[:, None] & mask_d, other=0)
        state = (
            tl.full([BLOCK_M], -1e30, tl.float32),  # m_i
            tl.zeros([BLOCK_M], tl.float32),  # l_i
            tl.zeros([BLOCK_M, BLOCK_D], tl.float32),  # acc
        )

        # Blocks of the pages that every query sees whole need no mask.
        if PEELED:
            for block in range(split, lo, num_splits):
                kv_ptrs = _paged_block_ptrs(
                    k_ptr, v_ptr, pages_ptr, block, None, offs_d, PAGE_SIZE, SLOT_SIZE, BLOCK_N
                )
                state = _attend_block(state, q, kv_ptrs, mask_d, None, QK_SCALE)

        # The other blocks of the pages get the causal mask, and the window's.
        lo = _first_block_of_split(lo, split, num_splits)
        for block in tl.range(
            lo, num_paged_blocks, num_splits, num_stages=1 if PEELED else None, disable_licm=PEELED
        ):
            kv_ptrs = _paged_block_ptrs(
                k_ptr, v_ptr, pages_ptr, block, end_n, offs_d, PAGE_SIZE, SLOT_SIZE, BLOCK_N
            )
            start, offs_n = block * BLOCK_N, tl.arange(0, BLOCK_N)
            visible = offs_n[None, :] <= (tl.minimum(positions, end_n - 1) - start)[:, None]
            kv_mask = (offs_n < end_n - start)[:, None] & mask_d
            if WINDOW:
                visible &= offs_n[None, :] > (positions - WINDOW - start)[:, None]
                kv_mask &= (offs_n >= window_start - start)[:, None]  # Earlier pages may be freed.
            state = _attend_block(state, q, kv_ptrs, kv_mask, visible, QK_SCALE)

        # The blocks of the scratch get `Batch.mask`.
        lo = _first_block_of_split(num_paged_blocks, split, num_splits) - num_paged_blocks
        num_scratch_blocks = tl.cdiv(scratch_len, BLOCK_N)
        for block in tl.range(lo, num_scratch_blocks, num_splits, num_stages=1, disable_licm=True):
            start, offs_n = block * BLOCK_N, tl.arange(0, BLOCK_N)
            first_key = (scratch_start + start).to(tl.int64) * SLOT_SIZE
            offsets = offs_n[:, None] * SLOT_SIZE + offs_d
            kv_ptrs = k_ptr + first_key + offsets, v_ptr + first_key + offsets
            mask_n = offs_n < scratch_len - start
            mask_ptrs = mask_ptr + (entry * mask_stride_b + start)
            mask_ptrs += entry_rows[:, None] * mask_stride_m + offs_n[None, :]
            distances = tl.load(mask_ptrs, mask_m[:, None] & mask_n[None, :], other=0)
            visible = distances > 0 if CAUSAL else distances != 0
            if WINDOW:
                visible &= tl.abs(distances.to(tl.int32)) <= WINDOW
            state = _attend_block(state, q, kv_ptrs, mask_n[:, None] & mask_d, visible, QK_SCALE)

        m_i, l_i, acc = state
        l_i = tl.maximum(l_i, 1e-30)
        out = (acc * (1 / l_i)[:, None]).to(out_ptr.dtype.element_ty)
        mask_out = mask_m[:, None] & mask_d
        if split_info_ptr is not None:
            first = (kv_head * split_budget + packed // PACK + tile * num_splits) * BLOCK_M
            in_tile = tl.arange(0, BLOCK_M)
            info = (first + in_tile) * PACK + num_splits
            tl.store(split_info_ptr + queries, info, mask_m & (split == 0))
        if split_info_ptr is not None and num_splits > 1:
            first += split * BLOCK_M
            tl.store(partial_lse_ptr + first + in_tile, m_i + tl.log2(l_i), mask_m)
            tile_ptr = partial_out_ptr + first.to(tl.int64) * HEAD_DIM
            tl.store(tile_ptr + (in_tile[:, None] * HEAD_DIM + offs_d), out, mask_out)
        else:
            out_offsets = queries[:, None] * HEAD_DIM + offs_d
            if gate_ptr is not None:
                out *= tl.load(gate_ptr + out_offsets, mask_out)
            tl.store(out_ptr + out_offsets, out, mask_out)

    if USE_PDL:
        gdc_wait()
    if split_info_ptr is not None:
        num_rows_ptr = split_info_ptr - 1
        tl.store(num_rows_ptr, tl.sum(query_lens), (kv_head == 0) & (tl.program_id(1) == 0))


@functools.cache
def _num_sms(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter.
        return 8
    return torch.cuda.get_device_properties(device).multi_processor_count


def _allocate_partials(q: Tensor, num_partials: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `partial_out`, `partial_lse` and `split_info` of `merge_splits`."""
    num_tokens, num_heads, head_dim = q.shape
    # The row count lies just before `split_info`. Four integers keep that aligned to 16 bytes.
    split_info = q.new_empty(4 + num_tokens * num_heads, dtype=torch.int32)[4:]
    partial_lse = q.new_empty(num_partials, dtype=torch.float32)
    return q.new_empty(num_partials, head_dim), partial_lse, split_info


def _launch(
    q: Tensor, kv_cache: Tensor, batch: Batch, requests: Requests, window: int, causal: bool,
    gate: Tensor | None = None, max_query_len: int | None = None, memo: PassCache | None = None,
) -> Tensor:  # fmt: skip
    num_tokens, num_heads, head_dim = q.shape
    num_kv_heads = kv_cache.shape[2]
    queries_per_kv = num_heads // num_kv_heads
    block_d = max(triton.next_power_of_2(head_dim), 16)
    pdl = pdl_options(q.device)
    max_query_len = min(max_query_len or num_tokens, num_tokens)
    config = choose_config(num_tokens, max_query_len, block_d, q.element_size(), pdl["USE_PDL"])
    # The programs of one KV head that the GPU runs at once.
    num_resident = max(config.programs_per_sm * _num_sms(q.device) // num_kv_heads, 1)
    num_tiles = triton.cdiv(num_tokens * queries_per_kv, config.block_m)
    split_budget = num_resident if 2 * num_tiles <= num_resident else 1

    out = torch.empty_like(q)
    partials = None
    if split_budget > 1:
        partials = _allocate_partials(q, num_kv_heads * split_budget * config.block_m)
    _paged_attention_kernel[(num_kv_heads, max(num_resident, num_tiles))](
        q, kv_cache[0], kv_cache[1], gate, out, *(partials or [None] * 3),
        batch.future_indices, batch.query_starts, batch.query_lens, batch.paged_lens,
        batch.scratch_starts, batch.scratch_lens, batch.positions,
        batch.mask, batch.mask.stride(0), batch.mask.stride(1),
        requests.page_table, requests.page_stride, split_budget,
        PAGE_SIZE=requests.page_size, WINDOW=window, CAUSAL=causal,
        QK_SCALE=head_dim**-0.5 * _LOG2_E, B=len(batch.query_lens), NUM_KV_HEADS=num_kv_heads,
        QUERIES_PER_KV=queries_per_kv, HEAD_DIM=head_dim,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_D=block_d,
        UNMASKED_LOOP=config.unmasked_loop, KEYS_PER_SPLIT=config.keys_per_split,
        MAX_SPLITS=config.max_splits,
        num_warps=config.num_warps, num_stages=config.num_stages, **pdl,
    )  # fmt: skip
    if partials:
        merge_splits(gate, out, *partials, config.block_m, block_d, split_budget // num_tiles)
    return out


paged_attention = Operation(_launch, _reference)
