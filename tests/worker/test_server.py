"""The errors that a worker reports while it serves."""

import pytest
import torch

from longstride import SetupError
from longstride.worker.server import explain_out_of_memory


@pytest.mark.parametrize(
    "figures",
    ["out of memory", "Tried to allocate 2 GiB. GPU 0 has 80 GiB of which 1 GiB is free."],
)
def test_running_out_of_memory_keeps_its_figures(figures):
    with pytest.raises(SetupError) as error, explain_out_of_memory():
        raise torch.OutOfMemoryError(f"{figures} Including non-PyTorch memory, and so on")
    assert str(error.value).endswith(f"({figures})")
