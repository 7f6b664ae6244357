import torch

from longstride_kernels.elementwise.activation import silu_mul
from tests.kernels.builders import in_each_dtype


@in_each_dtype
def test_silu_mul(compare, dtype):
    gate_up = 3 * torch.randn(2, 3, 2 * 1100)
    gate_up[0, 0, :2] = torch.tensor([-200, 200])
    assert compare(silu_mul, gate_up.to(dtype)).isfinite().all()
