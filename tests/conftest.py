import pytest
import torch

# The tiny models gain nothing from threads, and services started by tests need the cores.
torch.set_num_threads(1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
