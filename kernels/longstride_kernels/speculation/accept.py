"""Finds each tree's run, given the target's choice at every node.

A node is accepted if its parent is and its token is the parent's choice. The run is the path to the
deepest such node plus that node's own choice, cut at a stop token or the length limit. `paths`
[E, MAX_RUN] receives the path's nodes, root first. A choice of -1 fails the request, and the round
then commits nothing for it.

`passed`, if given, flags the rows of drafts that count as right whatever their parent chose.
`forced`, if not 0, simulates acceptance for timing: the first nodes are taken as the path.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels import tables
from longstride_kernels.operation import Operation
from longstride_kernels.tables import Accepted, Entries, Requests, Trees, active

MAX_RUN = tl.constexpr(tables.MAX_RUN)
STOP, LENGTH, FAILED = map(tl.constexpr, (tables.STOP, tables.LENGTH, tables.FAILED))


def _reference(
    requests: Requests, entries: Entries, trees: Trees, choices: Tensor, runs: Accepted, paths: Tensor,
    forced: int = 0, passed: Tensor | None = None,
) -> None:  # fmt: skip
    for column in (runs.num_committed, runs.num_emitted, runs.finish):
        column.zero_()
    runs.num_drafts.copy_(trees.num_drafts)
    for entry, chunk in active(trees.chunk_lens):
        slot, size = int(entries.future_indices[entry]), int(trees.num_drafts[entry]) + 1
        choice = choices[trees.first_nodes[entry] :][:size].tolist()
        tokens, parents = trees.tokens[entry].tolist(), trees.parents[entry].tolist()
        accepted = {0: [0]}
        for node in range(1, size):
            lenient = passed is not None and passed[trees.first_nodes[entry] + node]
            if parents[node] in accepted and (tokens[node] == choice[parents[node]] or lenient):
                accepted[node] = [*accepted[parents[node]], node]
        path = list(range(min(forced, size))) if forced else max(accepted.values(), key=len)

        known, stops = int(requests.num_tokens[slot]), requests.stop_tokens[slot].tolist()
        run, finish = [], 0
        for token in [tokens[node] for node in path[1:]] + [choice[path[-1]]]:
            run.append(token)
            full = known + len(run) >= requests.max_lens[slot]
            finish = tables.STOP if token in stops else tables.LENGTH if full else 0
            if finish:
                break
        if run[-1] < 0:
            runs.finish[entry] = tables.FAILED
        elif trees.starts[entry] + chunk < known:
            runs.num_committed[entry] = chunk
        else:
            runs.num_committed[entry], runs.num_emitted[entry] = chunk + len(run) - 1, len(run)
            runs.finish[entry] = finish
            runs.tokens[entry, : len(run)] = torch.tensor(run)
            paths[entry, : len(run)] = torch.tensor(path[: len(run)])


@triton.jit(do_not_specialize=["forced"])
def _accept(
    requests, entries, trees, choices, runs, paths, forced, passed,
    NODES: tl.constexpr, STOPS: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(0)
    chunk, drafts = tl.load(trees.chunk_lens + entry), tl.load(trees.num_drafts + entry)
    committed, emitted, finish = chunk * 0, chunk * 0, chunk * 0
    if chunk > 0:
        slot = tl.load(entries.future_indices + entry)
        first = tl.load(trees.first_nodes + entry)
        choice = choices + first
        node, step = tl.arange(0, NODES), tl.arange(0, MAX_RUN)
        cell = entry * NODES + node
        drafted = (node > 0) & (node <= drafts)
        wanted = tl.load(choice + tl.load(trees.parents + cell, drafted, other=0))
        wrong = tl.load(trees.tokens + cell, drafted, other=0) != wanted
        if passed is not None:
            wrong &= tl.load(passed + first + node, drafted, other=0) == 0
        ancestry = trees.ancestry + cell[:, None] * NODES + node[None, :]
        lineage = tl.load(ancestry, drafted[:, None], other=0) > 0
        spoilt = tl.max((lineage & wrong[None, :]).to(tl.int32), 1) > 0
        depths = tl.load(trees.depths + cell, drafted, other=0)
        depth, leaf = tl.max(tl.where(spoilt, 0, depths), 0, return_indices=True)

        climb = tl.load(trees.ancestry + (entry * NODES + leaf) * NODES + node, drafted, other=0)
        here = (climb > 0)[None, :] & (depth + 1 - climb.to(tl.int32)[None, :] == step[:, None])
        path = tl.sum(tl.where(here, node[None, :], 0), 1)
        if forced > 0:
            depth = tl.minimum(forced - 1, drafts)
            leaf, path = depth, step
        following = tl.gather(path, tl.minimum(step + 1, MAX_RUN - 1), 0)
        run = tl.load(trees.tokens + entry * NODES + following, step < depth, other=0)
        run = tl.where(step < depth, run, tl.load(choice + leaf))

        known = tl.load(requests.num_tokens + slot)
        stops = tl.load(requests.stop_tokens + slot * STOPS + tl.arange(0, STOPS))
        reasons = tl.where(known + step + 1 >= tl.load(requests.max_lens + slot), LENGTH, 0)
        reasons = tl.where(
            tl.max((run[:, None] == stops[None, :]).to(tl.int32), 1) > 0, STOP, reasons
        )
        reasons = tl.where(run < 0, FAILED, reasons)
        last = tl.min(tl.where(reasons > 0, tl.minimum(step, depth), depth))
        reason = tl.sum(tl.where(step == last, reasons, 0))
        if reason == FAILED:
            finish = reason
        elif tl.load(trees.starts + entry) + chunk < known:
            committed = chunk
        else:
            committed, emitted, finish = chunk + last, last + 1, reason
            tl.store(runs.tokens + entry * MAX_RUN + step, run, step <= last)
            tl.store(paths + entry * MAX_RUN + step, path, step <= last)
    tl.store(runs.num_committed + entry, committed)
    tl.store(runs.num_emitted + entry, emitted)
    tl.store(runs.num_drafts + entry, drafts)
    tl.store(runs.finish + entry, finish)


def _launch(
    requests: Requests, entries: Entries, trees: Trees, choices: Tensor, runs: Accepted, paths: Tensor,
    forced: int = 0, passed: Tensor | None = None,
) -> None:  # fmt: skip
    count, nodes = trees.tokens.shape
    stops = requests.stop_tokens.shape[1]
    _accept[(count,)](requests, entries, trees, choices, runs, paths, forced, passed, nodes, stops)


accept = Operation(_launch, _reference)
