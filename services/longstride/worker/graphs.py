"""Runs each stage of a round as a CUDA graph, captured once for each bucket of sizes."""

import bisect
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from longstride.rpc.buckets import buckets

Stage = Callable[[int], None]


def live(bound: int, counts: Tensor) -> int:
    """The rows to run. A GPU runs the whole bucket; a CPU can look at the true number for free."""
    return bound if counts.is_cuda else max(int(counts.sum()), 1)


@contextmanager
def gc_paused() -> Iterator[None]:
    """For a capture, which CUDA abandons if the garbage collector frees another graph meanwhile."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Graphs:
    """All graphs of a worker share one memory pool, so stages pass results in fixed buffers."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._on_gpu, self._enabled = device.type == "cuda", enabled
        if self._on_gpu:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, stage: Stage, limit: int) -> Stage:
        """`stage` must accept any size up to `limit` as an upper bound, and be harmless when
        the plan is empty. It is run now, so that every kernel is compiled before serving."""
        if not self._on_gpu:
            stage = torch.inference_mode()(stage)  # Each of its many small operations costs less.
            stage(1)
            return stage
        sizes, graphs = buckets(limit), {}
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), gc_paused():
            for size in reversed(sizes):  # Smaller graphs then reuse the largest one's memory.
                stage(size)
                if self._enabled:
                    graphs[size] = torch.cuda.CUDAGraph()
                    graphs[size].capture_begin(self._pool, capture_error_mode="thread_local")
                    stage(size)
                    graphs[size].capture_end()
        self._stream.synchronize()
        torch.cuda.empty_cache()

        def run(size: int) -> None:
            bucket = sizes[bisect.bisect_left(sizes, size)]
            graphs[bucket].replay() if self._enabled else stage(bucket)

        return run
