"""Computes the log-probabilities of emitted tokens and prompt tokens, from the raw logits.

Shapes: B entries in a batch (padded), T tokens in a pass, L rows with logits, V vocabulary, and K
for MAX_LOGPROBS rounded up to a power of two.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from longstride.config import MAX_LOGPROBS
from longstride.v1.job_pb2 import Run, Score
from longstride.v1.worker_pb2 import Admission
from longstride.worker.device import download, upload
from longstride.worker.future_map import FutureMap, Round
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.tables import MAX_RUN, Accepted, Batch, Trees


@dataclass(frozen=True)
class PendingLogprobs:
    """Rows of log-probabilities that are being copied to the host, one row for each token."""

    # In the order of the rows: (entry, its number of rows, the number of top tokens that it wants).
    spans: list[tuple[int, int, int]]
    is_prompt: bool
    # The tokens' logprobs [rows], the top tokens [rows, K], and those tokens' logprobs [rows, K].
    tables: tuple[Tensor, ...]

    def add_to(self, runs: list[Run]) -> None:
        """Append the rows to their entries' runs. The copies must have finished."""
        start = 0
        for entry, num_rows, num_top in self.spans:
            run = runs[entry]
            used = slice(start, start + (num_rows if self.is_prompt else len(run.token_ids)))
            logprobs, top_tokens, top_logprobs = (table[used].tolist() for table in self.tables)
            (run.prompt_scores if self.is_prompt else run.scores).extend(
                Score(logprob=logprob, top_token_ids=ids[:num_top], top_logprobs=values[:num_top])
                for logprob, ids, values in zip(logprobs, top_tokens, top_logprobs, strict=True)
            )
            start += num_rows


class LogprobsComputer:
    """Enqueues the log-probabilities that a round's requests ask for, outside the CUDA graphs."""

    def __init__(self, future_map: FutureMap, trees: Trees, batch: Batch, paths: Tensor) -> None:
        """The arguments are the target's buffers. `paths` [B, MAX_RUN] holds the accepted nodes."""
        self._future_map, self._trees, self._batch, self._paths = future_map, trees, batch, paths
        # [L]
        self._padding_indices = torch.full_like(trees.node_future_indices, future_map.padding_index)
        # By future index, for each request that wants logprobs: how many top tokens it wants.
        self.num_top_logprobs: dict[int, int] = {}
        # By future index, while prompt logprobs remain to be sent: where the next chunk starts.
        self._prompt_positions: dict[int, int] = {}

    def admit(self, admission: Admission) -> None:
        """Forget the last request at this future index, and note what the new one asks for."""
        future_index, job = admission.future_index, admission.job
        self.num_top_logprobs.pop(future_index, None)
        self._prompt_positions.pop(future_index, None)
        if job.HasField("logprobs"):
            self.num_top_logprobs[future_index] = job.logprobs
        if job.HasField("prompt_logprobs"):
            num_cached = len(admission.cached_pages) * self._future_map.replica.page_size
            self._prompt_positions[future_index] = num_cached

    def compute_run_logprobs(
        self, round: Round, logits: Tensor, accepted: Accepted
    ) -> PendingLogprobs:
        """Enqueue the logprobs of the round's emitted tokens, given its raw `logits` [L, V].

        The host does not know a run's length yet, so this covers the longest possible run. The rows
        past its real end are dropped on the host.
        """
        spans = [
            (index, min(entry.max_drafts + 1, MAX_RUN), self.num_top_logprobs[entry.future_index])
            for index, entry in enumerate(round.entries)
            if entry.future_index in self.num_top_logprobs
        ]
        # These index a flattened [B, MAX_RUN] table, such as the paths or the emitted tokens.
        flat = [index * MAX_RUN + step for index, num_rows, _ in spans for step in range(num_rows)]
        offsets = upload(flat, self._paths.new_empty(len(flat)))
        rows = self._trees.logit_starts[offsets // MAX_RUN] + self._paths.view(-1)[offsets]
        path_logits = logits.index_select(0, rows.clamp(max=len(logits) - 1))
        tables = self.compute_logprobs(path_logits, accepted.tokens.view(-1)[offsets])
        return PendingLogprobs(spans, is_prompt=False, tables=tables)

    def compute_prompt_logprobs(
        self, round: Round, hidden_states: Tensor, compute_logits: Callable[[Tensor], Tensor]
    ) -> Iterator[PendingLogprobs]:
        """Enqueue the logprobs of the round's prompt chunks, given `hidden_states` [T, hidden].

        `compute_logits` maps [rows, hidden] to [rows, V], for at most `max_logit_rows` rows.
        """
        max_rows = self._future_map.replica.max_logit_rows
        for index, entry in enumerate(round.entries if self._prompt_positions else ()):
            if (start := self._prompt_positions.pop(entry.future_index, None)) is None:
                continue
            job = self._future_map.jobs[entry.future_index]
            if start + entry.chunk + 1 < len(job.prompt):
                self._prompt_positions[entry.future_index] = start + entry.chunk
            # The logits at each position predict the prompt's next token.
            next_tokens = job.prompt[start + 1 : start + 1 + entry.chunk]
            for first in range(0, len(next_tokens), max_rows):
                part = next_tokens[first : first + max_rows]
                table = np.array([range(first, first + len(part)), part])
                offsets, tokens = upload(table, self._paths.new_empty(table.shape))
                rows = self._batch.query_starts[index] + offsets
                logits = compute_logits(hidden_states.index_select(0, rows))
                spans = [(index, len(part), job.prompt_logprobs)]
                yield PendingLogprobs(
                    spans, is_prompt=True, tables=self.compute_logprobs(logits, tokens)
                )

    def compute_logprobs(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        """Enqueue the logprobs of `tokens` [rows] under `logits` [rows, V], and copies to the host.

        Return the tokens' logprobs [rows], the top tokens [rows, K] and their logprobs [rows, K].
        """
        # The FutureMap's padding row is greedy, so `gumbel_topk` adds no noise, ignores the
        # positions, and returns the plain log-softmax.
        padding, requests = self._padding_indices, self._future_map.requests
        top_tokens, top_logprobs = gumbel_topk(
            logits, requests, padding, padding, next_power_of_2(MAX_LOGPROBS)
        )
        # Two tokens' logprobs differ as their logits do, which saves a second softmax.
        pair = logits.gather(1, torch.stack([tokens, top_tokens[:, 0]], 1).clamp(min=0).long())
        logprobs = pair[:, 0] - pair[:, 1] + top_logprobs[:, 0]
        return download(logprobs), download(top_tokens), download(top_logprobs)
