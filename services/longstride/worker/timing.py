"""Times a sample of the rounds on the device, without blocking the thread that runs them."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

SAMPLE_INTERVAL = 16  # A round is timed if its number is a multiple of this.
TIMING_THREAD = ThreadPoolExecutor(1)  # Waits for the device, so that the main thread need not.


class DeviceTimestamp:
    """The time at which the device finishes the work that has been enqueued so far."""

    def __init__(self, device: torch.device) -> None:
        self._host_time, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record()

    def seconds_since(self, earlier: "DeviceTimestamp") -> float:
        """Return the time between two timestamps. This blocks, so call it on `TIMING_THREAD`."""
        if self._event and earlier._event:
            self._event.synchronize()
            return earlier._event.elapsed_time(self._event) / 1000
        return self._host_time - earlier._host_time
