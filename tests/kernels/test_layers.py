import pytest
import torch

from longstride_kernels.attention.paged import paged_attention
from longstride_kernels.attention.rope import QKNorm, rope_and_store
from longstride_kernels.elementwise.activation import silu_mul
from longstride_kernels.elementwise.combine import SplitK, reduce_split_k
from longstride_kernels.elementwise.norm import add_rms_norm
from longstride_kernels.gemm.linear import gemm
from tests.kernels.tables import Round, in_each_dtype, random_tree


@in_each_dtype
def test_silu_mul(compare, dtype):
    gate_up = 3 * torch.randn(2, 3, 2 * 1100)
    gate_up[0, 0, :2] = torch.tensor([-200, 200])
    assert compare(silu_mul, gate_up.to(dtype)).isfinite().all()


@pytest.mark.parametrize(
    "rows, lines, depth, form, biased, parts",
    [
        (1, 192, 320, "whole", False, 1),
        (3, 72, 4096, "whole", True, 1),  # split, and combined
        (16, 128, 512, "gated", False, 1),
        (2, 200, 960, "heads", True, 4),  # The last part is shorter.
        (33, 200, 960, "heads", True, 4),
        (32, 200, 960, "heads", True, 4),  # in bulk, from here on
        (128, 64, 512, "parts", False, 2),
        (256, 64, 512, "parts", False, 2),
        (32, 4288, 64, "parts", False, 1),  # tiles of 128 lines
        (64, 208, 72, "gated", True, 1),
        (128, 17024, 64, "gated", True, 1),  # tiles of 192, the last one cut short
        (130, 128, 64, "gated", False, 1),  # cuBLAS
    ],
)
def test_products(compare, device, rows, lines, depth, form, biased, parts):
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    x, weight = torch.randn(rows, depth), torch.randn(lines, depth) / depth**0.5
    bias = torch.randn(lines).to(dtype) if biased else None
    out = compare(
        gemm,
        x.to(dtype),
        weight.to(dtype),
        bias,
        form,
        defined=lambda y, *args: (reduce_split_k(y), args),
    )
    assert reduce_split_k(out).shape == (rows, lines // (1 + (form == "gated")))
    if device == "cpu":  # Other cards than Hopper leave these to cuBLAS.
        assert (out.values.shape[1] if isinstance(out, SplitK) else 1) == parts


@in_each_dtype
def test_add_rms_norm(compare, dtype):
    x, residual = torch.randn(2, 5, 576).to(dtype)
    x[0], residual[0] = 0, 0
    x[1, 7] = 9000  # Its square overflows fp16.
    weight = torch.randn(576).to(dtype)
    out, total = compare(add_rms_norm, x, residual, weight, 1e-6)
    assert out.isfinite().all() and torch.equal(total, x + residual)


def test_add_rms_norm_adds_the_parts_of_a_product(compare):
    parts, residual = torch.randn(2, 4, 3, 96), torch.randn(2, 4, 96)
    _, total = compare(add_rms_norm, SplitK(parts), residual, torch.randn(96), 1e-6)
    torch.testing.assert_close(total, parts.sum(2) + residual)


def test_add_rms_norm_of_strided_rows_without_a_residual(compare):
    x = torch.randn(3, 4, 96)[:, 1:]
    out, total = compare(add_rms_norm, x, None, torch.ones(96), 1e-6)
    assert torch.equal(total, x)
    torch.testing.assert_close(out, torch.rms_norm(x, [96], eps=1e-6))


def check_rope(compare, dtype, heads, kv_heads, dim, normed, split=False):
    round = Round([(14, 4, []), (200, 1, random_tree(3))], padding=2).laid_out()
    angles = torch.arange(256)[:, None] * 1e4 ** -torch.linspace(0, 1, dim // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = QKNorm(*torch.randn(2, dim).to(dtype), 1e-6) if normed else None
    qkv = torch.randn(round.num_tokens, (heads + 2 * kv_heads) * dim).to(dtype)
    pool = torch.full((2, round.scratch + round.num_tokens, kv_heads, dim), torch.nan, dtype=dtype)
    given = SplitK(qkv[:, None].repeat(1, 2, 1) / 2) if split else qkv
    compare(
        rope_and_store, given, pool, round.batch, table, norms,
        defined=lambda q, *args: (q[: round.live], args),
    )  # fmt: skip
    slots = round.batch.slot_mapping[: round.live]
    assert torch.equal(pool[1, slots].flatten(1), qkv[: round.live, -kv_heads * dim :])
    assert pool.isfinite().sum() == 2 * round.live * kv_heads * dim


@in_each_dtype
def test_rope_with_head_norms(compare, dtype):
    check_rope(compare, dtype, heads=9, kv_heads=3, dim=96, normed=True)


@pytest.mark.parametrize(("heads", "dim", "normed"), [(4, 8, False), (0, 128, True)])
def test_rope_without_norms_or_without_queries(compare, heads, dim, normed):
    check_rope(compare, torch.float32, heads, 2, dim, normed)


def test_rope_adds_the_parts_of_a_product(compare):
    check_rope(compare, torch.float32, heads=6, kv_heads=3, dim=16, normed=True, split=True)


def test_a_value_that_overflows_spoils_only_the_rows_that_see_it(run_kernel):
    round = Round([(0, 2, []), (0, 1, [(1, 0), (2, 0), (3, 1)])], padding=0).laid_out()
    qkv, table = torch.randn(round.num_tokens, 3 * 16).half(), torch.rand(256, 16)
    qkv[3, -1] = torch.inf  # the first draft, which is the parent of the last
    pool = torch.zeros(2, round.scratch + round.num_tokens, 1, 16).half()
    q = run_kernel(rope_and_store.kernel, qkv, pool, round.batch, table, None)
    out = run_kernel(paged_attention.kernel, q, pool, round.batch, round.requests, 0, True)
    assert out.isfinite().all(2)[:, 0].tolist() == [True, True, True, False, True, False]
