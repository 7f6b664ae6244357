"""Counts the drafter's rounds and faults, and times a sample of the rounds."""

from collections.abc import Callable

import torch
from prometheus_client import Counter

from longstride.draft_worker.proposer import Proposer
from longstride.rpc.metrics import REGISTRY
from longstride.v1.worker_pb2 import DraftTime, LinkMessage
from longstride.worker.future_map import Round
from longstride.worker.timing import READER, SAMPLE, Stamp

ROUNDS = Counter("longstride_draft_rounds", "Rounds in which trees were drafted", registry=REGISTRY)
FAULTS = Counter(
    "longstride_draft_faults", "Trees lost to NaN or infinite draft logits", registry=REGISTRY
)


class DraftMetrics:
    def __init__(self, proposer: Proposer, send: Callable[[LinkMessage], None]) -> None:
        self._send, self._faults = send, proposer.faults
        self._device = self._faults.device
        self._start = Stamp(self._device)
        self._copy = torch.zeros((), dtype=torch.int64, pin_memory=self._faults.is_cuda)
        self._counted = 0

    def proposed(self, round: Round) -> None:
        """A round with drafts follows the one before it at once, so no idle time is included."""
        if round.number % SAMPLE == 0 and round.num_trees:
            READER.submit(self._report, round.number, self._start, Stamp(self._device))

    def posted(self, round: Round) -> None:
        self._copy.copy_(self._faults, non_blocking=True)  # On a GPU it is a round or two late.
        total = int(self._copy)
        FAULTS.inc(total - self._counted)
        ROUNDS.inc(round.num_trees > 0)
        self._counted = total

    def verified(self, round: Round) -> None:
        if round.number % SAMPLE == SAMPLE - 1:
            self._start = Stamp(self._device)

    def _report(self, round: int, start: Stamp, end: Stamp) -> None:
        self._send(LinkMessage(draft_time=DraftTime(round=round, seconds=end.since(start))))
