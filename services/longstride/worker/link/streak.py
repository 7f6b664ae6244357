"""Streaks: consecutive plain rounds of the same requests cross the link as a single round.

A plain round decodes one token for each request, with no drafts. While drafting does not pay, a
streak keeps the drafter out of the way: the workers do not synchronize, and the drafter runs no
pass. When the streak ends, the drafter extends its KV over all of it at once, as if it were one
round with long runs.

Both workers apply the same rule to the same plans, so they agree on streaks without a message. Any
other plan ends a streak first, so no future index is reused before the drafter catches up. Nor is
any page that it still reads: caches.py adds a streak's length to each sliding window.

Shapes: B entries in a batch (padded).
"""

import numpy as np
import torch
from torch import Tensor

from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Entry, Plan
from longstride.worker.device import upload
from longstride.worker.future_map import FutureMap
from longstride.worker.link.exchange import Exchange
from longstride_kernels.speculation.gather_hidden import gather_hidden
from longstride_kernels.tables import MAX_RUN, Batch, Trees


def can_join_streak(plan: Plan) -> bool:
    """Return whether a plan admits nothing, and runs one token with no drafts for each entry."""
    return not plan.admissions and all(e.chunk == 1 and not e.max_drafts for e in plan.entries)


class Streak:
    """The plans of the streak in progress. Each worker keeps its own copy."""

    def __init__(self, first: Plan, replica: Replica) -> None:
        self.num_rounds = 1
        # The whole streak must fit in the exchange, and in one pass of the drafter.
        self.max_rounds = min(MAX_RUN, replica.max_batch_tokens // len(first.entries))
        self._future_indices = [entry.future_index for entry in first.entries]
        self._new_pages: list[list[int]] = [[] for _ in self._future_indices]
        self._link_id, self._last_round = first.link_id, first.round

    def try_append(self, plan: Plan) -> bool:
        """Add `plan` if it continues the streak. False means that the streak is over."""
        if self.num_rounds == self.max_rounds or plan.link_id != self._link_id:
            return False
        if (
            not can_join_streak(plan)
            or [e.future_index for e in plan.entries] != self._future_indices
        ):
            return False
        self.num_rounds, self._last_round = self.num_rounds + 1, plan.round
        for pages, entry in zip(self._new_pages, plan.entries, strict=True):
            pages += entry.new_pages
        return True

    def merged_plan(self) -> Plan:
        """Return one plan that covers every round of the streak, for the drafter to load.

        The first round's new pages are left out, because the drafter has loaded that plan already.
        """
        entries = [
            Entry(future_index=future_index, chunk=self.num_rounds, new_pages=pages)
            for future_index, pages in zip(self._future_indices, self._new_pages, strict=True)
        ]
        return Plan(round=self._last_round, entries=entries, link_id=self._link_id)


class StreakBuffer:
    """Collects what the target commits during a streak, and writes it to the exchange at the end.

    Whenever a method is called, the plan that is loaded in the FutureMap must be of that streak.
    """

    def __init__(
        self,
        future_map: FutureMap,
        exchange: Exchange,
        batch: Batch,
        trees: Trees,
        paths: Tensor,
        aux_hidden: Tensor,
    ) -> None:
        """The arguments are the target's own buffers, which every round overwrites.

        `paths` [B, MAX_RUN] holds the accepted nodes. `aux_hidden` [max_batch_tokens,
        num_aux_layers * hidden] holds the hidden states of the latest forward pass.
        """
        self._requests, self._future_indices = (
            future_map.requests,
            future_map.entries.future_indices,
        )
        self._exchange, self._batch, self._trees, self._paths = exchange, batch, trees, paths
        self._aux_hidden, self._has_aux_layers = aux_hidden, aux_hidden.shape[1] > 0
        self._saved_hidden = torch.zeros_like(aux_hidden)
        self._entry_range, self._step_range = (  # [B] and [MAX_RUN]
            torch.arange(size, dtype=torch.int32, device=aux_hidden.device)
            for size in (len(self._future_indices), MAX_RUN)
        )

    def start(self, num_entries: int, max_rounds: int) -> None:
        """Note each request's lengths. Call this before the streak's first round runs."""
        self._start_seq_lens = self._requests.num_computed_tokens[self._future_indices]  # [B]
        self._start_num_tokens = self._requests.num_tokens[self._future_indices]  # [B]
        rows = self._saved_hidden[: num_entries * max_rounds]
        # [num_entries, max_rounds, num_aux_layers * hidden]
        self._saved_by_entry = rows.unflatten(0, (num_entries, max_rounds))
        # For each entry, the rounds in which it committed nothing for lack of a grammar mask.
        self._num_deferrals = np.zeros(num_entries, np.int32)

    def save_round(self, step: int, deferred_entries: list[int]) -> None:
        """Save the hidden states of the streak's round number `step`, which was just enqueued.

        `deferred_entries` committed nothing in that round, so the next one overwrites their rows.
        """
        if not self._has_aux_layers:
            return
        num_entries = len(self._saved_by_entry)
        hidden = self._aux_hidden.index_select(0, self._batch.query_starts[:num_entries])
        if self._num_deferrals.any():
            steps = upload(step - self._num_deferrals, self._future_indices.new_empty(num_entries))
            self._saved_by_entry[self._entry_range[:num_entries], steps] = hidden
        else:
            self._saved_by_entry[:, step] = hidden
        if deferred_entries:
            self._num_deferrals[deferred_entries] += 1

    def flush(self) -> None:
        """Write the streak's tokens and hidden states to the exchange, as one run an entry."""
        requests, indices, accepted = self._requests, self._future_indices, self._exchange.accepted
        accepted.num_committed.copy_(requests.num_computed_tokens[indices] - self._start_seq_lens)
        accepted.num_emitted.copy_(requests.num_tokens[indices] - self._start_num_tokens)
        accepted.finish.copy_(requests.finished[indices])
        positions = self._start_num_tokens[:, None] + self._step_range  # [B, MAX_RUN]
        accepted.tokens.copy_(requests.tokens[indices[:, None], positions])
        if self._has_aux_layers:
            # An entry's committed rows have no gaps, since one that finishes commits nothing more.
            # So they can be gathered as if they were a prompt chunk.
            max_rounds = self._saved_by_entry.shape[1]
            batch = self._batch._replace(query_starts=self._entry_range * max_rounds)
            trees = self._trees._replace(chunk_lens=accepted.num_committed)
            gather_hidden(
                self._saved_hidden, batch, trees, accepted, self._paths, self._exchange.aux_hidden
            )
