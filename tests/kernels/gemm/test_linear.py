import pytest
import torch
import torch.nn.functional as F

from longstride_kernels.elementwise.combine import SplitK, reduce_split_k
from longstride_kernels.gemm.fp8 import dequantize, quantize, quantize_rows
from longstride_kernels.gemm.linear import gemm
from tests.kernels.builders import fp8_weight


@pytest.mark.parametrize(
    "M, N, K, epilogue, has_bias, split_k",
    [
        (1, 190, 320, "none", False, 1),  # GEMV, the last program cut short
        (1, 22, 1096, "silu_mul", True, 1),
        (1, 7, 6152, "split_k", True, 1),  # GEMV of long rows
        (1, 6, 6152, "silu_mul", False, 1),
        (2, 192, 320, "none", False, 1),
        (3, 72, 4096, "none", True, 1),  # split, then reduced
        (16, 128, 512, "silu_mul", False, 1),
        (2, 200, 960, "qkv", True, 4),  # The last split is shorter.
        (33, 200, 960, "qkv", True, 4),
        (32, 200, 960, "qkv", True, 4),  # TMA, from here on
        (128, 64, 512, "split_k", False, 2),
        (256, 64, 512, "split_k", False, 2),
        (32, 4288, 64, "split_k", False, 1),  # BLOCK_N of 128
        (64, 208, 72, "silu_mul", True, 1),
        (128, 17024, 64, "silu_mul", True, 1),  # BLOCK_N of 192, the last tile cut short
        (96, 33808, 32, "silu_mul", True, 1),  # BLOCK_N of 272, with padded rows
        (130, 128, 64, "silu_mul", False, 1),  # cuBLAS
    ],
)
def test_gemm_in_16_bits(compare, device, M, N, K, epilogue, has_bias, split_k):
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    x, weight = torch.randn(M, K), torch.randn(N, K) / K**0.5
    bias = torch.randn(N).to(dtype) if has_bias else None
    out = compare(
        gemm,
        x.to(dtype),
        weight.to(dtype),
        bias,
        epilogue,
        defined=lambda y, *args: (reduce_split_k(y), args),
    )
    assert reduce_split_k(out).shape == (M, N // (1 + (epilogue == "silu_mul")))
    if device == "cpu":  # Other cards than Hopper leave these to cuBLAS.
        assert (out.values.shape[1] if isinstance(out, SplitK) else 1) == split_k


@pytest.mark.parametrize(
    "M, N, K, group, epilogue, has_bias",
    [
        (1, 128, 1024, 128, "split_k", True),
        (2, 64, 1344, 64, "qkv", False),  # The last split is shorter.
        (17, 64, 512, 0, "none", False),
        (64, 200, 1040, 0, "split_k", True),
        (64, 208, 96, 0, "silu_mul", True),
        (16, 256, 384, 128, "silu_mul", False),
        (5, 96, 80, 32, "silu_mul", True),
        (130, 200, 576, 64, "none", False),
        (3, 24, 8, 0, "none", True),
    ],
)
def test_gemm_in_fp8(compare, M, N, K, group, epilogue, has_bias):
    x, weight = torch.randn(M, K).half(), fp8_weight(N, K, group=group)
    bias = torch.randn(N).half() if has_bias else None
    out = reduce_split_k(
        compare(gemm, quantize(x), weight, bias, epilogue, defined=lambda y, *_: reduce_split_k(y))
    )
    exact = x.float() @ dequantize(weight).T + (bias if has_bias else 0)
    if epilogue == "silu_mul":
        exact = F.silu(exact[:, : N // 2]) * exact[:, N // 2 :]
    assert 0 < (out - exact).norm() < 0.06 * exact.norm()


def test_an_fp8_row_that_is_not_finite_stays_so_and_affects_no_other(run_kernel):
    x, weight = torch.randn(4, 128), fp8_weight(64, 128, group=0)

    def multiply():
        quantized = run_kernel(quantize_rows.kernel, x)
        return run_kernel(gemm.kernel, quantized, weight, None)

    before = multiply()
    x[1, 5], x[2, 7], x[3] = torch.nan, torch.inf, 1e30
    after = multiply()
    assert after[0].equal(before[0]) and not after[1:3].isfinite().any()
