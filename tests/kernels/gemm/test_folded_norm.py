import pytest
import torch

from longstride_kernels.elementwise.combine import reduce_split_k
from longstride_kernels.elementwise.norm import add_rms_norm
from longstride_kernels.gemm.linear import gemm, gemm_add_norm, linear

HIDDEN, EPS = 1152, 1e-3  # 18 tiles, so that their squares take two loads.


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float16), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)],
    ids=str,
)
@pytest.mark.parametrize(
    ("rows", "epilogue", "zero_centered"),
    [(1, "silu_mul", True), (5, "qkv", False), (48, "none", True), (64, "silu_mul", False)],
)
def test_two_gemms_do_the_norm_between_them(compare, device, dtype, rows, epilogue, zero_centered):
    x, residual = torch.randn(rows, 128), torch.randn(rows, HIDDEN) * torch.rand(rows, 1) * 4
    first, second = torch.randn(HIDDEN, 128) / 16, torch.randn(192, HIDDEN) / 64
    norm_weight, bias = torch.rand(HIDDEN), torch.randn(192)
    x, residual, first, second, norm_weight, bias = (
        tensor.to(dtype) for tensor in (x, residual, first, second, norm_weight, bias)
    )

    def rounded(result, *_):
        return result[0].values, result[0].squares.to(dtype), result[1]

    args = x, first, residual, norm_weight, EPS, zero_centered
    unnormalized, _ = compare(gemm_add_norm, *args, defined=rounded)
    got = compare(
        gemm, unnormalized, second, bias, epilogue, defined=lambda y, *_: reduce_split_k(y)
    )
    normed, _ = add_rms_norm(
        linear(x, first, None), residual, norm_weight, EPS, False, zero_centered
    )
    wanted = linear(normed, second, bias, gated=epilogue == "silu_mul")
    torch.testing.assert_close(reduce_split_k(got), wanted, atol=0.04, rtol=0.04)
