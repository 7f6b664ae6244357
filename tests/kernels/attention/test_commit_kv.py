import pytest
import torch

from longstride_kernels.attention.commit_kv import commit_kv
from tests.kernels.builders import ACCEPTED_PATH, accepted_round, in_each_dtype


def check_commit(compare, page_size, dtype):
    round = accepted_round(page_size)
    kv_cache = torch.randn(2, 2, round.scratch_start + round.num_tokens, 3, 8).to(dtype)
    expected = kv_cache.clone()
    for position, node in enumerate(ACCEPTED_PATH[1:], 13):
        expected[:, :, round.kv_slot(0, position)] = kv_cache[:, :, round.scratch_start + node]
    compare(commit_kv, kv_cache, round.requests, round.batch, round.accepted, round.paths, 5)
    assert torch.equal(kv_cache, expected)


@in_each_dtype
def test_commit_kv_moves_the_path_across_a_page_edge(compare, dtype):
    check_commit(compare, 16, dtype)


@pytest.mark.parametrize("page_size", [1, 3])
def test_commit_kv_with_small_pages(compare, page_size):
    check_commit(compare, page_size, torch.float32)
