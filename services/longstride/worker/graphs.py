"""Runs each stage of a round as a CUDA graph, captured at start-up for each bucket of sizes.

A stage is a function of one integer, such as a number of tokens, which is only an upper bound. The
stage reads the true lengths and offsets from device tensors, so one graph fits any mix of requests.
At run time the size is rounded up to the next bucket, and the extra rows are padding.
"""

import bisect
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from longstride.rpc.buckets import buckets

Stage = Callable[[int], None]  # takes an upper bound on its size, and works on fixed buffers


def num_rows_to_run(bucket_size: int, counts: Tensor) -> int:
    """Return how many rows a stage should run, given each entry's true row count in `counts` [B].

    A GPU runs the whole bucket, because reading `counts` would make the host wait. A CPU can read
    them for free, so it skips the padding.
    """
    return bucket_size if counts.is_cuda else max(int(counts.sum()), 1)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection: CUDA abandons a capture if another graph is freed during it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphRunner:
    """Captures a worker's stages as CUDA graphs.

    All the graphs share one memory pool, so a tensor that one stage allocates may be overwritten by
    the next. Stages must pass their results in buffers that were allocated beforehand.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        """With `enabled` false, a GPU runs the stages eagerly, still padded to the same buckets."""
        self._on_gpu, self._enabled = device.type == "cuda", enabled
        if self._on_gpu:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, stage: Stage, max_size: int) -> Stage:
        """Capture `stage` for each bucket up to `max_size`, and return a function that replays it.

        `stage` is run now, so that every kernel is compiled before serving. It must therefore be
        harmless while the plan is empty. A CPU has no graphs or buckets, and calls it directly.
        """
        if not self._on_gpu:
            stage = torch.inference_mode()(stage)  # This lowers the overhead of each operation.
            stage(1)
            return stage
        bucket_sizes, graphs = buckets(max_size), {}
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), gc_paused():
            for size in reversed(bucket_sizes):  # Smaller graphs reuse the largest one's memory.
                stage(size)  # The warm-up run compiles the kernels.
                if self._enabled:
                    graphs[size] = torch.cuda.CUDAGraph()
                    graphs[size].capture_begin(self._pool, capture_error_mode="thread_local")
                    stage(size)
                    graphs[size].capture_end()
        self._stream.synchronize()
        torch.cuda.empty_cache()

        def replay(size: int) -> None:
            bucket_size = bucket_sizes[bisect.bisect_left(bucket_sizes, size)]
            if self._enabled:
                graphs[bucket_size].replay()
            else:
                stage(bucket_size)

        return replay
