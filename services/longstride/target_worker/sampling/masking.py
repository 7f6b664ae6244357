"""Applies grammar masks to the logits of a round.

The mask at a node depends on the tokens along its path, and grammars run on the CPU. So a round
with a grammar copies its trees to the host, and `mask_pool.py` computes the masks while the GPU
runs the forward pass. This is the only case in which the host waits inside a round.

The wait is short, so some masks may be missing. That costs speed, but never changes a token:

- A tree is cut before its first draft node that lacks a mask.
- A request that lacks its root's mask is deferred: it emits nothing, and a later round tries again.

Shapes: B entries in a batch (padded), L rows with logits, V vocabulary.
"""

import numpy as np
from torch import Tensor
from triton import cdiv

from longstride.target_worker.sampling.grammar import GrammarCompiler, Mask, mask_allows
from longstride.target_worker.sampling.mask_pool import (
    GrammarRequest,
    MaskBudget,
    MaskPool,
    TreeMasks,
)
from longstride.v1.worker_pb2 import Admission
from longstride.worker.device import StreamEvent, download, empty_pinned_like, upload
from longstride.worker.future_map import Round
from longstride.worker.link.exchange import view_accepted
from longstride_kernels.sampling.bitmask import apply_bitmask
from longstride_kernels.tables import Trees


class GrammarMasker:
    """Constrains each request that has a grammar. A round calls these methods, in this order:

    1. `start_round`, before the forward pass. If it returns False, the round skips the rest.
    2. `apply`, once the logits have been enqueued.
    3. `trim_trees`, before acceptance.
    4. `finish_round`, after acceptance.
    """

    def __init__(self, compiler: GrammarCompiler, trees: Trees) -> None:
        """`trees` are the target's device tables, which every round overwrites."""
        self.compiler, self._trees = compiler, trees
        self.budget = MaskBudget()
        self._pool = MaskPool(compiler, max_requests=len(trees.chunk_lens))
        self._requests: dict[int, GrammarRequest] = {}  # by future index
        # These three describe the latest round, by index in its batch.
        self._batch_requests: dict[int, GrammarRequest] = {}
        self.deferred_entries: list[int] = []  # those that emit nothing, for lack of a root mask
        self.errors: dict[int, str] = {}  # why an entry's grammar allows no token
        # The requests of the last round that had grammars, and the host's copy of its runs.
        self._previous_round: tuple[dict[int, GrammarRequest], Tensor] | None = None

    def warm_up(self, logits: Tensor) -> None:
        """Compile the masking kernel. This overwrites a row of `logits` [L, V]."""
        num_words = cdiv(logits.shape[1], 32)
        apply_bitmask(logits, self._trees, self._trees.chunk_lens.new_zeros(1, 2 + num_words))

    def admit(self, admission: Admission) -> None:
        """Forget the last request at this future index, and track the new one's grammar if any."""
        self._requests.pop(admission.future_index, None)
        if admission.job.grammar:
            self._requests[admission.future_index] = self._pool.new_request(admission)

    def start_round(self, round: Round) -> bool:
        """Return whether the round has grammars. If so, start copying its trees to the host."""
        self.deferred_entries, self.errors = [], {}
        self._batch_requests = {
            index: request
            for index, entry in enumerate(round.entries)
            if (request := self._requests.get(entry.future_index))
        }
        if self._batch_requests:
            trees, num_entries = self._trees, len(round.entries)
            tables = (
                trees.chunk_starts,
                trees.chunk_lens,
                trees.num_drafts,
                trees.tokens,
                trees.parents,
            )
            self._host_trees = [download(table[:num_entries]) for table in tables]
            self._trees_copied = StreamEvent(trees.chunk_lens.device)
            self._pool.prefetch(list(self._batch_requests.values()))
        return bool(self._batch_requests)

    def apply(self, logits: Tensor) -> None:
        """Compute the masks, and set the forbidden tokens of `logits` [L, V] to -inf in place."""
        self._trees_copied.wait()
        self._append_previous_runs()
        starts, chunk_lens, num_drafts, tokens, parents = (t.tolist() for t in self._host_trees)
        trees = [
            TreeMasks(request, i, tokens[i][: num_drafts[i] + 1], parents[i][: num_drafts[i] + 1])
            for i, request in self._batch_requests.items()
            # Only a chunk that reaches the request's last token emits one, and so needs masks.
            if starts[i] + chunk_lens[i] == request.state.num_tokens
        ]
        self._pool.compute(trees, self.budget, is_whole_batch=len(trees) == len(chunk_lens))

        node_masks: list[tuple[int, int, bytes]] = []  # (entry, node, mask)
        sizes = np.array([chunk_lens, num_drafts], np.int32)  # [2, num_entries], trimmed below
        for tree in trees:
            state = tree.request.state
            if not state.has_root_mask:
                # Without its last token the chunk emits nothing, and a later round runs that token.
                self.deferred_entries.append(tree.entry)
                sizes[:, tree.entry] = chunk_lens[tree.entry] - 1, 0
                continue
            if state.error:
                self.errors[tree.entry] = state.error
            # This is a snapshot, since a thread that ran out of time may still add draft masks.
            masks = {0: state.root_mask} | tree.draft_masks
            sizes[1, tree.entry] = _count_usable_nodes(tree, masks) - 1
            node_masks += [(tree.entry, node, mask) for node, mask in masks.items() if mask]
        self._trimmed_sizes = None if sizes.tolist() == [chunk_lens, num_drafts] else sizes
        if node_masks:
            apply_bitmask(logits, self._trees, self._upload_masks(node_masks))

    def trim_trees(self) -> None:
        """Shorten the device's chunks and trees, so that acceptance sees no node without a mask."""
        if self._trimmed_sizes is not None:
            chunk_lens, num_drafts = self._trimmed_sizes
            upload(chunk_lens, self._trees.chunk_lens[: len(chunk_lens)])
            upload(num_drafts, self._trees.num_drafts[: len(num_drafts)])

    def finish_round(self, accepted_buffer: Tensor) -> None:
        """Start copying the runs [4 + MAX_RUN, B] to the host, for the next round with grammars."""
        self._previous_round = self._batch_requests, download(accepted_buffer)

    def _append_previous_runs(self) -> None:
        """Give each grammar the tokens that its request emitted in the last round with grammars.

        Their copy was enqueued before that of this round's trees, so it has arrived too.
        """
        if self._previous_round:
            requests, accepted_buffer = self._previous_round
            accepted = view_accepted(accepted_buffer)
            for i, request in requests.items():
                request.state.append_output(accepted.tokens[i, : accepted.num_emitted[i]].tolist())

    def _upload_masks(self, node_masks: list[tuple[int, int, bytes]]) -> Tensor:
        """Return a device table [num_masks, 2 + ceil(V / 32)] of rows (entry, node, mask words).

        The table can take megabytes, so its rows are written straight to pinned memory.
        """
        num_words = len(self.compiler.empty_mask) // 4
        table = self._trees.chunk_lens.new_empty(len(node_masks), 2 + num_words)
        staging = empty_pinned_like(table)
        for row, (entry, node, mask) in zip(staging.numpy(), node_masks, strict=True):
            row[0], row[1], row[2:] = entry, node, np.frombuffer(mask, np.int32)
        return table.copy_(staging, non_blocking=True)


def _count_usable_nodes(tree: TreeMasks, masks: dict[int, Mask]) -> int:
    """Count the nodes before the first one that could be accepted but has no mask.

    A node that the grammar forbids is never accepted, so neither it nor its descendants need one.
    """
    for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
        if node not in masks and parent in masks and mask_allows(masks[parent], token):
            return node
    return len(tree.tokens)
