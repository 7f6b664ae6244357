import pytest
import torch

from longstride_kernels.elementwise.combine import SharedGate, combine
from tests.kernels.builders import in_each_dtype


@pytest.mark.parametrize("weighted, renormalize", [(False, False), (True, False), (True, True)])
def test_combine(compare, weighted, renormalize):
    weights = torch.rand(2, 3) if weighted else None
    out = compare(combine, torch.randn(2, 3, 1100), torch.float16, weights, renormalize)
    assert out.shape == (2, 1100)


@in_each_dtype
def test_a_shared_experts_gate_is_not_renormalized(compare, dtype):
    x, gate_weight = (torch.randn(3, 1100) / 6).to(dtype).split([2, 1])
    parts, gate = torch.ones(2, 3, 1100, dtype=dtype), SharedGate(x, gate_weight)
    out = compare(combine, parts, torch.float32, torch.rand(2, 2), True, gate)
    torch.testing.assert_close(out[:, :1], 1 + (x.float() @ gate_weight.float().T).sigmoid())
