from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from longstride_kernels.moe.route import route
from longstride_kernels.operation import Operation


def pairs_by_expert(routes):
    return [pairs[:count] for pairs, count in zip(routes.pair_ids, routes.counts, strict=True)]


def route_in_two_launches(*args):
    """Run the kernels that many tokens get, which are too slow to interpret at such a size."""
    with mock.patch("longstride_kernels.moe.route._MAX_COMPARISONS", 0):
        return route.kernel(*args)


in_each_way = pytest.mark.parametrize(
    "operation", [route, Operation(route_in_two_launches, route.reference)], ids=["one", "two"]
)


def defined(routes, *args):
    return pairs_by_expert(routes), routes.topk_weights


@in_each_way
@pytest.mark.parametrize(
    "num_tokens, num_experts, top_k, shared",
    [(1, 128, 8, False), (150, 6, 2, True), (7, 3, 3, False)],
)
def test_route_picks_the_best_experts(compare, operation, num_tokens, num_experts, top_k, shared):
    logits = torch.randn(num_tokens, num_experts)
    routes = compare(operation, logits, top_k, None, shared, defined=defined)
    best = logits.softmax(1).topk(top_k)
    torch.testing.assert_close(routes.topk_weights, best.values)
    assert routes.counts.sum() == routes.num_pairs == num_tokens * (top_k + shared)
    experts = F.pad(best.indices, (0, int(shared)), value=num_experts).flatten()
    for expert, pairs in enumerate(pairs_by_expert(routes)):
        assert (experts[pairs] == expert).all()


@in_each_way
def test_ties_and_nan_get_exactly_their_experts_and_padding_gets_none(compare, operation):
    logits = torch.randn(7, 5).half()
    logits[0], logits[1], logits[2, 1], logits[6] = 1, torch.nan, torch.nan, torch.nan
    logits[3], logits[5, 4] = torch.tensor([0, -200, 3, 3, -torch.inf]), 99
    logits[4] = torch.tensor([-2, -1, -0.0, 0, -3])
    slot_mapping = torch.tensor([0, 7, 8, 9, 4, -1, -1, 3], dtype=torch.int32)
    routes = compare(
        operation, logits, 2, slot_mapping, True,
        defined=lambda r, *_: (pairs_by_expert(r), r.topk_weights[:5]),
    )  # fmt: skip
    assert sorted(torch.cat(pairs_by_expert(routes)).tolist()) == list(range(15))
    assert routes.topk_weights[1:3].isnan().all() and routes.topk_weights[[0, 3]].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("num_tokens", [1, 64, 2100])
def test_route_among_256_experts_and_a_shared_one(compare, num_tokens):
    logits = torch.randn(num_tokens, 256).bfloat16()
    routes = compare(route, logits, 8, None, True, defined=defined)
    assert routes.counts[-1] == num_tokens
