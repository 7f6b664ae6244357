import pytest
import torch
from torch import nn

from longstride_kernels.elementwise.combine import reduce_split_k
from longstride_kernels.elementwise.norm import add_rms_norm
from longstride_kernels.gemm.fp8 import E4M3, Fp8Tensor, dequantize, quantize, quantize_rows
from longstride_kernels.gemm.linear import gemm, linear
from tests.kernels.tables import in_each_dtype


def fp8_weight(*shape, group):
    """Laid out as `Linear` does it, with scales that differ along both dimensions."""
    gains = torch.rand(*shape[:-1], 1) * torch.linspace(0.2, 2, shape[-1])
    values, scales, *_ = quantize(torch.randn(shape) * gains / shape[-1] ** 0.5, group)
    return Fp8Tensor(values, scales.mT.contiguous().mT, group)


@in_each_dtype
def test_rows_are_rounded_as_torch_rounds_them(compare, dtype):
    exact = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    ties = (exact[1:] + exact[:-1]) / 2
    x = torch.randn(4, 2 * 253) * torch.logspace(-6, 2, 2 * 253)
    x[0], x[1] = torch.cat([exact, ties, -exact, -ties]), 0
    rounded = dequantize(compare(quantize_rows, x.to(dtype)))
    assert rounded[0, :127].equal(exact) and not rounded[1].any()
    torch.testing.assert_close(rounded[2:], x[2:], rtol=0.07, atol=1e-3)


@in_each_dtype
def test_a_norm_rounds_as_the_next_kernel_would(run_kernel, dtype):
    x, residual, weight = *torch.randn(2, 3, 200).to(dtype), torch.randn(200).to(dtype)
    normed, _ = run_kernel(add_rms_norm.kernel, x, residual, weight, 1e-6)
    rounded, _ = run_kernel(add_rms_norm.kernel, x, residual, weight, 1e-6, True)
    assert rounded.dtype == dtype
    torch.testing.assert_close(dequantize(rounded), dequantize(quantize(normed)))


@pytest.mark.parametrize(
    "rows, lines, depth, group, form, biased",
    [
        (1, 128, 1024, 128, "parts", True),
        (2, 64, 1344, 64, "heads", False),  # The last part is shorter.
        (17, 64, 512, 0, "whole", False),
        (64, 200, 1040, 0, "parts", True),
        (64, 208, 96, 0, "gated", True),
        (16, 256, 384, 128, "gated", False),
        (5, 96, 80, 32, "gated", True),
        (130, 200, 576, 64, "whole", False),
        (3, 24, 8, 0, "whole", True),
    ],
)
def test_fp8_products(compare, rows, lines, depth, group, form, biased):
    x, weight = torch.randn(rows, depth).half(), fp8_weight(lines, depth, group=group)
    bias = torch.randn(lines).half() if biased else None
    out = reduce_split_k(
        compare(gemm, quantize(x), weight, bias, form, defined=lambda y, *_: reduce_split_k(y))
    )
    exact = x.float() @ dequantize(weight).T + (bias if biased else 0)
    if form == "gated":
        exact = nn.functional.silu(exact[:, : lines // 2]) * exact[:, lines // 2 :]
    assert 0 < (out - exact).norm() < 0.06 * exact.norm()


def test_a_row_is_untouched_by_the_others_and_stays_spoilt(run_kernel):
    x, weight = torch.randn(4, 128), fp8_weight(64, 128, group=0)

    def multiply():
        rounded = run_kernel(quantize_rows.kernel, x)
        return run_kernel(gemm.kernel, rounded, weight, None)

    before = multiply()
    x[1, 5], x[2, 7], x[3] = torch.nan, torch.inf, 1e30
    after = multiply()
    assert after[0].equal(before[0]) and not after[1:3].isfinite().any()


def test_a_cpu_packs_fp8_as_a_16_bit_weight_and_follows_writes():
    values, scales, *_ = fp8_weight(256, 256, group=128)
    weight, x = Fp8Tensor(nn.Parameter(values, False), scales, 128), torch.randn(3, 256)
    for _ in range(2):
        out = linear(x, weight, None)
        torch.testing.assert_close(out, x @ dequantize(weight).half().float().T, atol=2e-5, rtol=0)
        weight.values.copy_(values.flip(0))
