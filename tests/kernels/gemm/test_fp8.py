import torch

from longstride_kernels.gemm.fp8 import E4M3, dequantize, quantize_rows
from tests.kernels.builders import in_each_dtype


@in_each_dtype
def test_rows_are_rounded_as_torch_rounds_them(compare, dtype):
    exact = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    ties = (exact[1:] + exact[:-1]) / 2
    x = torch.randn(4, 2 * 253) * torch.logspace(-6, 2, 2 * 253)
    x[0], x[1] = torch.cat([exact, ties, -exact, -ties]), 0
    rounded = dequantize(compare(quantize_rows, x.to(dtype)))
    assert rounded[0, :127].equal(exact) and not rounded[1].any()
    torch.testing.assert_close(rounded[2:], x[2:], rtol=0.07, atol=1e-3)
