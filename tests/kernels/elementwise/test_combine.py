import pytest
import torch

from longstride_kernels.elementwise.combine import combine


@pytest.mark.parametrize("weighted, renormalize", [(False, False), (True, False), (True, True)])
def test_combine(compare, weighted, renormalize):
    weights = torch.rand(2, 3) if weighted else None
    out = compare(combine, torch.randn(2, 3, 1100), torch.float16, weights, renormalize)
    assert out.shape == (2, 1100)
