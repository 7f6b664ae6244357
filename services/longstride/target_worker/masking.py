"""Applies grammars in a round. The host computes the masks while the forward pass runs."""

import numpy as np
from torch import Tensor

from longstride.target_worker.grammar import Compiler, Follower
from longstride.v1.worker_pb2 import Admission
from longstride.worker.device import Milestone, download, upload
from longstride.worker.exchange import view_runs
from longstride.worker.future_map import Round
from longstride_kernels.forbid import forbid
from longstride_kernels.tables import Trees


class Masking:
    """In a round where `begin` returns True, call `apply` and then `end`."""

    def __init__(self, compiler: Compiler, trees: Trees) -> None:
        self.compiler, self._trees = compiler, trees
        self._followers: dict[int, Follower] = {}  # by future index
        self._active: dict[int, Follower] = {}  # by entry
        self._unread: tuple[dict[int, Follower], Tensor] | None = None

    def admit(self, admission: Admission) -> None:
        self._followers.pop(admission.future_index, None)
        if admission.job.grammar:
            follower = Follower(self.compiler, admission.job)
            follower.advance(list(admission.output))
            self._followers[admission.future_index] = follower

    def begin(self, round: Round) -> bool:
        """Start copying the trees, which have just been taken, to the host."""
        self._active = {
            index: follower
            for index, entry in enumerate(round.entries)
            if (follower := self._followers.get(entry.future_index))
        }
        if self._active:
            trees, count = self._trees, len(round.entries)
            tables = trees.starts, trees.chunks, trees.drafts, trees.tokens, trees.parents
            self._copies = [download(table[:count]) for table in tables]
            self._copied = Milestone(trees.chunks.device)
        return bool(self._active)

    def apply(self, logits: Tensor) -> None:
        self._copied.wait()
        if self._unread:  # Enqueued before the trees, so it has arrived too.
            followers, runs = self._unread[0], view_runs(self._unread[1])
            for index, follower in followers.items():
                follower.advance(runs.tokens[index, : runs.emitted[index]].tolist())
        starts, chunks, drafts, tokens, parents = (copy.tolist() for copy in self._copies)
        rows = [
            np.concatenate([np.array([index, node], np.uint32), mask]).view(np.int32)
            for index, follower in self._active.items()
            if starts[index] + chunks[index] == follower.known  # Only such a chunk emits.
            for node, mask in follower.masks(tokens[index][: drafts[index] + 1], parents[index])
        ]
        if rows:
            masks = self._trees.chunks.new_empty(len(rows), len(rows[0]))
            forbid(logits, self._trees, upload(np.stack(rows), masks))

    def end(self, results: Tensor) -> None:
        """The followers take in this round's runs when they are next needed."""
        self._unread = self._active, download(results)

    def warm_up(self, logits: Tensor) -> None:
        forbid(logits, self._trees, self._trees.chunks.new_zeros(1, 2 + -(-logits.shape[1] // 32)))
