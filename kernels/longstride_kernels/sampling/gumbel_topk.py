"""`gumbel_topk` returns each row's `k` best tokens by `logit / temperature + Gumbel noise`.

    logits           [L, V] contiguous within a row
    future_indices   [at least L] each row's request, which has its temperature and seed
    positions        [at least L] the position of the token to choose, which selects the noise
    k                a power of two
    token_ids        [V] the token in each column, for a pruned vocabulary; None if they are equal
    returns          tokens [L, k] and their scores [L, k] in float32, best first

A greedy request has no noise. With k = 1 this is the target's sampler, and the score is 0. With a
larger k it is a drafter's guess at the target's choice. The score is then the log-softmax of
`logit + temperature * noise`, since a low temperature does not make a drafter any more right.

A row whose future index is -1, or that holds NaN, +inf or nothing finite, gives token -1 and score
-inf. So do the places that a row has too few finite logits to fill.

The k best tokens lie in the k groups of columns with the highest maxima. So one kernel reads the
logits and keeps only each group's maximum, and a second scores the k best groups again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options
from longstride_kernels.sampling.noise import gumbel_noise, gumbel_reference
from longstride_kernels.tables import Requests

_GROUP_SIZE = 128  # Columns in a group.
_GROUPS_PER_BLOCK = 32  # A block is what one program of the first kernel reads of a row.
_NUM_WARPS = tl.constexpr(4)
_WARP_LOAD_BITS = tl.constexpr(32 * 128)  # What the 32 threads of a warp load at once.
_INT32_MAX = tl.constexpr(2**31 - 1)


def _reference(
    logits: Tensor, requests: Requests, future_indices: Tensor, positions: Tensor, k: int,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    num_rows, vocab_size = logits.shape
    if token_ids is None:
        token_ids = torch.arange(vocab_size, dtype=torch.int32)
    top_tokens = torch.full((num_rows, k), -1, dtype=torch.int32)
    top_scores = torch.full((num_rows, k), -torch.inf)
    for row, future_index in enumerate(future_indices[:num_rows].tolist()):
        if future_index < 0:
            continue
        scores = logits[row].float()
        if temperature := float(requests.temperature[future_index]):
            noise = gumbel_reference(requests, future_index, int(positions[row]), token_ids)
            scores = scores / temperature + noise
            if k > 1:
                scores *= temperature
        if not scores.max().isfinite():
            continue
        if k == 1:
            top_tokens[row], top_scores[row] = token_ids[int(scores.numpy().argmax())], 0
        else:
            best, cols = scores.topk(min(k, vocab_size))
            top_tokens[row, : len(best)] = token_ids[cols].where(best.isfinite(), -1)
            top_scores[row, : len(best)] = best - scores.logsumexp(0)
    return top_tokens, top_scores


@triton.jit
def rowwise_topk(scores, indices, K: tl.constexpr):
    """Return the K highest of `scores` [rows, n] in each row, and their `indices`, as [rows, K].

    Indices must be distinct within a row, and ties go to the lowest. NaN counts as +inf. Scores are
    compared as integers, which one instruction reduces over a warp.
    """
    bits = tl.where(scores == scores, scores, float("inf")).to(tl.int32, bitcast=True)
    keys, ranks = tl.where(bits < 0, -(bits & _INT32_MAX), bits), tl.arange(0, K)[None, :]
    top_keys = tl.zeros([scores.shape[0], K], tl.int32)
    top_indices = tl.zeros_like(top_keys)
    for rank in range(K):
        max_key = tl.max(keys, 1, keep_dims=True)
        argmax = tl.min(tl.where(keys == max_key, indices, _INT32_MAX), 1, keep_dims=True)
        keys = tl.where(indices == argmax, -_INT32_MAX, keys)
        top_keys = tl.where(ranks == rank, max_key, top_keys)
        top_indices = tl.where(ranks == rank, argmax, top_indices)
    magnitudes = tl.abs(top_keys).to(tl.float32, bitcast=True)
    return tl.where(top_keys < 0, -magnitudes, magnitudes), top_indices


@triton.jit
def _one_row_per_warp(x, WARP_LOAD: tl.constexpr):
    """Reshape `x` so that each row is what one warp already holds.

    A load deals WARP_LOAD consecutive elements to each warp in turn.
    """
    CHUNK: tl.constexpr = min(WARP_LOAD, x.numel // _NUM_WARPS)
    chunks = x.reshape(x.numel // (_NUM_WARPS * CHUNK), _NUM_WARPS, CHUNK)
    return chunks.permute(1, 0, 2).reshape(_NUM_WARPS, x.numel // _NUM_WARPS)


@triton.jit
def _topk(scores, indices, K: tl.constexpr, WARP_LOAD: tl.constexpr):
    """Return the K highest of all `scores`, and their `indices`, as [K].

    Each warp finds its own K best without barriers. Those candidates are then ranked by counting.
    """
    if K == 1:
        max_score = tl.max(scores)
        return max_score[None], tl.min(tl.where(scores < max_score, _INT32_MAX, indices))[None]
    else:
        scores, indices = rowwise_topk(
            _one_row_per_warp(scores, WARP_LOAD), _one_row_per_warp(indices, WARP_LOAD), K
        )
        scores, indices = scores.reshape(_NUM_WARPS * K), indices.reshape(_NUM_WARPS * K)
        wins_tie = (scores[:, None] == scores[None, :]) & (indices[:, None] < indices[None, :])
        ranks = tl.sum(((scores[:, None] > scores[None, :]) | wins_tie).to(tl.int32), 0)
        candidates = tl.arange(0, _NUM_WARPS * K)[:, None]
        order = tl.sum(tl.where(ranks[:, None] == tl.arange(0, K)[None, :], candidates, 0), 0)
        return tl.gather(scores, order, 0), tl.gather(indices, order, 0)


@triton.jit
def _load_scores(
    row_ptr, cols, requests, future_index, position, token_ids_ptr, V: tl.constexpr, K: tl.constexpr
):
    """Load `cols` of one row of logits, and apply the temperature and noise. NaN becomes +inf."""
    temperature = tl.load(requests.temperature + future_index)
    mask = cols < V
    scores = tl.load(row_ptr + cols, mask=mask, other=-float("inf")).to(tl.float32)
    if temperature > 0:
        tokens = cols
        if token_ids_ptr is not None:
            tokens = tl.load(token_ids_ptr + cols, mask=mask, other=0)
        scores = scores / temperature + gumbel_noise(requests, future_index, position, tokens)
        if K > 1:
            scores *= temperature
    return tl.where(scores == scores, scores, float("inf"))


@triton.jit(do_not_specialize=["future_indices_ptr", "positions_ptr"])
def _gumbel_group_max_kernel(
    logits_ptr, requests, future_indices_ptr, positions_ptr, token_ids_ptr, group_max_ptr,
    block_lse_ptr, LOGITS_STRIDE: tl.constexpr, V: tl.constexpr, K: tl.constexpr,
    GROUP_SIZE: tl.constexpr, GROUPS_PER_BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program stores the group maxima and the log-sum-exp of one block of one row."""
    pdl_launch_and_wait(USE_PDL)
    row = tl.program_id(1)
    future_index, position = tl.load(future_indices_ptr + row), tl.load(positions_ptr + row)
    if future_index >= 0:
        block = row * tl.num_programs(0) + tl.program_id(0)
        offs_g = tl.arange(0, GROUPS_PER_BLOCK)
        groups = tl.program_id(0) * GROUPS_PER_BLOCK + offs_g
        cols = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
        row_ptr = logits_ptr + row.to(tl.int64) * LOGITS_STRIDE
        scores = _load_scores(row_ptr, cols, requests, future_index, position, token_ids_ptr, V, K)
        group_max = tl.max(scores, 1)
        tl.store(group_max_ptr + block * GROUPS_PER_BLOCK + offs_g, group_max)
        if K > 1:
            block_max = tl.max(group_max)
            tl.store(
                block_lse_ptr + block,
                block_max + tl.log(tl.sum(tl.exp(scores - tl.maximum(block_max, -1e30)))),
            )


@triton.jit(do_not_specialize=["future_indices_ptr", "positions_ptr"])
def _gumbel_topk_kernel(
    logits_ptr, requests, future_indices_ptr, positions_ptr, token_ids_ptr, group_max_ptr,
    block_lse_ptr, top_tokens_ptr, top_scores_ptr,
    LOGITS_STRIDE: tl.constexpr, V: tl.constexpr, K: tl.constexpr, GROUP_SIZE: tl.constexpr,
    GROUPS_PER_BLOCK: tl.constexpr, NUM_BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program picks one row's K best groups, and then the K best tokens in them."""
    pdl_launch_and_wait(USE_PDL)
    row = tl.program_id(0)
    future_index, position = tl.load(future_indices_ptr + row), tl.load(positions_ptr + row)
    blocks, groups = tl.arange(0, PADDED_BLOCKS), tl.arange(0, PADDED_BLOCKS * GROUPS_PER_BLOCK)
    # A padding row's maxima were not written. Whatever they hold, its loads stay in range.
    max_ptrs = group_max_ptr + row * NUM_BLOCKS * GROUPS_PER_BLOCK + groups
    group_max = tl.load(max_ptrs, groups < NUM_BLOCKS * GROUPS_PER_BLOCK, other=-float("inf"))
    if K > 1:
        lse_ptrs = block_lse_ptr + row * NUM_BLOCKS + blocks
        block_lse = tl.load(lse_ptrs, blocks < NUM_BLOCKS, other=-float("inf"))
    _, top_groups = _topk(group_max, groups, K, _WARP_LOAD_BITS // 32)
    cols = top_groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
    row_ptr = logits_ptr + row.to(tl.int64) * LOGITS_STRIDE
    scores = _load_scores(
        row_ptr, cols, requests, tl.maximum(future_index, 0), position, token_ids_ptr, V, K
    )
    WARP_LOAD: tl.constexpr = _WARP_LOAD_BITS // logits_ptr.dtype.element_ty.primitive_bitwidth
    top_scores, top_tokens = _topk(scores, cols, K, WARP_LOAD)
    max_score = tl.max(top_scores)
    valid = (future_index >= 0) & (max_score < float("inf")) & (top_scores > -float("inf"))
    lse = max_score
    if K > 1:
        lse += tl.log(tl.sum(tl.exp(block_lse - max_score)))
    if token_ids_ptr is not None:
        top_tokens = tl.load(token_ids_ptr + top_tokens, mask=valid)
    offsets = row * K + tl.arange(0, K)
    tl.store(top_tokens_ptr + offsets, tl.where(valid, top_tokens, -1))
    tl.store(top_scores_ptr + offsets, tl.where(valid, top_scores - lse, -float("inf")))


def _launch(
    logits: Tensor, requests: Requests, future_indices: Tensor, positions: Tensor, k: int,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    num_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, _GROUP_SIZE * _GROUPS_PER_BLOCK)
    group_max = logits.new_empty(num_rows, num_blocks, _GROUPS_PER_BLOCK, dtype=torch.float32)
    block_lse = group_max.new_empty(num_rows, num_blocks)
    top_tokens = group_max.new_empty(num_rows, k, dtype=torch.int32)
    top_scores = group_max.new_empty(num_rows, k)
    args = logits, requests, future_indices, positions, token_ids, group_max, block_lse
    options = pdl_options(logits.device) | {
        "LOGITS_STRIDE": logits.stride(0),
        "V": vocab_size,
        "K": k,
        "GROUP_SIZE": _GROUP_SIZE,
        "GROUPS_PER_BLOCK": _GROUPS_PER_BLOCK,
    }
    _gumbel_group_max_kernel[(num_blocks, num_rows)](*args, **options)
    min_blocks = triton.cdiv(_NUM_WARPS.value * k, _GROUPS_PER_BLOCK)  # Each warp needs k groups.
    _gumbel_topk_kernel[(num_rows,)](
        *args, top_tokens, top_scores, NUM_BLOCKS=num_blocks,
        PADDED_BLOCKS=triton.next_power_of_2(max(num_blocks, min_blocks)),
        num_warps=_NUM_WARPS.value, **options,
    )  # fmt: skip
    return top_tokens, top_scores


gumbel_topk = Operation(_launch, _reference)
