import pytest
import torch

from longstride_kernels.attention.paged import paged_attention
from longstride_kernels.attention.rope import QKNorm, rope_and_store
from longstride_kernels.elementwise.combine import SplitK
from tests.kernels.builders import Round, in_each_dtype, random_tree
from tests.kernels.interpreter import tensors


def check_rope(
    compare, dtype, num_heads, num_kv_heads, head_dim, has_norm, split_k=False, as_qwen3_5=False
):
    """Qwen3.5 rotates a quarter of each head, and has zero-centered norms and output gates."""
    round = Round([(14, 4, []), (200, 1, random_tree(3))], padding=2).prepare()
    angles = torch.arange(256)[:, None] * 1e4 ** -torch.linspace(
        0, 1, head_dim // (8 if as_qwen3_5 else 2)
    )
    cos_sin_cache = torch.cat([angles.cos(), angles.sin()], dim=1)
    qk_norm = QKNorm(*torch.randn(2, head_dim).to(dtype), 1e-6, as_qwen3_5) if has_norm else None
    num_q_heads = 2 * num_heads if as_qwen3_5 else num_heads
    qkv = torch.randn(round.num_tokens, (num_q_heads + 2 * num_kv_heads) * head_dim).to(dtype)
    kv_cache = torch.full(
        (2, round.scratch_start + round.num_tokens, num_kv_heads, head_dim), torch.nan, dtype=dtype
    )
    gemm_output = SplitK(qkv[:, None].repeat(1, 2, 1) / 2) if split_k else qkv
    compare(
        rope_and_store, gemm_output, kv_cache, round.batch, cos_sin_cache, qk_norm, as_qwen3_5,
        defined=lambda out, *args: ([x[: round.num_unpadded] for x in tensors(out)], args),
    )  # fmt: skip
    slots = round.batch.slot_mapping[: round.num_unpadded]
    assert torch.equal(
        kv_cache[1, slots].flatten(1), qkv[: round.num_unpadded, -num_kv_heads * head_dim :]
    )
    assert kv_cache.isfinite().sum() == 2 * round.num_unpadded * num_kv_heads * head_dim


@in_each_dtype
def test_rope_with_qk_norm(compare, dtype):
    check_rope(compare, dtype, num_heads=9, num_kv_heads=3, head_dim=96, has_norm=True)


@pytest.mark.parametrize(("num_heads", "head_dim", "has_norm"), [(4, 8, False), (0, 128, True)])
def test_rope_without_norms_or_without_queries(compare, num_heads, head_dim, has_norm):
    check_rope(compare, torch.float32, num_heads, 2, head_dim, has_norm)


@pytest.mark.parametrize("as_qwen3_5", [False, True])
def test_rope_reduces_split_k(compare, as_qwen3_5):
    shape = {"num_heads": 6, "num_kv_heads": 3, "head_dim": 16, "as_qwen3_5": as_qwen3_5}
    check_rope(compare, torch.float32, **shape, has_norm=True, split_k=True)


@in_each_dtype
@pytest.mark.parametrize(("num_heads", "head_dim"), [(6, 256), (0, 24)])
def test_partial_rope_with_zero_centered_norms_and_gates(compare, dtype, num_heads, head_dim):
    check_rope(compare, dtype, num_heads, 2, head_dim, has_norm=True, as_qwen3_5=True)


def test_a_value_that_overflows_reaches_only_the_rows_that_see_it(run_kernel):
    round = Round([(0, 2, []), (0, 1, [(1, 0), (2, 0), (3, 1)])], padding=0).prepare()
    qkv, cos_sin_cache = torch.randn(round.num_tokens, 3 * 16).half(), torch.rand(256, 16)
    qkv[3, -1] = torch.inf  # the first draft, which is the parent of the last
    kv_cache = torch.zeros(2, round.scratch_start + round.num_tokens, 1, 16).half()
    q, _ = run_kernel(rope_and_store.kernel, qkv, kv_cache, round.batch, cos_sin_cache, None)
    out = run_kernel(paged_attention.kernel, q, kv_cache, round.batch, round.requests, 0, True)
    assert out.isfinite().all(2)[:, 0].tolist() == [True, True, True, False, True, False]
