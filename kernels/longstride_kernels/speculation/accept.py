"""`accept` finds each tree's run, given the token that the target chose at every node.

    sampled         [L] the target's token after each node, or -1 if its logits allowed none
    accepted        receives the result
    paths           [B, MAX_RUN] receives the run's nodes, root first
    simulated_len   0, or for timing only: the tree's first nodes, this many, count as the path
    lossy_flags     [L] nonzero for drafts that count as right whatever their parent chose, or None

A draft is accepted if its parent is, and its token was sampled there. The run is the path to
the deepest accepted node plus the token sampled there, cut at a stop token or the length limit. If
the run reaches a sampled token of -1, the request fails and the round commits nothing for it.

The kernel is specialized on `simulated_len` and on whether there are `lossy_flags`, so ordinary
serving runs no code for either.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels import tables
from longstride_kernels.operation import Operation
from longstride_kernels.tables import Accepted, Entries, Requests, Trees, positive_counts

# A kernel can read a global only if it is a constexpr.
MAX_RUN = tl.constexpr(tables.MAX_RUN)
FINISH_STOP = tl.constexpr(tables.FINISH_STOP)
FINISH_LENGTH = tl.constexpr(tables.FINISH_LENGTH)
FINISH_ERROR = tl.constexpr(tables.FINISH_ERROR)


def _reference(
    requests: Requests, entries: Entries, trees: Trees, sampled: Tensor, accepted: Accepted,
    paths: Tensor, simulated_len: int = 0, lossy_flags: Tensor | None = None,
) -> None:  # fmt: skip
    for field in (accepted.num_committed, accepted.num_emitted, accepted.finish):
        field.zero_()
    accepted.num_drafts.copy_(trees.num_drafts)
    for entry, chunk_len in positive_counts(trees.chunk_lens):
        future_index = int(entries.future_indices[entry])
        logit_start, num_nodes = int(trees.logit_starts[entry]), int(trees.num_drafts[entry]) + 1
        choice = sampled[logit_start : logit_start + num_nodes].tolist()
        tokens, parents = trees.tokens[entry].tolist(), trees.parents[entry].tolist()
        path_to = {0: [0]}  # For each accepted node.
        for node in range(1, num_nodes):
            is_flagged = lossy_flags is not None and lossy_flags[logit_start + node]
            if parents[node] in path_to and (tokens[node] == choice[parents[node]] or is_flagged):
                path_to[node] = [*path_to[parents[node]], node]
        path = max(path_to.values(), key=len)
        if simulated_len:
            path = list(range(min(simulated_len, num_nodes)))

        num_tokens = int(requests.num_tokens[future_index])
        stop_tokens = requests.stop_tokens[future_index].tolist()
        run, finish = [], 0
        for token in [tokens[node] for node in path[1:]] + [choice[path[-1]]]:
            run.append(token)
            if token in stop_tokens:
                finish = tables.FINISH_STOP
            elif num_tokens + len(run) >= requests.max_lens[future_index]:
                finish = tables.FINISH_LENGTH
            if finish:
                break
        if run[-1] < 0:
            accepted.finish[entry] = tables.FINISH_ERROR
        elif trees.chunk_starts[entry] + chunk_len < num_tokens:  # The next token is already known.
            accepted.num_committed[entry] = chunk_len
        else:
            accepted.num_committed[entry] = chunk_len + len(run) - 1
            accepted.num_emitted[entry] = len(run)
            accepted.finish[entry] = finish
            accepted.tokens[entry, : len(run)] = torch.tensor(run)
            paths[entry, : len(run)] = torch.tensor(path[: len(run)])


@triton.jit
def _accept_kernel(
    requests, entries, trees, sampled_ptr, accepted, paths_ptr, lossy_flags_ptr,
    N: tl.constexpr, MAX_STOP_TOKENS: tl.constexpr, SIMULATED_LEN: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(0)
    chunk_len, num_drafts = tl.load(trees.chunk_lens + entry), tl.load(trees.num_drafts + entry)
    num_committed, num_emitted, finish = chunk_len * 0, chunk_len * 0, chunk_len * 0
    if chunk_len > 0:
        future_index = tl.load(entries.future_indices + entry)
        logit_start = tl.load(trees.logit_starts + entry)
        tree_choices_ptr = sampled_ptr + logit_start

        # Find the deepest node that has no mismatch on its path.
        nodes, steps = tl.arange(0, N), tl.arange(0, MAX_RUN)
        offsets = entry * N + nodes
        is_draft = (nodes > 0) & (nodes <= num_drafts)
        parents = tl.load(trees.parents + offsets, mask=is_draft, other=0)
        parent_choices = tl.load(tree_choices_ptr + parents)
        mismatch = tl.load(trees.tokens + offsets, mask=is_draft, other=0) != parent_choices
        if lossy_flags_ptr is not None:
            mismatch &= tl.load(lossy_flags_ptr + logit_start + nodes, mask=is_draft, other=0) == 0
        ancestry_ptrs = trees.ancestry + offsets[:, None] * N + nodes[None, :]
        on_path = tl.load(ancestry_ptrs, is_draft[:, None], other=0) > 0
        rejected = tl.max((on_path & mismatch[None, :]).to(tl.int32), 1) > 0
        depths = tl.load(trees.depths + offsets, mask=is_draft, other=0)
        depth, leaf = tl.max(tl.where(rejected, 0, depths), 0, return_indices=True)

        # List that path by depth, and the token that follows each of its nodes.
        distances = tl.load(trees.ancestry + (entry * N + leaf) * N + nodes, mask=is_draft, other=0)
        at_step = (distances > 0)[None, :]
        at_step &= depth + 1 - distances.to(tl.int32)[None, :] == steps[:, None]
        path = tl.sum(tl.where(at_step, nodes[None, :], 0), 1)
        if SIMULATED_LEN:
            depth = tl.minimum(SIMULATED_LEN - 1, num_drafts)
            leaf, path = depth, steps
        next_nodes = tl.gather(path, tl.minimum(steps + 1, MAX_RUN - 1), 0)
        run = tl.load(trees.tokens + entry * N + next_nodes, steps < depth, other=0)
        run = tl.where(steps < depth, run, tl.load(tree_choices_ptr + leaf))

        # Cut the run at the first token that finishes the request.
        num_tokens = tl.load(requests.num_tokens + future_index)
        stop_tokens_ptr = requests.stop_tokens + future_index * MAX_STOP_TOKENS
        stop_tokens = tl.load(stop_tokens_ptr + tl.arange(0, MAX_STOP_TOKENS))
        at_limit = num_tokens + steps + 1 >= tl.load(requests.max_lens + future_index)
        reasons = tl.where(at_limit, FINISH_LENGTH, 0)
        is_stop = tl.max((run[:, None] == stop_tokens[None, :]).to(tl.int32), 1) > 0
        reasons = tl.where(is_stop, FINISH_STOP, reasons)
        reasons = tl.where(run < 0, FINISH_ERROR, reasons)
        last_step = tl.min(tl.where(reasons > 0, tl.minimum(steps, depth), depth))
        reason = tl.sum(tl.where(steps == last_step, reasons, 0))
        if reason == FINISH_ERROR:
            finish = reason
        elif (
            tl.load(trees.chunk_starts + entry) + chunk_len < num_tokens
        ):  # The next token is known.
            num_committed = chunk_len
        else:
            num_committed, num_emitted, finish = chunk_len + last_step, last_step + 1, reason
            tl.store(accepted.tokens + entry * MAX_RUN + steps, run, steps <= last_step)
            tl.store(paths_ptr + entry * MAX_RUN + steps, path, steps <= last_step)
    tl.store(accepted.num_committed + entry, num_committed)
    tl.store(accepted.num_emitted + entry, num_emitted)
    tl.store(accepted.num_drafts + entry, num_drafts)
    tl.store(accepted.finish + entry, finish)


def _launch(
    requests: Requests, entries: Entries, trees: Trees, sampled: Tensor, accepted: Accepted,
    paths: Tensor, simulated_len: int = 0, lossy_flags: Tensor | None = None,
) -> None:  # fmt: skip
    num_entries, max_nodes = trees.tokens.shape
    _accept_kernel[(num_entries,)](
        requests, entries, trees, sampled, accepted, paths, lossy_flags,
        N=max_nodes, MAX_STOP_TOKENS=requests.stop_tokens.shape[1], SIMULATED_LEN=simulated_len,
    )  # fmt: skip


accept = Operation(_launch, _reference)
