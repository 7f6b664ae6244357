"""`route` picks each token's `top_k` experts, and lists the tokens that each expert gets.

    router_logits   [T, num_experts] contiguous
    slot_mapping    [at least T] negative for a padding token, or None if there is no padding
    shared_expert   adds one more expert after those, which every token gets
    returns         `Routes`

Ties go to the lower expert, and NaN ranks last. A padding token goes to no expert.

Each expert has a program that lists its pairs, so no atomics are needed. With few tokens that
program also ranks its expert, at a cost of T * num_experts ** 2 comparisons in all. With more, a
kernel before it picks each token's experts once.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options

_MAX_COMPARISONS = 2**22  # They take about as long as a second launch, by their instruction count.
_TAKEN = tl.constexpr(-(2**31))  # ranks below every logit's key


class Routes(NamedTuple):
    """Which tokens go to which experts.

    A *pair* is a token with one of its experts. Its id is `token * pairs_per_token + rank`, where
    rank 0 is the token's best expert, and rank top_k is the shared one.
    """

    counts: Tensor  # [num_experts + shared_expert] the number of pairs that each expert gets
    pair_ids: Tensor  # [num_experts + shared_expert, T] their ids, ascending; then undefined
    topk_weights: Tensor  # [T, top_k] float32; softmax over all experts; undefined for padding
    shared_expert: bool = False

    @property
    def num_pairs(self) -> int:
        """The number of ids, those of padding tokens included."""
        num_tokens, top_k = self.topk_weights.shape
        return num_tokens * (top_k + self.shared_expert)


def _reference(
    router_logits: Tensor, top_k: int, slot_mapping: Tensor | None, shared_expert: bool = False
) -> Routes:
    num_tokens, num_experts = router_logits.shape
    sort_keys = router_logits.where(~router_logits.isnan(), -torch.inf)
    topk_ids = sort_keys.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    topk_weights = router_logits.float().softmax(1).gather(1, topk_ids)
    if shared_expert:
        topk_ids = F.pad(topk_ids, (0, 1), value=num_experts)
    no_pair = topk_ids.numel()  # Sorts after every pair's id.
    ids = torch.arange(no_pair, dtype=torch.int32, device=router_logits.device)
    pair_ids = ids.new_full([num_tokens, num_experts + shared_expert], no_pair)
    pair_ids.scatter_(1, topk_ids, ids.view(topk_ids.shape))
    if slot_mapping is not None:
        pair_ids[slot_mapping[:num_tokens] < 0] = no_pair
    counts = (pair_ids < no_pair).sum(0).int()
    return Routes(counts, pair_ids.T.contiguous().sort().values, topk_weights, shared_expert)


@triton.jit
def _nan_last(logits):
    return tl.where(logits == logits, logits, -float("inf"))


@triton.jit
def _moe_topk_kernel(
    logits_ptr, topk_ids_ptr, topk_weights_ptr, NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program picks one token's experts, into `topk_ids` [T, BLOCK_K] padded with -1."""
    pdl_launch_and_wait(USE_PDL)
    token, offs_e, offs_k = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    logits_ptr += token * NUM_EXPERTS
    logits = tl.load(logits_ptr + offs_e, offs_e < NUM_EXPERTS, other=-float("inf")).to(tl.float32)
    # Integers in the order of the floats: a warp finds their maximum in one instruction.
    bits = _nan_last(logits).to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, _TAKEN - bits, bits)
    ids = tl.full([BLOCK_K], -1, tl.int32)
    for rank in range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), offs_e, BLOCK_E))
        keys = tl.where(offs_e == best, _TAKEN, keys)
        ids = tl.where(offs_k == rank, best, ids)
    tl.store(topk_ids_ptr + token * BLOCK_K + offs_k, ids)
    chosen, peak = tl.load(logits_ptr + ids, offs_k < TOP_K).to(tl.float32), tl.max(logits)
    weights = tl.exp(chosen - peak) / tl.sum(tl.exp(logits - peak))
    tl.store(topk_weights_ptr + token * TOP_K + offs_k, weights, offs_k < TOP_K)


@triton.jit
def _rank_by_counting(
    logits_ptr, topk_weights_ptr, expert, offs_m, mask_m,
    NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    """Return how many experts beat this one for each token. Store its weight where it is chosen."""
    offs_e = tl.arange(0, BLOCK_E)[None, :]
    logits_ptrs = logits_ptr + offs_m[:, None] * NUM_EXPERTS + offs_e
    mask = mask_m[:, None] & (offs_e < NUM_EXPERTS)
    logits = tl.load(logits_ptrs, mask=mask, other=-float("inf")).to(tl.float32)
    own_logits = tl.load(logits_ptr + offs_m * NUM_EXPERTS + expert, mask_m, other=0).to(tl.float32)
    weights = 1 / tl.sum(tl.exp(logits - own_logits[:, None]), 1)
    keys, own_keys = _nan_last(logits), _nan_last(own_logits)[:, None]
    beats_expert = (keys > own_keys) | ((keys == own_keys) & (offs_e < expert))
    ranks = tl.sum(beats_expert.to(tl.int32), 1)
    tl.store(topk_weights_ptr + offs_m * TOP_K + ranks, weights, mask_m & (ranks < TOP_K))
    return ranks


@triton.jit(do_not_specialize=["num_tokens"])
def _moe_route_kernel(
    logits_ptr, topk_ids_ptr, slot_mapping_ptr, counts_ptr, pair_ids_ptr, topk_weights_ptr,
    num_tokens, NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PAIRS_PER_TOKEN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program lists one expert's pairs, from `topk_ids` or else from the logits."""
    pdl_launch_and_wait(USE_PDL)
    expert, offs_k = tl.program_id(0), tl.arange(0, BLOCK_K)[None, :]
    is_shared = expert == NUM_EXPERTS
    num_pairs = 0
    for start in range(0, num_tokens, BLOCK_M):
        offs_m = start + tl.arange(0, BLOCK_M)
        in_range = offs_m < num_tokens
        mask_m = in_range
        if slot_mapping_ptr is not None:
            mask_m &= tl.load(slot_mapping_ptr + offs_m, mask=in_range, other=-1) >= 0
        if topk_ids_ptr is None:
            ranks = _rank_by_counting(
                logits_ptr, topk_weights_ptr, expert, offs_m, in_range & (expert < NUM_EXPERTS),
                NUM_EXPERTS, TOP_K, BLOCK_E,
            )  # fmt: skip
        else:
            ids = tl.load(topk_ids_ptr + offs_m[:, None] * BLOCK_K + offs_k, in_range[:, None])
            ranks = tl.min(tl.where(ids == expert, offs_k, TOP_K), 1)
        routed = mask_m & ((ranks < TOP_K) | is_shared)
        pair_ids = offs_m * PAIRS_PER_TOKEN + tl.where(is_shared, TOP_K, ranks)
        offsets = num_pairs + tl.cumsum(routed.to(tl.int32), 0) - 1
        tl.store(pair_ids_ptr + expert * num_tokens + offsets, pair_ids, mask=routed)
        num_pairs += tl.sum(routed.to(tl.int32))
    tl.store(counts_ptr + expert, num_pairs)


def _launch(
    router_logits: Tensor, top_k: int, slot_mapping: Tensor | None, shared_expert: bool = False
) -> Routes:
    num_tokens, num_experts = router_logits.shape
    counts = router_logits.new_empty(num_experts + shared_expert, dtype=torch.int32)
    pair_ids = counts.new_empty(len(counts), num_tokens)
    topk_weights = counts.new_empty(num_tokens, top_k, dtype=torch.float32)
    block_e, block_k = max(triton.next_power_of_2(num_experts), 16), triton.next_power_of_2(top_k)
    options = {"NUM_EXPERTS": num_experts, "TOP_K": top_k, "BLOCK_E": block_e, "BLOCK_K": block_k}
    options |= pdl_options(router_logits.device)
    topk_ids = None
    if num_tokens * num_experts**2 > _MAX_COMPARISONS:
        topk_ids = counts.new_empty(num_tokens, block_k, dtype=torch.int16)
        _moe_topk_kernel[(num_tokens,)](
            router_logits, topk_ids, topk_weights, num_warps=1, **options
        )
        block_m, num_warps = (256 if num_tokens <= 256 else 1024), 8
    elif num_tokens > 16:
        block_m, num_warps = min(16384 // block_e, 128), 16
    else:
        block_m, num_warps = (4 if num_tokens <= 4 else 16), 4
    _moe_route_kernel[(len(counts),)](
        router_logits, topk_ids, slot_mapping, counts, pair_ids, topk_weights, num_tokens,
        PAIRS_PER_TOKEN=top_k + shared_expert, BLOCK_M=block_m, num_warps=num_warps, **options,
    )  # fmt: skip
    return Routes(counts, pair_ids, topk_weights, shared_expert)


route = Operation(_launch, _reference)
