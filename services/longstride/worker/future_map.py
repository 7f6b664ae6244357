"""The FutureMap: each running request's state, kept on the device so that the host never waits.

The scheduler plans a round before it knows how many tokens the previous one accepted. So a plan
names a request only by its future index, which is its row in these tables. Kernels read the
request's tokens and length from that row, and advance them after every round. Each worker has its
own FutureMap, and loads the same plans into it.

Shapes: R rows of the FutureMap, B entries in a batch (padded), N nodes in a tree (padded).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from longstride.config import MAX_STOP_TOKENS
from longstride.layers.forward_batch import NARROW_NODES, ForwardMode
from longstride.v1.job_pb2 import Job, Replica
from longstride.v1.worker_pb2 import Admission, Entry, Plan
from longstride.worker.device import upload, zeros_int32
from longstride_kernels.tables import MAX_RUN, Entries, Requests

# A lower temperature counts as greedy. Dividing by it could overflow, and would change no choice
# except in a near-tie.
_MIN_TEMPERATURE = 1e-5


def entry_capacity(replica: Replica) -> int:
    """Return B, the padded size of every table that has one row for each entry of a plan."""
    return max(next_power_of_2(replica.max_running_requests), 16)


def node_capacity(replica: Replica) -> int:
    """Return N, the padded number of nodes in a tree, root included."""
    return max(next_power_of_2(replica.max_nodes), 16)


def position_capacity(replica: Replica) -> int:
    """Return the number of positions that a request can use.

    This exceeds the context length, because trees and draft blocks reach past its end.
    """
    return cdiv(replica.max_model_len + 2 * MAX_RUN, 16) * 16


@dataclass(frozen=True)
class Round:
    """What the host knows about a plan that has been loaded onto the device.

    The counts are upper bounds, used to choose CUDA graphs and to size copies. Only the device
    knows the true ones, since a request may have finished and a tree may be smaller than planned.
    """

    number: int
    entries: list[Entry]  # in batch order: entries with drafts come first
    batch_indices: list[int]  # for each entry in the plan's own order, its index in `entries`
    num_trees: int  # entries with drafts
    num_tokens: int  # T: tokens in the target's forward pass, both chunks and draft nodes
    num_nodes: int  # L: rows with logits, one for each entry's root and each draft node
    num_committed: int  # positions that can gain KV: the chunks, and the longest accepted paths
    mode: ForwardMode


class FutureMap:
    """Owns the device tables `requests` and `entries`, and writes each plan into them.

    `requests` has a row for each future index and lasts from round to round. `entries` is the
    current plan. Both are only ever updated in place, because CUDA graphs hold their addresses.
    """

    def __init__(self, replica: Replica, device: torch.device, num_token_sections: int = 1) -> None:
        """A request's row of tokens has `num_token_sections` sections, each one context long.

        The first holds the prompt and the output. Suffix matching keeps a request's predicted
        output in a second.
        """
        self.replica = replica
        # One extra row belongs to no request. The unused entries of a batch point to it.
        self.padding_index = replica.max_running_requests
        num_rows = cdiv(replica.max_running_requests + 1, 16) * 16
        num_positions = position_capacity(replica)

        # Per-request scalars are stacked, so that an admission uploads one column of each stack.
        self._int_fields = zeros_int32(device, 7, num_rows)  # [7, R]
        self._float_fields = torch.zeros(3, num_rows, device=device)  # [3, R]
        num_computed_tokens, num_tokens, finished, max_lens, top_k, seed_low, seed_high = (
            self._int_fields
        )
        temperature, top_p, min_p = self._float_fields
        tokens = zeros_int32(device, num_rows, num_token_sections * num_positions)
        page_table = zeros_int32(device, num_rows, cdiv(num_positions, replica.page_size))
        stop_tokens = zeros_int32(device, num_rows, MAX_STOP_TOKENS)
        self.requests = Requests(
            tokens, page_table, stop_tokens,
            num_computed_tokens, num_tokens, finished, max_lens, top_k, seed_low, seed_high,
            temperature, top_p, min_p,
            tokens.stride(0), page_table.stride(0), replica.page_size,
        )  # fmt: skip

        # The whole plan is one buffer, so that a round uploads it in one copy.
        self._plan_buffer = zeros_int32(device, 6, entry_capacity(replica))  # [6, B]
        future_indices, chunk_lens, max_drafts, scalars = self._plan_buffer[:4]
        self.snapshot_positions, self.snapshots = self._plan_buffer[4:]  # as in `Batch`
        future_indices.fill_(self.padding_index)
        # Triton prefers pointers that are 16 bytes apart, hence the second scalar's index.
        round_number, min_score = scalars[:1], scalars[4:5].view(torch.float32)
        self.entries = Entries(future_indices, chunk_lens, max_drafts, round_number, min_score)

        self.jobs: dict[int, Job] = {}  # the job last admitted at each future index
        self._with_grammar: set[int] = set()  # the future indices of those that have a grammar
        self._num_pages = [0] * replica.max_running_requests  # filled so far in each page table

    def load(self, plan: Plan) -> Round:
        """Enqueue the copies that apply a plan: its admissions, its new pages and its entries."""
        for admission in plan.admissions:
            self._admit(admission)
        self._append_pages(
            [(admission.future_index, admission.cached_pages) for admission in plan.admissions]
            + [(entry.future_index, entry.new_pages) for entry in plan.entries]
        )
        # Entries with drafts go first, so that the drafter works on a prefix of the batch.
        planned = list(plan.entries)
        order = sorted(range(len(planned)), key=lambda index: not planned[index].max_drafts)
        entries = [planned[index] for index in order]

        table = np.zeros(self._plan_buffer.shape, np.int32)  # laid out like `_plan_buffer`
        table[0] = self.padding_index
        table[:3, : len(entries)].T[:] = [(e.future_index, e.chunk, e.max_drafts) for e in entries]
        table[3, 0] = plan.round % 2**31
        min_score = math.log(plan.min_probability) if plan.min_probability else -math.inf
        table[3].view(np.float32)[4] = min_score
        for index, entry in enumerate(entries if self.replica.snapshots else ()):
            table[4:, index] = entry.snapshot_position, self.snapshot_state(entry.snapshot)
        upload(table, self._plan_buffer)

        num_chunk_tokens, max_drafts = int(table[1].sum()), table[2]
        total_drafts = int(max_drafts.sum())
        max_accepted = int(max_drafts.clip(max=self.replica.max_run - 1).sum())
        return Round(
            plan.round,
            entries,
            batch_indices=np.argsort(order).tolist(),
            num_trees=int(np.count_nonzero(max_drafts)),
            num_tokens=num_chunk_tokens + total_drafts,
            num_nodes=len(entries) + total_drafts,
            num_committed=num_chunk_tokens + max_accepted,
            mode=self._forward_mode(entries, num_chunk_tokens, 1 + int(max_drafts.max())),
        )

    def snapshot_state(self, snapshot: int) -> int:
        """Return a snapshot's index among the recurrent states. The requests' own come first."""
        return self.replica.max_running_requests + snapshot

    def _forward_mode(
        self, entries: list[Entry], num_chunk_tokens: int, max_nodes: int
    ) -> ForwardMode:
        if num_chunk_tokens > len(entries):
            return ForwardMode.MIXED
        if max_nodes == 1 and self._with_grammar.isdisjoint(e.future_index for e in entries):
            return ForwardMode.DECODE
        return ForwardMode.VERIFY_NARROW if max_nodes <= NARROW_NODES else ForwardMode.VERIFY

    def _admit(self, admission: Admission) -> None:
        """Overwrite a row with a new request's tokens, limits and sampling parameters."""
        future_index, job, requests = admission.future_index, admission.job, self.requests
        self.jobs[future_index], self._num_pages[future_index] = job, 0
        self._with_grammar.discard(future_index)
        if job.grammar:
            self._with_grammar.add(future_index)
        tokens = np.array([*job.prompt, *admission.output], np.int32)
        upload(tokens, requests.tokens[future_index, : len(tokens)])
        stop_tokens = list(job.stop_token_ids)
        stop_tokens += [-1] * (MAX_STOP_TOKENS - len(stop_tokens))
        upload(stop_tokens, requests.stop_tokens[future_index])

        seq_len = len(admission.cached_pages) * self.replica.page_size  # the cached prefix has KV
        finished, max_len = 0, len(job.prompt) + job.max_tokens
        seed_low, seed_high = np.array([job.seed], np.uint64).view(np.int32).tolist()
        upload(
            [seq_len, len(tokens), finished, max_len, job.top_k, seed_low, seed_high],
            self._int_fields[:, future_index],
        )
        temperature = job.temperature if job.temperature >= _MIN_TEMPERATURE else 0
        upload([temperature, job.top_p, job.min_p], self._float_fields[:, future_index])

    def _append_pages(self, additions: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Append each (future index, page ids) to the page table, in one upload and one scatter."""
        offsets: list[int] = []  # into the flattened page table
        page_ids: list[int] = []
        for future_index, new_pages in additions:
            if new_pages:
                start = future_index * self.requests.page_stride + self._num_pages[future_index]
                offsets += range(start, start + len(new_pages))
                page_ids += new_pages
                self._num_pages[future_index] += len(new_pages)
        if offsets:
            page_table = self.requests.page_table
            buffer = page_table.new_empty(2, len(offsets))
            device_offsets, device_page_ids = upload(np.array([offsets, page_ids]), buffer)
            page_table.view(-1)[device_offsets] = device_page_ids
