"""Counts the drafter's rounds and faults, and times a sample of the rounds."""

from collections.abc import Callable

import torch
from prometheus_client import Counter

from longstride.draft_worker.proposer import Proposer
from longstride.rpc.metrics import REGISTRY
from longstride.v1.worker_pb2 import DraftTime, LinkMessage
from longstride.worker.future_map import Round
from longstride.worker.timing import SAMPLE_INTERVAL, TIMING_THREAD, DeviceTimestamp

ROUNDS = Counter("longstride_draft_rounds", "Rounds in which trees were drafted", registry=REGISTRY)
FAULTS = Counter(
    "longstride_draft_faults", "Trees lost to NaN or infinite draft logits", registry=REGISTRY
)


class DraftMetrics:
    """Hooks for the round loop. Draft times go to the target worker, which exports them."""

    def __init__(self, proposer: Proposer, send: Callable[[LinkMessage], None]) -> None:
        self._send = send
        self._num_faults = proposer.num_faults  # a running total on the device, as a scalar tensor
        self._device = self._num_faults.device
        self._start = DeviceTimestamp(self._device)
        self._host_faults = torch.zeros((), dtype=torch.int64, pin_memory=self._num_faults.is_cuda)
        self._num_faults_reported = 0

    def after_propose(self, round: Round) -> None:
        """Stop the clock of a sampled round, if it has drafts.

        Such a round follows the previous one at once, so the time includes no idling.
        """
        if round.number % SAMPLE_INTERVAL == 0 and round.num_trees:
            end = DeviceTimestamp(self._device)
            TIMING_THREAD.submit(self._send_time, round.number, self._start, end)

    def after_post(self, round: Round) -> None:
        """Update the counters. Nothing waits for a GPU, so its faults show a round or two late."""
        self._host_faults.copy_(self._num_faults, non_blocking=True)
        total = int(self._host_faults)
        FAULTS.inc(total - self._num_faults_reported)
        ROUNDS.inc(round.num_trees > 0)
        self._num_faults_reported = total

    def after_wait(self, round: Round) -> None:
        """Start the clock if the next round is sampled. Its time includes this round's extend."""
        if round.number % SAMPLE_INTERVAL == SAMPLE_INTERVAL - 1:
            self._start = DeviceTimestamp(self._device)

    def _send_time(self, round_number: int, start: DeviceTimestamp, end: DeviceTimestamp) -> None:
        draft_time = DraftTime(round=round_number, seconds=end.seconds_since(start))
        self._send(LinkMessage(draft_time=draft_time))
