"""Splits the time of a sampled round into draft, verify and handover."""

from collections.abc import Iterator

import torch
from prometheus_client import Histogram

from longstride.rpc.metrics import REGISTRY
from longstride.v1.worker_pb2 import LinkMessage
from longstride.worker.future_map import Round
from longstride.worker.timing import READER, SAMPLE, Stamp

STAGES = Histogram(
    "longstride_round_stage_seconds",
    f"The stages of one round in {SAMPLE}",
    ["stage"],
    buckets=[round(step * 10.0**power, 5) for power in range(-4, 1) for step in (1, 2, 3, 5, 7)],
    registry=REGISTRY,
)


class StageTimes:
    """Handover is the gap between two verifications, less the drafter's time within it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._previous_end = self._start = Stamp(device)
        self._paired_round = 0
        self._pair: dict[str, float] = {}

    def begin(self, round: Round) -> None:
        if round.number % SAMPLE == 0:
            self._start = Stamp(self._device)

    def end(self, round: Round) -> None:
        if round.number % SAMPLE == SAMPLE - 1:
            self._previous_end = Stamp(self._device)
        elif round.number % SAMPLE == 0:
            READER.submit(self._read, round, self._previous_end, self._start, Stamp(self._device))

    def filter(self, messages: Iterator[LinkMessage]) -> Iterator[LinkMessage]:
        """Takes the drafter's times out of a link's stream."""
        for message in messages:
            if message.HasField("draft_time"):
                draft = message.draft_time
                READER.submit(self._note, draft.round, "draft", draft.seconds)
            else:
                yield message

    def _read(self, round: Round, previous_end: Stamp, start: Stamp, end: Stamp) -> None:
        STAGES.labels("verify").observe(end.since(start))
        self._note(round.number, "gap", start.since(previous_end))

    def _note(self, round: int, name: str, seconds: float) -> None:
        """The two halves of a round come in either order."""
        if round != self._paired_round:
            self._paired_round, self._pair = round, {}
        self._pair[name] = seconds
        if len(self._pair) == 2:
            STAGES.labels("draft").observe(self._pair["draft"])
            STAGES.labels("handover").observe(max(0, self._pair["gap"] - self._pair["draft"]))
