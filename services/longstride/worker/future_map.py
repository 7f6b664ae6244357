"""Keeps the device's table of requests, and loads each plan into it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from longstride.config import MAX_STOP_TOKENS
from longstride.v1.job_pb2 import Job, Replica
from longstride.v1.worker_pb2 import Admission, Entry, Plan
from longstride.worker.device import ints, upload
from longstride_kernels.tables import MAX_RUN, Entries, Requests

_GREEDY_BELOW = 1e-5  # dividing by less could overflow, and changes no choice but a near-tie


def entry_capacity(replica: Replica) -> int:
    return max(next_power_of_2(replica.max_running_requests), 16)


def node_capacity(replica: Replica) -> int:
    return max(next_power_of_2(replica.max_nodes), 16)


def position_capacity(replica: Replica) -> int:
    """Trees and draft blocks reach past the context."""
    return cdiv(replica.max_model_len + 2 * MAX_RUN, 16) * 16


@dataclass(frozen=True)
class Round:
    """A loaded plan. Its sizes are upper bounds; the true ones are known only on the device."""

    number: int
    entries: list[Entry]  # in the device's order: those with drafts come first
    places: list[int]  # for each of the plan's entries, its index in `entries`
    num_trees: int  # entries with drafts
    num_tokens: int
    num_nodes: int  # rows with logits
    num_committed: int  # positions that can gain KV


class FutureMap:
    def __init__(self, replica: Replica, device: torch.device, token_sections: int = 1) -> None:
        """Each request's row of tokens has room for `token_sections` contexts."""
        self.replica = replica
        self.spare = replica.max_running_requests
        slots, width = cdiv(self.spare + 1, 16) * 16, position_capacity(replica)
        self._integers = ints(device, 7, slots)
        self._floats = torch.zeros(3, slots, device=device)
        tokens = ints(device, slots, token_sections * width)
        pages = ints(device, slots, cdiv(width, replica.page_size))
        length, known, finished, limit, top_k, seed_low, seed_high = self._integers
        temperature, top_p, min_p = self._floats
        self.requests = Requests(
            tokens, pages, ints(device, slots, MAX_STOP_TOKENS),
            length, known, finished, limit, top_k, seed_low, seed_high, temperature, top_p, min_p,
            tokens.stride(0), pages.stride(0), replica.page_size,
        )  # fmt: skip
        self._plan = ints(device, 4, entry_capacity(replica))
        self._plan[0] = self.spare
        slots_row, chunks, drafts, header = self._plan
        self.entries = Entries(
            slots_row, chunks, drafts, header[:1], header[4:5].view(torch.float32)
        )
        self.jobs: dict[int, Job] = {}
        self._page_counts = [0] * self.spare

    def load(self, plan: Plan) -> Round:
        """Enqueue the plan's changes to the tables."""
        for admission in plan.admissions:
            self._admit(admission)
        self._append_pages(
            [(admission.future_index, admission.cached_pages) for admission in plan.admissions]
            + [(entry.future_index, entry.new_pages) for entry in plan.entries]
        )
        given = list(plan.entries)
        order = sorted(range(len(given)), key=lambda index: not given[index].drafts)
        entries = [given[index] for index in order]
        table = np.zeros(self._plan.shape, np.int32)
        table[0] = self.spare
        table[:3, : len(entries)].T[:] = [(e.future_index, e.chunk, e.drafts) for e in entries]
        table[3, 0] = plan.round % 2**31
        least = plan.min_probability
        table[3].view(np.float32)[4] = math.log(least) if least else -math.inf
        upload(table, self._plan)

        chunks, drafts = int(table[1].sum()), table[2]
        return Round(
            plan.round,
            entries,
            places=np.argsort(order).tolist(),
            num_trees=int(np.count_nonzero(drafts)),
            num_tokens=chunks + int(drafts.sum()),
            num_nodes=len(entries) + int(drafts.sum()),
            num_committed=chunks + int(drafts.clip(max=self.replica.max_run - 1).sum()),
        )

    def _admit(self, admission: Admission) -> None:
        slot, job, requests = admission.future_index, admission.job, self.requests
        self.jobs[slot], self._page_counts[slot] = job, 0
        tokens = np.array([*job.prompt, *admission.output], np.int32)
        upload(tokens, requests.tokens[slot, : len(tokens)])
        stops = list(job.stop_token_ids)
        upload(stops + [-1] * (MAX_STOP_TOKENS - len(stops)), requests.stop_tokens[slot])
        cached = len(admission.cached_pages) * self.replica.page_size
        limit = len(job.prompt) + job.max_tokens
        seed = np.array([job.seed], np.uint64).view(np.int32).tolist()
        upload([cached, len(tokens), 0, limit, job.top_k, *seed], self._integers[:, slot])
        temperature = job.temperature if job.temperature >= _GREEDY_BELOW else 0
        upload([temperature, job.top_p, job.min_p], self._floats[:, slot])

    def _append_pages(self, additions: Sequence[tuple[int, Sequence[int]]]) -> None:
        cells: list[int] = []
        pages: list[int] = []
        for slot, new in additions:
            if new:
                first = slot * self.requests.page_stride + self._page_counts[slot]
                cells += range(first, first + len(new))
                pages += new
                self._page_counts[slot] += len(new)
        if cells:
            table = self.requests.page_table
            where, what = upload(np.array([cells, pages]), table.new_empty(2, len(cells)))
            table.view(-1)[where] = what
