import weakref

import pytest
import torch

from longstride_kernels.gemm.cpu_prepacked import prepacked
from longstride_kernels.gemm.linear import linear


@pytest.mark.parametrize(
    "stored, dtype, tolerance",
    [
        (torch.bfloat16, torch.float32, 1e-5),
        (torch.float32, torch.float32, 1e-5),  # Too fine for float16, so it must not be rounded.
        (torch.bfloat16, torch.bfloat16, 3e-2),
    ],
)
def test_a_prepacked_product_is_right_and_follows_writes(stored, dtype, tolerance):
    weight = torch.nn.Parameter((torch.randn(512, 256) / 16).to(stored).to(dtype), False)
    x, bias = torch.randn(2, 3, 256).to(dtype), torch.randn(512).to(dtype)
    assert dtype != torch.float32 or prepacked(x, weight)
    for _ in range(2):
        expected = x.double() @ weight.double().T + bias
        torch.testing.assert_close(
            linear(x, weight, bias).double(), expected, atol=tolerance, rtol=0
        )
        weight.detach()[:7].neg_()


def test_a_prepacked_copy_is_made_once_and_goes_with_its_weight():
    weight, x = torch.nn.Parameter(torch.randn(512, 256), False), torch.randn(256)
    gemm = weakref.ref(prepacked(x, weight))
    assert prepacked(x, weight) is gemm()
    del weight
    assert gemm() is None


def test_gradients_pass_through_a_frozen_weight():
    weight, x = torch.nn.Parameter(torch.randn(512, 256), False), torch.randn(256).requires_grad_()
    linear(x, weight, None).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0), atol=1e-3, rtol=0)
