import pytest
import torch
import torch.nn.functional as F
from torch import nn

from longstride_kernels.gemm.fp8 import dequantize, quantize
from longstride_kernels.moe.experts import expert_linear
from longstride_kernels.moe.route import route
from tests.kernels.builders import fp8_weight


@pytest.mark.parametrize(
    "num_tokens, N, K, gated, dtype_or_fp8_group",
    [
        (1, 128, 256, True, torch.float16),
        (40, 72, 48, False, torch.float32),
        (150, 48, 32, True, torch.float16),
        (20, 128, 256, True, 128),
        (3, 40, 96, False, 0),
    ],
)
def test_expert_linear(compare, num_tokens, N, K, gated, dtype_or_fp8_group):
    """The last token is padding. Expert 1 gets all the other tokens, and expert 2 gets none."""
    num_experts, top_k = 5, 2
    dtype = torch.float32 if dtype_or_fp8_group == torch.float32 else torch.float16
    logits = torch.randn(num_tokens + 1, num_experts) + torch.tensor([0, 20, -20, 0, 0])
    routes = route.reference(logits, top_k, torch.arange(num_tokens - 1, -2, -1))
    x = torch.randn((num_tokens + 1) * (1 if gated else top_k), K).to(dtype)
    x[-1] = torch.nan
    if isinstance(dtype_or_fp8_group, int):
        x, weight = quantize(x), fp8_weight(num_experts, N, K, group=dtype_or_fp8_group)
    else:
        weight = (torch.randn(num_experts, N, K) / K**0.5).to(dtype)
    num_pairs = num_tokens * top_k
    out = compare(expert_linear, x, weight, routes, gated, defined=lambda o, *_: o[:num_pairs])
    inputs = dequantize(x).float().repeat_interleave(top_k if gated else 1, 0)
    matrices = dequantize(weight).float()[logits.topk(top_k).indices.flatten()]
    exact = torch.einsum("pk,pnk->pn", inputs, matrices)[:num_pairs]
    if gated:
        exact = F.silu(exact[:, : N // 2]) * exact[:, N // 2 :]
    torch.testing.assert_close(out[:num_pairs].float(), exact, atol=5e-3, rtol=5e-3)


def test_the_last_matrix_of_a_stack_can_be_a_shared_expert(compare):
    x, weight = torch.randn(40, 32), torch.randn(9, 24, 32)
    routes = route.reference(torch.randn(40, 8), 1, None, shared_expert=True)
    out = compare(expert_linear, x, weight, routes)
    torch.testing.assert_close(out[1::2], x @ weight[-1].T, atol=1e-4, rtol=1e-4)


def test_a_cpu_packs_each_expert():
    weight, x = nn.Parameter(torch.randn(3, 256, 256).half().float(), False), torch.randn(3, 256)
    out = expert_linear(x, weight, route(torch.eye(3).flip(0), 1, None))
    exact = torch.einsum("pk,pnk->pn", x, weight.flip(0))
    torch.testing.assert_close(out, exact, atol=1e-3, rtol=0)
