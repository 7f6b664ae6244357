"""The queue in which jobs that may crash replicas wait to be retried.

Suspects are retried one at a time, so that a crash shows which job caused it. Once many in a row
have left without a crash, several run at a time, so that a long queue empties quickly.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable

# One suspect may run for every this many that have finished their retry since the last was added.
FINISHED_PER_CONCURRENT_RETRY = 4

Retry = Callable[[bool], None]  # The argument says whether the job is the only suspect to run.


class SuspectQueue:
    """Calls are served round robin. Within a call, the job that was added last goes first."""

    def __init__(self) -> None:
        self._waiting_by_call: OrderedDict[Hashable, dict[Hashable, Retry]] = OrderedDict()
        self._call_of: dict[Hashable, Hashable] = {}  # Waiting jobs only.
        self._running: set[Hashable] = set()
        self._num_finished = 0  # Since a job was last added.

    def add(self, job: Hashable, call: Hashable, retry: Retry) -> None:
        """Queue a job. Once `retry` is called, it counts as running until removed or re-added."""
        self.remove(job)
        self._waiting_by_call.setdefault(call, {})[job] = retry
        self._call_of[job], self._num_finished = call, 0
        asyncio.get_running_loop().call_soon(self._start_retries)

    def remove(self, job: Hashable) -> None:
        """Forget a waiting or running job. Do nothing for a job that is not a suspect."""
        if job in self._running:
            self._running.remove(job)
            self._num_finished += 1
            asyncio.get_running_loop().call_soon(self._start_retries)
        elif job in self._call_of:
            call = self._call_of.pop(job)
            del self._waiting_by_call[call][job]
            if not self._waiting_by_call[call]:
                del self._waiting_by_call[call]

    def _start_retries(self) -> None:
        max_running = max(self._num_finished // FINISHED_PER_CONCURRENT_RETRY, 1)
        while self._waiting_by_call and len(self._running) < max_running:
            call, jobs = self._waiting_by_call.popitem(last=False)
            job, retry = jobs.popitem()
            if jobs:
                self._waiting_by_call[call] = jobs
            del self._call_of[job]
            self._running.add(job)
            retry(max_running == 1)
