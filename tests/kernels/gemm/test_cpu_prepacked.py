import weakref

import pytest
import torch
from torch import nn

from longstride_kernels.gemm.cpu_prepacked import prepacked_linear
from longstride_kernels.gemm.fp8 import Fp8Tensor, dequantize
from longstride_kernels.gemm.linear import linear
from tests.kernels.builders import fp8_weight


@pytest.mark.parametrize(
    "checkpoint_dtype, dtype, tolerance",
    [
        (torch.bfloat16, torch.float32, 1e-5),
        (torch.float32, torch.float32, 1e-5),  # Too fine for float16, so it must not be rounded.
        (torch.bfloat16, torch.bfloat16, 3e-2),
    ],
)
def test_a_prepacked_product_is_right_and_follows_writes(checkpoint_dtype, dtype, tolerance):
    weight = nn.Parameter((torch.randn(512, 256) / 16).to(checkpoint_dtype).to(dtype), False)
    x, bias = torch.randn(2, 3, 256).to(dtype), torch.randn(512).to(dtype)
    assert dtype != torch.float32 or prepacked_linear(x, weight)
    for _ in range(2):
        expected = x.double() @ weight.double().T + bias
        torch.testing.assert_close(
            linear(x, weight, bias).double(), expected, atol=tolerance, rtol=0
        )
        weight.detach()[:7].neg_()


def test_a_prepacked_copy_is_made_once_and_is_freed_with_its_weight():
    weight, x = nn.Parameter(torch.randn(512, 256), False), torch.randn(256)
    packed = weakref.ref(prepacked_linear(x, weight))
    assert prepacked_linear(x, weight) is packed()
    del weight
    assert packed() is None


def test_gradients_pass_through_a_frozen_weight():
    weight, x = nn.Parameter(torch.randn(512, 256), False), torch.randn(256).requires_grad_()
    linear(x, weight, None).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0), atol=1e-3, rtol=0)


def test_a_cpu_packs_fp8_as_a_16_bit_weight_and_follows_writes():
    values, scales, *_ = fp8_weight(256, 256, group=128)
    weight, x = Fp8Tensor(nn.Parameter(values, False), scales, 128), torch.randn(3, 256)
    for _ in range(2):
        out = linear(x, weight, None)
        torch.testing.assert_close(out, x @ dequantize(weight).half().float().T, atol=2e-5, rtol=0)
        weight.values.copy_(values.flip(0))
