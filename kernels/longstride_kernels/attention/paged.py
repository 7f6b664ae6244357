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

from longstride_kernels.operation import Operation, PassCache
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options
from longstride_kernels.tables import MAX_RUN, Batch, Requests, find_segment, positive_counts

_MIN_KEYS_PER_SPLIT = tl.constexpr(64)
# An index and a number of splits share one integer: index * _PACK + num_splits.
_PACK = tl.constexpr(128)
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
def _attend_block(state, q, k_ptr, v_ptr, kv_offsets, kv_mask, visible, QK_SCALE: tl.constexpr):
    """Add one block of keys to the online softmax, in base 2, and return the new (m_i, l_i, acc).

    `visible` [BLOCK_M, BLOCK_N] is the attention mask, or None if every query sees every key.
    """
    m_i, l_i, acc = state
    k = tl.load(k_ptr + kv_offsets, mask=kv_mask, other=0)
    v = tl.load(v_ptr + kv_offsets, mask=kv_mask, other=0)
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
def _paged_kv_rows(
    pages_ptr, offs_n, mask, kv_head, PAGE_SIZE: tl.constexpr, NUM_KV_HEADS: tl.constexpr
):
    """Map positions of one head to [BLOCK_N, 1] rows of K or V, viewed as [-1, head_dim]."""
    if mask is None:
        pages = tl.load(pages_ptr + offs_n // PAGE_SIZE)
    else:
        pages = tl.load(pages_ptr + offs_n // PAGE_SIZE, mask=mask, other=0)
    slots = pages.to(tl.int64) * PAGE_SIZE + offs_n % PAGE_SIZE
    return (slots * NUM_KV_HEADS + kv_head)[:, None]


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
    UNMASKED_LOOP: tl.constexpr, MAX_SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The programs of one KV head loop over its work items. An item is one split of one tile.

    `split_budget` is the number of items that splitting aims for. A tile with several splits
    writes partial results, which `_merge_attention_splits_kernel` describes.
    """
    if USE_PDL:
        gdc_launch_dependents()

    # Every program derives the same schedule: entries share the budget by their numbers of keys.
    kv_head, offs_b = tl.program_id(0), tl.arange(0, B)
    query_lens = tl.load(query_lens_ptr + offs_b)
    tile_counts = tl.cdiv(query_lens * QUERIES_PER_KV, BLOCK_M)
    kv_lens = tl.load(paged_lens_ptr + offs_b, query_lens > 0, other=0)
    kv_lens += tl.load(scratch_lens_ptr + offs_b)
    useful_splits = tl.cdiv(tl.minimum(kv_lens, WINDOW) if WINDOW else kv_lens, _MIN_KEYS_PER_SPLIT)
    fair_splits = split_budget * useful_splits // tl.maximum(tl.sum(tile_counts * useful_splits), 1)
    split_counts = tl.maximum(tl.minimum(tl.minimum(fair_splits, useful_splits), MAX_SPLITS), 1)
    item_counts = tile_counts * split_counts
    num_items = tl.sum(item_counts)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d = offs_d < HEAD_DIM

    for item in range(tl.program_id(1), num_items, tl.num_programs(1)):
        # Later tiles of a prompt see more keys, so they start first.
        entry, item_in_entry = find_segment(item_counts, num_items - 1 - item)
        # One reduction gives both the partial tiles of earlier entries and this entry's splits.
        earlier = tl.where((offs_b < entry) & (split_counts > 1), item_counts * _PACK, 0)
        packed = tl.sum(tl.where(offs_b == entry, split_counts, earlier))
        num_splits = packed % _PACK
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
        PEELED: tl.constexpr = UNMASKED_LOOP and not WINDOW
        if PEELED:
            lo = tl.min(tl.where(mask_m, tl.minimum(positions + 1, end_n), end_n)) // BLOCK_N
            for block in range(split, lo, num_splits):
                offs_n = block * BLOCK_N + tl.arange(0, BLOCK_N)
                kv_rows = _paged_kv_rows(pages_ptr, offs_n, None, kv_head, PAGE_SIZE, NUM_KV_HEADS)
                kv_offsets = kv_rows * HEAD_DIM + offs_d
                state = _attend_block(state, q, k_ptr, v_ptr, kv_offsets, mask_d, None, QK_SCALE)

        # The other blocks of the pages get the causal mask, and the window's.
        lo = _first_block_of_split(lo, split, num_splits)
        for block in tl.range(lo, num_paged_blocks, num_splits, num_stages=1 if PEELED else None):
            offs_n = block * BLOCK_N + tl.arange(0, BLOCK_N)
            kv_rows = _paged_kv_rows(
                pages_ptr, offs_n, offs_n < end_n, kv_head, PAGE_SIZE, NUM_KV_HEADS
            )
            kv_offsets = kv_rows * HEAD_DIM + offs_d
            visible = offs_n[None, :] <= tl.minimum(positions, end_n - 1)[:, None]
            kv_mask = (offs_n < end_n)[:, None] & mask_d
            if WINDOW:
                visible &= offs_n[None, :] > positions[:, None] - WINDOW
                kv_mask &= (offs_n >= window_start)[:, None]  # Earlier pages may have been freed.
            state = _attend_block(state, q, k_ptr, v_ptr, kv_offsets, kv_mask, visible, QK_SCALE)

        # The blocks of the scratch get `Batch.mask`.
        lo = _first_block_of_split(num_paged_blocks, split, num_splits) - num_paged_blocks
        for block in tl.range(lo, tl.cdiv(scratch_len, BLOCK_N), num_splits, num_stages=1):
            offs_n = block * BLOCK_N + tl.arange(0, BLOCK_N)
            slots = (scratch_start + offs_n).to(tl.int64)
            kv_offsets = (slots * NUM_KV_HEADS + kv_head)[:, None] * HEAD_DIM + offs_d
            mask_rows = mask_ptr + entry * mask_stride_b + entry_rows[:, None] * mask_stride_m
            distances = tl.load(
                mask_rows + offs_n[None, :],
                mask_m[:, None] & (offs_n < scratch_len)[None, :],
                other=0,
            )
            visible = distances > 0 if CAUSAL else distances != 0
            if WINDOW:
                visible &= tl.abs(distances.to(tl.int32)) <= WINDOW
            kv_mask = (offs_n < scratch_len)[:, None] & mask_d
            state = _attend_block(state, q, k_ptr, v_ptr, kv_offsets, kv_mask, visible, QK_SCALE)

        m_i, l_i, acc = state
        acc *= (1 / tl.maximum(l_i, 1e-30))[:, None]
        dst_ptr, dst_rows = out_ptr, queries
        if split_info_ptr is not None:
            partials = (kv_head * split_budget + packed // _PACK + tile * num_splits) * BLOCK_M
            partials += tl.arange(0, BLOCK_M) * num_splits  # Each query's first partial result.
            info_ptrs = split_info_ptr + queries
            tl.store(info_ptrs, partials * _PACK + num_splits, mask_m & (split == 0))
            if num_splits > 1:
                dst_ptr, dst_rows = partial_out_ptr, partials + split
                lse_ptrs = partial_lse_ptr + dst_rows
                tl.store(lse_ptrs, m_i + tl.log2(tl.maximum(l_i, 1e-30)), mask=mask_m)
        dst_offsets, dst_mask = dst_rows[:, None] * HEAD_DIM + offs_d, mask_m[:, None] & mask_d
        out = acc.to(out_ptr.dtype.element_ty)
        if gate_ptr is not None and num_splits == 1:  # Otherwise the merge applies the gate.
            out *= tl.load(gate_ptr + dst_offsets, dst_mask)
        tl.store(dst_ptr + dst_offsets, out, dst_mask)

    if USE_PDL:
        gdc_wait()
    if split_info_ptr is not None:
        num_rows_ptr = split_info_ptr - 1
        tl.store(num_rows_ptr, tl.sum(query_lens), (kv_head == 0) & (tl.program_id(1) == 0))


@triton.jit
def _merge_attention_splits_kernel(
    gate_ptr, out_ptr, partial_out_ptr, partial_lse_ptr, split_info_ptr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program merges the splits of one head of one row, BLOCK_S splits at a time.

    partial_out   [num_partials, HEAD_DIM] each split's normalized output
    partial_lse   [num_partials] each split's log-sum-exp, in base 2
    split_info    [T, num_heads] the query's first partial result, packed with its number of
                  splits. The integer before this array counts the rows that are not padding.
    """
    pdl_launch_and_wait(USE_PDL)
    row = tl.program_id(1)
    query = row * tl.num_programs(0) + tl.program_id(0)
    packed, num_rows = tl.load(split_info_ptr + query), tl.load(split_info_ptr - 1)
    first, num_splits = packed // _PACK, packed % _PACK
    if (num_splits > 1) & (row < num_rows):
        offs_d = tl.arange(0, BLOCK_D)
        if gate_ptr is not None:
            gate = tl.load(gate_ptr + query * HEAD_DIM + offs_d, offs_d < HEAD_DIM, other=0)
        m_i, l_i, acc = -1e30, 0.0, tl.zeros([BLOCK_D], tl.float32)
        for start in range(0, num_splits, BLOCK_S):
            offs_s = start + tl.arange(0, BLOCK_S)[:, None]
            lse_ptrs = partial_lse_ptr + first + offs_s
            lse = tl.load(lse_ptrs, offs_s < num_splits, other=-float("inf"))
            partial_ptrs = partial_out_ptr + (first + offs_s) * HEAD_DIM + offs_d[None, :]
            mask = (offs_s < num_splits) & (offs_d < HEAD_DIM)[None, :]
            partial_out = tl.load(partial_ptrs, mask=mask, other=0)
            m_ij = tl.maximum(m_i, tl.max(lse))
            p, alpha = tl.exp2(lse - m_ij), tl.exp2(m_i - m_ij)
            acc = acc * alpha + tl.sum(partial_out.to(tl.float32) * p, 0)
            m_i, l_i = m_ij, l_i * alpha + tl.sum(p)
        if gate_ptr is not None:
            acc *= gate.to(tl.float32)
        tl.store(out_ptr + query * HEAD_DIM + offs_d, acc / l_i, offs_d < HEAD_DIM)


@functools.cache
def _num_sms(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter.
        return 8
    return torch.cuda.get_device_properties(device).multi_processor_count


class _KernelConfig(NamedTuple):
    block_m: int  # queries in a tile: rows times the query heads of one KV head
    block_n: int  # keys in a block
    num_warps: int
    num_stages: int
    unmasked_loop: bool = True  # whether the blocks that need no mask get a loop of their own
    programs_per_sm: int = 2  # as many as its registers and shared memory hold at once
    max_splits: int = 32  # of one tile; less than _PACK


def _hopper_config_for_heads_of_256(max_query_len: int) -> _KernelConfig:
    """Choose a tile that one entry can fill, since entries do not share tiles.

    A tile of 64 queries fills half the registers of 4 warps with its output alone. These models
    have as few as two KV heads, so one long context needs 64 splits to reach every SM.
    """
    if max_query_len == 1:
        return _KernelConfig(16, 32, 4, 5, unmasked_loop=False, max_splits=64)
    if max_query_len <= 16:
        return _KernelConfig(64, 32, 4, 7, programs_per_sm=1, max_splits=64)
    return _KernelConfig(128, 32, 8, 5, programs_per_sm=1, max_splits=64)


def _choose_config(
    num_tokens: int, max_query_len: int, block_d: int, itemsize: int, is_hopper: bool
) -> _KernelConfig:
    if is_hopper and (block_d, itemsize) == (256, 2):
        return _hopper_config_for_heads_of_256(max_query_len)
    if block_d * itemsize > 256:
        return _KernelConfig(32, 32, 4, 3)
    if not is_hopper:  # sm89 has 99 KB of shared memory.
        return _KernelConfig(64, 64, 4, 3)
    if num_tokens > 1024:
        return _KernelConfig(128, 128, 8, 5)
    if 64 < num_tokens <= 256:  # A wide tree is compute-bound once its context is long.
        return _KernelConfig(64, 64, 4, 5)
    return _KernelConfig(64, 32, 4, 5, unmasked_loop=False)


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
    config = _choose_config(num_tokens, max_query_len, block_d, q.element_size(), pdl["USE_PDL"])
    # The programs of one KV head that the GPU runs at once.
    num_resident = max(config.programs_per_sm * _num_sms(q.device) // num_kv_heads, 1)
    num_tiles = triton.cdiv(num_tokens * queries_per_kv, config.block_m)
    split_budget = num_resident if 2 * num_tiles <= num_resident else 1

    out = torch.empty_like(q)
    partial_out = partial_lse = split_info = None
    if split_budget > 1:
        num_partials = num_kv_heads * split_budget * config.block_m
        # The row count lies just before `split_info`. Four integers keep that aligned to 16 bytes.
        split_info = q.new_empty(4 + num_tokens * num_heads, dtype=torch.int32)[4:]
        partial_out = q.new_empty(num_partials, head_dim)
        partial_lse = q.new_empty(num_partials, dtype=torch.float32)
    _paged_attention_kernel[(num_kv_heads, max(num_resident, num_tiles))](
        q, kv_cache[0], kv_cache[1], gate, out, partial_out, partial_lse, split_info,
        batch.future_indices, batch.query_starts, batch.query_lens, batch.paged_lens,
        batch.scratch_starts, batch.scratch_lens, batch.positions,
        batch.mask, batch.mask.stride(0), batch.mask.stride(1),
        requests.page_table, requests.page_stride, split_budget,
        PAGE_SIZE=requests.page_size, WINDOW=window, CAUSAL=causal,
        QK_SCALE=head_dim**-0.5 * _LOG2_E, B=len(batch.query_lens), NUM_KV_HEADS=num_kv_heads,
        QUERIES_PER_KV=queries_per_kv, HEAD_DIM=head_dim,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_D=block_d,
        UNMASKED_LOOP=config.unmasked_loop, MAX_SPLITS=config.max_splits,
        num_warps=config.num_warps, num_stages=config.num_stages, **pdl,
    )  # fmt: skip
    if split_budget > 1:
        num_warps = max(block_d // 128, 1)
        block_s = min(triton.next_power_of_2(split_budget // num_tiles), 16 * num_warps)
        _merge_attention_splits_kernel[(num_heads, num_tokens)](
            gate, out, partial_out, partial_lse, split_info,
            HEAD_DIM=head_dim, BLOCK_D=block_d, BLOCK_S=block_s, num_warps=num_warps, **pdl,
        )  # fmt: skip
    return out


paged_attention = Operation(_launch, _reference)
