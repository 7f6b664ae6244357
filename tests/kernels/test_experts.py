import pytest
import torch
from torch import nn

from longstride_kernels.elementwise.combine import combine
from longstride_kernels.gemm.fp8 import dequantize, quantize
from longstride_kernels.moe.experts import expert_linear
from longstride_kernels.moe.route import route
from tests.kernels.test_fp8 import fp8_weight


def listed(routes):
    return [pairs[:count] for pairs, count in zip(routes.pairs, routes.counts, strict=True)]


@pytest.mark.parametrize("rows, experts, top", [(1, 128, 8), (150, 6, 2), (7, 3, 3)])
def test_route_picks_the_best_experts(compare, rows, experts, top):
    logits = torch.randn(rows, experts)
    routes = compare(route, logits, top, None, defined=lambda r, *_: (listed(r), r.shares))
    best = logits.softmax(1).topk(top)
    torch.testing.assert_close(routes.shares, best.values)
    assert routes.counts.sum() == rows * top
    for expert, pairs in enumerate(listed(routes)):
        assert (best.indices.flatten()[pairs] == expert).all()


def test_ties_and_nan_get_exactly_their_experts_and_padding_gets_none(compare):
    logits = torch.randn(6, 5).half()
    logits[0], logits[1], logits[2, 1], logits[5] = 1, torch.nan, torch.nan, torch.nan
    logits[3], logits[4, 4] = torch.tensor([0, -200, 3, 3, -torch.inf]), 99
    kv_slots = torch.tensor([0, 7, 8, 9, -1, -1, 3], dtype=torch.int32)
    routes = compare(route, logits, 2, kv_slots, defined=lambda r, *_: (listed(r), r.shares[:4]))
    assert sorted(torch.cat(listed(routes)).tolist()) == list(range(8))
    assert routes.shares[1:3].isnan().all() and routes.shares[[0, 3]].isfinite().all()


@pytest.mark.parametrize(
    "rows, lines, depth, gated, form",
    [
        (1, 128, 256, True, torch.float16),
        (40, 72, 48, False, torch.float32),
        (150, 48, 32, True, torch.float16),
        (20, 128, 256, True, 128),
        (3, 40, 96, False, 0),
    ],
)
def test_expert_linear(compare, rows, lines, depth, gated, form):
    """The last row is padding. Expert 1 gets every other row, and expert 2 none."""
    experts, top, dtype = 5, 2, form if form == torch.float32 else torch.float16
    logits = torch.randn(rows + 1, experts) + torch.tensor([0, 20, -20, 0, 0])
    routes = route.reference(logits, top, torch.arange(rows - 1, -2, -1))
    x = torch.randn((rows + 1) * (1 if gated else top), depth).to(dtype)
    x[-1] = torch.nan
    if isinstance(form, int):
        x, weight = quantize(x), fp8_weight(experts, lines, depth, group=form)
    else:
        weight = (torch.randn(experts, lines, depth) / depth**0.5).to(dtype)
    live = rows * top
    out = compare(expert_linear, x, weight, routes, gated, defined=lambda o, *_: o[:live])
    inputs = dequantize(x).float().repeat_interleave(top if gated else 1, 0)
    matrices = dequantize(weight).float()[logits.topk(top).indices.flatten()]
    exact = torch.einsum("pd,pld->pl", inputs, matrices)[:live]
    if gated:
        exact = nn.functional.silu(exact[:, : lines // 2]) * exact[:, lines // 2 :]
    torch.testing.assert_close(out[:live].float(), exact, atol=5e-3, rtol=5e-3)


def test_a_cpu_packs_each_expert():
    weight, x = nn.Parameter(torch.randn(3, 256, 256).half().float(), False), torch.randn(3, 256)
    out = expert_linear(x, weight, route(torch.eye(3).flip(0), 1, None))
    exact = torch.einsum("pd,pld->pl", x, weight.flip(0))
    torch.testing.assert_close(out, exact, atol=1e-3, rtol=0)


@pytest.mark.parametrize("weighted, normalise", [(False, False), (True, False), (True, True)])
def test_combine(compare, weighted, normalise):
    shares = torch.rand(2, 3) if weighted else None
    out = compare(combine, torch.randn(2, 3, 1100), torch.float16, shares, normalise)
    assert out.shape == (2, 1100)
