"""Log-probabilities of emitted tokens and prompt tokens, under the target's raw logits."""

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
class PendingScores:
    """Rows of scores on their way to the host."""

    spans: list[tuple[int, int, int]]  # (entry, rows, alternatives wanted), in the rows' order
    of_prompt: bool
    tables: tuple[Tensor, ...]  # the tokens' scores, the best tokens, and their scores

    def add_to(self, runs: list[Run]) -> None:
        first = 0
        for entry, rows, wanted in self.spans:
            run = runs[entry]
            used = slice(first, first + (rows if self.of_prompt else len(run.token_ids)))
            own, tokens, scores = (table[used].tolist() for table in self.tables)
            (run.prompt_scores if self.of_prompt else run.scores).extend(
                Score(logprob=logprob, top_token_ids=ids[:wanted], top_logprobs=best[:wanted])
                for logprob, ids, best in zip(own, tokens, scores, strict=True)
            )
            first += rows


class Scorer:
    def __init__(self, future_map: FutureMap, trees: Trees, batch: Batch, paths: Tensor) -> None:
        self._futures, self._trees, self._batch, self._paths = future_map, trees, batch, paths
        self._greedy = torch.full_like(trees.node_future_indices, future_map.spare)
        self.wanted: dict[int, int] = {}  # alternatives, by future index
        self._prefilled: dict[int, int] = {}  # positions run, while prompt scores are owed

    def admit(self, admission: Admission) -> None:
        slot, job = admission.future_index, admission.job
        self.wanted.pop(slot, None)
        self._prefilled.pop(slot, None)
        if job.HasField("logprobs"):
            self.wanted[slot] = job.logprobs
        if job.HasField("prompt_logprobs"):
            self._prefilled[slot] = len(admission.cached_pages) * self._futures.replica.page_size

    def score_runs(self, round: Round, logits: Tensor, runs: Accepted) -> PendingScores:
        """Scores as many steps as each run can have; the steps past its end are dropped later."""
        spans = [
            (index, min(entry.drafts + 1, MAX_RUN), self.wanted[entry.future_index])
            for index, entry in enumerate(round.entries)
            if entry.future_index in self.wanted
        ]
        cells = [index * MAX_RUN + step for index, rows, _ in spans for step in range(rows)]
        steps = upload(cells, self._paths.new_empty(len(cells)))
        rows = self._trees.first_nodes[steps // MAX_RUN] + self._paths.view(-1)[steps]
        chosen = logits.index_select(0, rows.clamp(max=len(logits) - 1))
        return PendingScores(spans, False, self.score(chosen, runs.tokens.view(-1)[steps]))

    def score_prompts(
        self, round: Round, states: Tensor, project: Callable[[Tensor], Tensor]
    ) -> Iterator[PendingScores]:
        """`project` gives the logits of at most `max_logit_rows` states."""
        piece = self._futures.replica.max_logit_rows
        for index, entry in enumerate(round.entries if self._prefilled else ()):
            if (start := self._prefilled.pop(entry.future_index, None)) is None:
                continue
            job = self._futures.jobs[entry.future_index]
            if start + entry.chunk + 1 < len(job.prompt):
                self._prefilled[entry.future_index] = start + entry.chunk
            predicted = job.prompt[start + 1 : start + 1 + entry.chunk]
            for first in range(0, len(predicted), piece):
                part = predicted[first : first + piece]
                table = np.array([range(first, first + len(part)), part])
                offsets, tokens = upload(table, self._paths.new_empty(table.shape))
                logits = project(states.index_select(0, self._batch.query_starts[index] + offsets))
                spans = [(index, len(part), job.prompt_logprobs)]
                yield PendingScores(spans, True, self.score(logits, tokens))

    def score(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        # The spare slot is greedy, so `gumbel_topk` ranks by the plain log-softmax.
        slots, requests = self._greedy, self._futures.requests
        best, scores = gumbel_topk(logits, requests, slots, slots, next_power_of_2(MAX_LOGPROBS))
        pair = logits.gather(1, torch.stack([tokens, best[:, 0]], 1).clamp(min=0).long())
        return download(pair[:, 0] - pair[:, 1] + scores[:, 0]), download(best), download(scores)
