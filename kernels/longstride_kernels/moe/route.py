"""`route` picks each token's `top_k` experts, and lists the tokens that each expert gets.

    router_logits   [T, num_experts] contiguous
    slot_mapping    [at least T] negative for a padding token, or None if there is no padding
    returns         `Routes`

Ties go to the lower expert, and NaN ranks last. A padding token goes to no expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options


class Routes(NamedTuple):
    """Which tokens go to which experts.

    A *pair* is a token with one of its experts. Its id is `token * top_k + rank`, where rank 0 is
    the token's best expert.
    """

    counts: Tensor  # [num_experts] the number of pairs that each expert gets
    pair_ids: Tensor  # [num_experts, T] their ids, ascending; undefined past the expert's count
    topk_weights: Tensor  # [T, top_k] float32; softmax over all experts; undefined for padding


def _reference(router_logits: Tensor, top_k: int, slot_mapping: Tensor | None) -> Routes:
    num_tokens, num_experts = router_logits.shape
    sort_keys = router_logits.where(~router_logits.isnan(), -torch.inf)
    topk_ids = sort_keys.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    topk_weights = router_logits.float().softmax(1).gather(1, topk_ids)
    no_pair = num_tokens * top_k  # Sorts after every pair's id.
    ids = torch.arange(no_pair, dtype=torch.int32, device=router_logits.device)
    pair_ids = ids.new_full([num_tokens, num_experts], no_pair)
    pair_ids.scatter_(1, topk_ids, ids.view(num_tokens, top_k))
    if slot_mapping is not None:
        pair_ids[slot_mapping[:num_tokens] < 0] = no_pair
    counts = (pair_ids < no_pair).sum(0).int()
    return Routes(counts, pair_ids.T.contiguous().sort().values, topk_weights)


@triton.jit(do_not_specialize=["num_tokens"])
def _moe_route_kernel(
    logits_ptr, slot_mapping_ptr, counts_ptr, pair_ids_ptr, topk_weights_ptr, num_tokens,
    NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program lists one expert's pairs.

    It finds the expert's rank for each token by counting the experts that beat it, so nothing is
    sorted or atomic.
    """
    pdl_launch_and_wait(USE_PDL)
    expert, offs_e = tl.program_id(0), tl.arange(0, BLOCK_E)[None, :]
    num_pairs = 0
    for start in range(0, num_tokens, BLOCK_M):
        offs_m = start + tl.arange(0, BLOCK_M)
        mask_m = offs_m < num_tokens
        logits_ptrs = logits_ptr + offs_m[:, None] * NUM_EXPERTS + offs_e
        mask = mask_m[:, None] & (offs_e < NUM_EXPERTS)
        logits = tl.load(logits_ptrs, mask=mask, other=-float("inf")).to(tl.float32)
        own_ptrs = logits_ptr + offs_m * NUM_EXPERTS + expert
        own_logits = tl.load(own_ptrs, mask=mask_m, other=0).to(tl.float32)
        if slot_mapping_ptr is not None:
            mask_m &= tl.load(slot_mapping_ptr + offs_m, mask=mask_m, other=-1) >= 0
        weights = 1 / tl.sum(tl.exp(logits - own_logits[:, None]), 1)
        keys = tl.where(logits == logits, logits, -float("inf"))
        own_keys = tl.where(own_logits == own_logits, own_logits, -float("inf"))[:, None]
        beats_expert = (keys > own_keys) | ((keys == own_keys) & (offs_e < expert))
        ranks = tl.sum(beats_expert.to(tl.int32), 1)
        routed = mask_m & (ranks < TOP_K)
        offsets = num_pairs + tl.cumsum(routed.to(tl.int32), 0) - 1
        tl.store(pair_ids_ptr + expert * num_tokens + offsets, offs_m * TOP_K + ranks, mask=routed)
        tl.store(topk_weights_ptr + offs_m * TOP_K + ranks, weights, mask=routed)
        num_pairs += tl.sum(routed.to(tl.int32))
    tl.store(counts_ptr + expert, num_pairs)


def _launch(router_logits: Tensor, top_k: int, slot_mapping: Tensor | None) -> Routes:
    num_tokens, num_experts = router_logits.shape
    routes = Routes(
        router_logits.new_empty(num_experts, dtype=torch.int32),
        router_logits.new_empty(num_experts, num_tokens, dtype=torch.int32),
        router_logits.new_empty(num_tokens, top_k, dtype=torch.float32),
    )
    block_e = max(triton.next_power_of_2(num_experts), 16)
    block_m, num_warps = (16, 4) if num_tokens <= 16 else (min(16384 // block_e, 128), 16)
    _moe_route_kernel[(num_experts,)](
        router_logits, slot_mapping, *routes, num_tokens,
        NUM_EXPERTS=num_experts, TOP_K=top_k, BLOCK_M=block_m, BLOCK_E=block_e,
        num_warps=num_warps, **pdl_options(router_logits.device),
    )  # fmt: skip
    return routes


route = Operation(_launch, _reference)
