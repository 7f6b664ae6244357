"""The target worker's metrics, including how a sampled round's time divides into stages."""

from collections.abc import Iterator

import torch
from prometheus_client import Counter, Gauge, Histogram

from longstride.rpc.metrics import REGISTRY
from longstride.v1.worker_pb2 import LinkMessage
from longstride.worker.future_map import Round
from longstride.worker.timing import SAMPLE_INTERVAL, TIMING_THREAD, DeviceTimestamp

ROWS = Counter("longstride_target_rows", "Rows planned for the target", registry=REGISTRY)
HOST_TIME = Histogram(
    "longstride_target_host_seconds",
    "Host time for a round: enqueueing it on a GPU, running it on a CPU",
    buckets=[0.0001 * 2**power for power in range(16)],
    registry=REGISTRY,
)
LOSSY = Gauge("longstride_lossy", "1 if the accept thresholds change output", registry=REGISTRY)
LINK = Gauge("longstride_link", "1 for the link in use", ["kind"], registry=REGISTRY)
STAGES = Histogram(
    "longstride_round_stage_seconds",
    f"The stages of one round in {SAMPLE_INTERVAL}",
    ["stage"],
    buckets=[round(step * 10.0**power, 5) for power in range(-4, 1) for step in (1, 2, 3, 5, 7)],
    registry=REGISTRY,
)


class StageTimes:
    """Splits the device time of a sampled round into three stages.

    "verify" is the target's own work, and "draft" is the time that the draft worker reports.
    "handover" is the gap between two verifications, less the draft time within it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._previous_end = self._start = DeviceTimestamp(device)
        # Only the timing thread uses these: a round, and its "gap" and "draft" as they arrive.
        self._round_number = 0
        self._seconds: dict[str, float] = {}

    def start_verify(self, round: Round) -> None:
        """Mark the start of a verification, after the wait for the drafter."""
        if round.number % SAMPLE_INTERVAL == 0:
            self._start = DeviceTimestamp(self._device)

    def end_verify(self, round: Round) -> None:
        """Mark the end of a verification, after the post to the drafter."""
        if round.number % SAMPLE_INTERVAL == SAMPLE_INTERVAL - 1:
            self._previous_end = DeviceTimestamp(self._device)
        elif round.number % SAMPLE_INTERVAL == 0:
            end = DeviceTimestamp(self._device)
            TIMING_THREAD.submit(self._measure, round, self._previous_end, self._start, end)

    def extract_draft_times(self, messages: Iterator[LinkMessage]) -> Iterator[LinkMessage]:
        """Record the draft times in a link's stream, and yield all its other messages."""
        for message in messages:
            if message.HasField("draft_time"):
                draft = message.draft_time
                TIMING_THREAD.submit(self._record, draft.round, "draft", draft.seconds)
            else:
                yield message

    def _measure(
        self,
        round: Round,
        previous_end: DeviceTimestamp,
        start: DeviceTimestamp,
        end: DeviceTimestamp,
    ) -> None:
        STAGES.labels("verify").observe(end.seconds_since(start))
        self._record(round.number, "gap", start.seconds_since(previous_end))

    def _record(self, round_number: int, name: str, seconds: float) -> None:
        """Store a round's "gap" or "draft". They arrive in either order, and both are needed."""
        if round_number != self._round_number:
            self._round_number, self._seconds = round_number, {}
        self._seconds[name] = seconds
        if len(self._seconds) == 2:
            gap, draft = self._seconds["gap"], self._seconds["draft"]
            STAGES.labels("draft").observe(draft)
            STAGES.labels("handover").observe(max(0, gap - draft))
