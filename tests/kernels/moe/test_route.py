import pytest
import torch

from longstride_kernels.moe.route import route


def pairs_by_expert(routes):
    return [pairs[:count] for pairs, count in zip(routes.pair_ids, routes.counts, strict=True)]


@pytest.mark.parametrize("num_tokens, num_experts, top_k", [(1, 128, 8), (150, 6, 2), (7, 3, 3)])
def test_route_picks_the_best_experts(compare, num_tokens, num_experts, top_k):
    logits = torch.randn(num_tokens, num_experts)
    routes = compare(
        route, logits, top_k, None, defined=lambda r, *_: (pairs_by_expert(r), r.topk_weights)
    )
    best = logits.softmax(1).topk(top_k)
    torch.testing.assert_close(routes.topk_weights, best.values)
    assert routes.counts.sum() == num_tokens * top_k
    for expert, pairs in enumerate(pairs_by_expert(routes)):
        assert (best.indices.flatten()[pairs] == expert).all()


def test_ties_and_nan_get_exactly_their_experts_and_padding_gets_none(compare):
    logits = torch.randn(6, 5).half()
    logits[0], logits[1], logits[2, 1], logits[5] = 1, torch.nan, torch.nan, torch.nan
    logits[3], logits[4, 4] = torch.tensor([0, -200, 3, 3, -torch.inf]), 99
    slot_mapping = torch.tensor([0, 7, 8, 9, -1, -1, 3], dtype=torch.int32)
    routes = compare(
        route,
        logits,
        2,
        slot_mapping,
        defined=lambda r, *_: (pairs_by_expert(r), r.topk_weights[:4]),
    )
    assert sorted(torch.cat(pairs_by_expert(routes)).tolist()) == list(range(8))
    assert routes.topk_weights[1:3].isnan().all() and routes.topk_weights[[0, 3]].isfinite().all()
