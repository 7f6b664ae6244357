import torch

from longstride_kernels.elementwise.combine import SplitK
from longstride_kernels.elementwise.norm import add_rms_norm
from longstride_kernels.gemm.fp8 import dequantize, quantize
from tests.kernels.builders import in_each_dtype


@in_each_dtype
def test_add_rms_norm(compare, dtype):
    x, residual = torch.randn(2, 5, 576).to(dtype)
    x[0], residual[0] = 0, 0
    x[1, 7] = 9000  # Its square overflows fp16.
    weight = torch.randn(576).to(dtype)
    out, new_residual = compare(add_rms_norm, x, residual, weight, 1e-6)
    assert out.isfinite().all() and torch.equal(new_residual, x + residual)


@in_each_dtype
def test_a_zero_centered_norm_keeps_weights_that_16_bits_would_lose_beside_1(compare, dtype):
    # A row whose RMS is near 1 would round all of its values the same way.
    x = (torch.randn(16, 576) * (1 + torch.rand(16, 1))).to(dtype)
    weight = torch.full([576], 2**-11 * 0.9).to(dtype)
    out, _ = compare(add_rms_norm, x, None, weight, 1e-6, False, True)
    gain = out.double() / torch.rms_norm(x.double(), [576], eps=1e-6)
    assert abs(gain.mean() - 1 - weight[0].item()) < 2**-13


def test_add_rms_norm_reduces_split_k(compare):
    partials, residual = torch.randn(2, 4, 3, 96), torch.randn(2, 4, 96)
    _, new_residual = compare(add_rms_norm, SplitK(partials), residual, torch.randn(96), 1e-6)
    torch.testing.assert_close(new_residual, partials.sum(2) + residual)


def test_add_rms_norm_of_strided_rows_without_a_residual(compare):
    x = torch.randn(3, 4, 96)[:, 1:]
    out, new_residual = compare(add_rms_norm, x, None, torch.ones(96), 1e-6)
    assert torch.equal(new_residual, x)
    torch.testing.assert_close(out, torch.rms_norm(x, [96], eps=1e-6))


@in_each_dtype
def test_add_rms_norm_quantizes_as_quantize_rows_would(run_kernel, dtype):
    x, residual, weight = *torch.randn(2, 3, 200).to(dtype), torch.randn(200).to(dtype)
    normed, _ = run_kernel(add_rms_norm.kernel, x, residual, weight, 1e-6)
    quantized, _ = run_kernel(add_rms_norm.kernel, x, residual, weight, 1e-6, True)
    assert quantized.dtype == dtype
    torch.testing.assert_close(dequantize(quantized), dequantize(quantize(normed)))
