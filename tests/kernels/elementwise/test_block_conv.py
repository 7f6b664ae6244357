import pytest
import torch

from longstride_kernels.elementwise.block_conv import (
    ConvCoefficients,
    convolve_add_rms_norm,
    convolve_input,
)
from longstride_kernels.elementwise.combine import SplitK
from longstride_kernels.gemm.fp8 import dequantize, quantize
from tests.kernels.builders import in_each_dtype

BLOCK, ROWS, GROUPS, HIDDEN = 3, 6, 5, 60  # No size is a power of two.


def coefficients(dtype=torch.float32, taps=2):
    dynamic = SplitK((torch.randn(ROWS, 2, 2 * taps * GROUPS) / 4).to(dtype))
    return ConvCoefficients((torch.randn(2, taps, HIDDEN) / 2).to(dtype), dynamic, BLOCK)


@in_each_dtype
def test_both_convolutions(compare, dtype):
    x, residual = torch.randn(2, ROWS, HIDDEN).to(dtype)
    partials, weight = (torch.randn(ROWS, 3, HIDDEN) / 2).to(dtype), torch.randn(HIDDEN).to(dtype)
    compare(convolve_input, x, coefficients(dtype), False)
    compare(convolve_add_rms_norm, SplitK(partials), coefficients(dtype), residual, weight, 1e-6)


@pytest.mark.parametrize("taps", [1, 3, 4])
def test_no_row_sees_another_block(compare, device, taps):
    x = torch.randn(ROWS, HIDDEN)
    x[BLOCK - 1] = torch.nan
    out = compare(convolve_input, x, coefficients(taps=taps), False)
    assert out.isnan().any(1).tolist() == [row == BLOCK - 1 for row in range(ROWS)]


@in_each_dtype
def test_the_input_is_quantized_as_quantize_rows_would(run_kernel, dtype):
    args = torch.randn(ROWS, HIDDEN).to(dtype), coefficients(dtype)
    plain, quantized = (run_kernel(convolve_input.kernel, *args, fp8) for fp8 in (False, True))
    torch.testing.assert_close(dequantize(quantized), dequantize(quantize(plain)))
