"""Capturing CUDA graphs."""

import gc

import pytest
import torch

from longstride.worker.graphs import GraphRunner


@pytest.mark.gpu
def test_old_graphs_are_not_collected_during_a_capture():
    total = torch.zeros((), device="cuda")
    old = [GraphRunner(total.device, True).capture(lambda size: total.add_(1), 8) for _ in range(4)]

    def stage(size):
        if torch.cuda.is_current_stream_capturing() and old:
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            assert len([[] for _ in range(300_000)])  # Enough to set off collections.
        total.add_(size)

    run = GraphRunner(total.device, True).capture(stage, 8)
    total.zero_()
    run(8)
    assert total.item() == 8 and gc.isenabled()
