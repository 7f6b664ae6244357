import pytest
import torch
from kernel_tables import in_each_dtype
from torch import nn

from longstride_kernels.fp8 import E4M3, Scaled, quantise, quantise_rows, widen
from longstride_kernels.fp8_linear import fp8_linear


def fp8_weight(*shape, group):
    """Laid out as `Linear` does it, with scales that differ along both dimensions."""
    gains = torch.rand(*shape[:-1], 1) * torch.linspace(0.2, 2, shape[-1])
    values, scales, _ = quantise(torch.randn(shape) * gains / shape[-1] ** 0.5, group)
    return Scaled(values, scales.mT.contiguous().mT, group)


@in_each_dtype
def test_rows_are_rounded_as_torch_rounds_them(compare, dtype):
    exact = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    ties = (exact[1:] + exact[:-1]) / 2
    x = torch.randn(4, 2 * 253) * torch.logspace(-6, 2, 2 * 253)
    x[0], x[1] = torch.cat([exact, ties, -exact, -ties]), 0
    rounded = widen(compare(quantise_rows, x.to(dtype)))
    assert rounded[0, :127].equal(exact) and not rounded[1].any()
    torch.testing.assert_close(rounded[2:], x[2:], rtol=0.07, atol=1e-3)


@pytest.mark.parametrize(
    "rows, lines, depth, group, gated, biased",
    [
        (1, 128, 1024, 128, False, True),  # split four ways
        (17, 64, 512, 0, False, False),
        (16, 256, 384, 128, True, False),
        (5, 96, 80, 32, True, True),
        (130, 200, 576, 64, False, False),
        (3, 24, 8, 0, False, True),
    ],
)
def test_fp8_linear(compare, rows, lines, depth, group, gated, biased):
    x, weight = torch.randn(rows, depth), fp8_weight(lines, depth, group=group)
    bias = torch.randn(lines).half() if biased else None
    out = compare(fp8_linear, quantise(x), weight, bias, torch.float16, gated)
    exact = x @ widen(weight).T + (bias if biased else 0)
    if gated:
        exact = nn.functional.silu(exact[:, : lines // 2]) * exact[:, lines // 2 :]
    assert 0 < (out - exact).norm() < 0.05 * exact.norm()


def test_a_row_is_untouched_by_the_others_and_stays_spoilt(run_kernel):
    x, weight = torch.randn(4, 128), fp8_weight(64, 128, group=0)

    def product():
        rounded = run_kernel(quantise_rows.kernel, x)
        return run_kernel(fp8_linear.kernel, rounded, weight, None, torch.float32)

    before = product()
    x[1, 5], x[2, 7], x[3] = torch.nan, torch.inf, 1e30
    after = product()
    assert after[0].equal(before[0]) and not after[1:3].isfinite().any()


def test_a_cpu_packs_fp8_as_a_16_bit_weight_and_follows_writes():
    values, scales, _ = fp8_weight(256, 256, group=128)
    weight, x = Scaled(nn.Parameter(values, False), scales, 128), torch.randn(3, 256)
    for _ in range(2):
        out = fp8_linear(x, weight, None, x.dtype)
        torch.testing.assert_close(out, x @ widen(weight).half().float().T, atol=2e-5, rtol=0)
        weight.values.copy_(values.flip(0))
