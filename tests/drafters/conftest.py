import pytest
import torch


@pytest.fixture
def eager():
    """Run the oracle packages without gradients, and without compiling them."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
