"""Runs a training step as a CUDA graph, since launching its kernels takes longer than they run."""

from collections.abc import Callable

import torch
from torch import Tensor

from longstride.train.data import TrainBatch
from longstride.worker.graphs import gc_paused


class GraphedStep:
    """Captures `step` once for each shape of batch. Running it twice must be harmless."""

    def __init__(self, step: Callable[[TrainBatch], Tensor]) -> None:
        self._step = step
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, TrainBatch, Tensor]] = {}

    def __call__(self, batch: TrainBatch) -> Tensor:
        if batch.tokens.shape not in self._graphs:
            graph, inputs = torch.cuda.CUDAGraph(), TrainBatch(*(part.clone() for part in batch))
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._step(inputs)
            with gc_paused(), torch.cuda.graph(graph, self._pool, self._stream):
                self._graphs[batch.tokens.shape] = graph, inputs, self._step(inputs)
        graph, inputs, output = self._graphs[batch.tokens.shape]
        for fixed, part in zip(inputs, batch, strict=True):
            fixed.copy_(part)
        graph.replay()
        return output.clone()
