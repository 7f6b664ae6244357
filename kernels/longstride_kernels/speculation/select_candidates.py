"""`select_candidates` writes DFlash2's lattice: each depth's candidates, scored for each parent.

    roots       [num_trees] each root's token
    tokens      [num_trees * depth, BRANCHES] each depth's likeliest tokens, from `gumbel_topk`
    scores      their log-probabilities under the sampling noise, in the same shape
    projected   [num_trees, depth, rank] the states that gave the logits, or a `SplitK` of that
    top_k       how many of a depth's tokens are candidates

State 0 follows the root. State `1 + level * top_k + i` follows candidate i of a level, counted from
0, and lists the next level's. After token p, candidate c has the logit
`scores[c] + sum(predecessors[p] * projected * successors[c])`.

A selector is trained only to rank candidates against each other, so `rescore` shares out the
probability that they had together. The rest stays with the tokens outside them, and trees do not
grow deep where the drafter is unsure. A state whose logits hold NaN or +inf has no branches.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.elementwise.combine import (
    GemmOutput,
    load_split_k,
    reduce_split_k,
    unpack_split_k,
)
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options
from longstride_kernels.tables import Lattice, descending_ranks


class Codebooks(NamedTuple):
    predecessors: Tensor  # [V, rank]
    successors: Tensor  # [V, rank]


def rescore(
    parents: Tensor, tokens: Tensor, scores: Tensor, projected: Tensor, codebooks: Codebooks
) -> Tensor:
    """Return the float32 log-probabilities of `tokens` [..., k] after `parents` [...].

    `scores` [..., k] are theirs without a parent, and `projected` is [..., rank].
    """
    contexts = F.embedding(parents, codebooks.predecessors) * projected
    corrections = (F.embedding(tokens, codebooks.successors) * contexts[..., None, :]).sum(-1)
    scores = scores.float()
    return (scores + corrections).log_softmax(-1) + scores.logsumexp(-1, keepdim=True)


def _reference(
    lattice: Lattice, roots: Tensor, tokens: Tensor, scores: Tensor, projected: GemmOutput,
    codebooks: Codebooks, top_k: int,
) -> None:  # fmt: skip
    num_trees, _, num_branches = lattice.tokens.shape
    tokens, scores = (table.view(num_trees, -1, num_branches) for table in (tokens, scores))
    depth, branches = tokens.shape[1], torch.arange(num_branches)
    parents = torch.cat([roots[:, None], tokens[:, :-1, :top_k].flatten(1)], 1)
    levels = (torch.arange(parents.shape[1]) + top_k - 1) // top_k
    tokens, scores = tokens[:, levels], scores[:, levels].where(branches < top_k, -torch.inf)
    projected = reduce_split_k(projected)[:, levels].float()
    scores = rescore(parents.clamp(min=0), tokens.clamp(min=0), scores, projected, codebooks)
    is_valid = (parents >= 0)[:, :, None] & scores.isfinite()
    successors = (1 + levels[:, None] * top_k + branches).where(levels[:, None] < depth - 1, -1)
    order = scores.where(is_valid, -torch.inf).argsort(descending=True, stable=True)
    for table, values, missing in zip(
        lattice, (tokens, scores, successors), (-1, -torch.inf, -1), strict=True
    ):
        table[:, : len(levels)] = values.where(is_valid, missing).gather(2, order)


@triton.jit
def _logsumexp(x):
    most = tl.max(x)
    return most + tl.log(tl.sum(tl.exp(x - most)))


@triton.jit(do_not_specialize=["num_states", "depth"])
def _select_candidates_kernel(
    lattice, roots_ptr, tokens_ptr, scores_ptr, projected_ptr, codebooks, num_states, depth,
    TOP_K: tl.constexpr, BRANCHES: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    SPLIT_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program writes one state of one tree."""
    pdl_launch_and_wait(USE_PDL)
    state, tree = tl.program_id(0), tl.program_id(1)
    level = (state + TOP_K - 1) // TOP_K
    row, branches, cols = tree * depth + level, tl.arange(0, BRANCHES), tl.arange(0, PADDED_RANK)
    parent_ptr = tokens_ptr + (row - 1) * BRANCHES + (state + TOP_K - 1) % TOP_K
    parent = tl.load(parent_ptr, mask=state > 0, other=0)
    parent += tl.load(roots_ptr + tree, mask=state == 0, other=0)
    tokens = tl.load(tokens_ptr + row * BRANCHES + branches)
    scores = tl.load(scores_ptr + row * BRANCHES + branches, branches < TOP_K, other=-float("inf"))

    context_ptrs = codebooks.predecessors + tl.maximum(parent, 0).to(tl.int64) * RANK + cols
    context = tl.load(context_ptrs, mask=cols < RANK, other=0).to(tl.float32)
    code_ptrs = codebooks.successors + tl.maximum(tokens, 0).to(tl.int64)[:, None] * RANK + cols
    codes = tl.load(code_ptrs, mask=cols[None, :] < RANK, other=0).to(tl.float32)
    context *= load_split_k(projected_ptr, row, cols, cols < RANK, SPLIT_K, RANK)
    logits = scores + tl.sum(codes * context[None, :], 1)
    scores = logits - _logsumexp(logits) + _logsumexp(scores)

    is_valid = (parent >= 0) & (scores > -float("inf"))  # NaN has reached every score by now.
    scores = tl.where(is_valid, scores, -float("inf"))
    successors = tl.where(is_valid & (level < depth - 1), 1 + level * TOP_K + branches, -1)
    dst = (tree * num_states + state) * BRANCHES + descending_ranks(scores)
    tl.store(lattice.tokens + dst, tl.where(is_valid, tokens, -1))
    tl.store(lattice.scores + dst, scores)
    tl.store(lattice.successors + dst, successors)


def _launch(
    lattice: Lattice, roots: Tensor, tokens: Tensor, scores: Tensor, projected: GemmOutput,
    codebooks: Codebooks, top_k: int,
) -> None:  # fmt: skip
    num_trees, num_states, num_branches = lattice.tokens.shape
    values, split_k = unpack_split_k(projected)
    depth, rank = len(tokens) // num_trees, values.shape[-1]
    _select_candidates_kernel[(1 + (depth - 1) * top_k, num_trees)](
        lattice, roots, tokens, scores, values, codebooks, num_states, depth,
        TOP_K=top_k, BRANCHES=num_branches, RANK=rank, PADDED_RANK=triton.next_power_of_2(rank),
        SPLIT_K=split_k, num_warps=1 if rank <= 256 else 4, **pdl_options(values.device),
    )  # fmt: skip


select_candidates = Operation(_launch, _reference)
