"""Times a sample of the rounds, without holding any of them up."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

SAMPLE = 16  # A round is measured if its number is a multiple of this.
READER = ThreadPoolExecutor(1)  # Waits for the device, so that the main thread need not.


class Stamp:
    """The time at which the work enqueued so far is done."""

    def __init__(self, device: torch.device) -> None:
        self._host, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record()

    def since(self, earlier: "Stamp") -> float:
        """Seconds. It waits for the device."""
        if self._event and earlier._event:
            self._event.synchronize()
            return earlier._event.elapsed_time(self._event) / 1000
        return self._host - earlier._host
