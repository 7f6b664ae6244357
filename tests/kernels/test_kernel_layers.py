import pytest
import torch
from kernel_tables import Round, in_each_dtype, random_tree

from longstride_kernels.activation import silu_mul
from longstride_kernels.linear import linear
from longstride_kernels.norm import add_rms_norm
from longstride_kernels.rope import HeadNorms, rope_and_store


@in_each_dtype
def test_silu_mul(compare, dtype):
    gate_up = 3 * torch.randn(2, 3, 2 * 1100)
    gate_up[0, 0, :2] = torch.tensor([-200, 200])
    assert compare(silu_mul, gate_up.to(dtype)).isfinite().all()


@pytest.mark.parametrize(
    "rows, lines, depth, gated",
    [(1, 192, 320, False), (16, 128, 512, True), (33, 6144, 64, True), (70, 128, 64, True)],
)
def test_linear(compare, device, rows, lines, depth, gated):
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    x, weight = torch.randn(rows, depth), torch.randn(lines, depth) / depth**0.5
    out = compare(linear, x.to(dtype), weight.to(dtype), None, gated)
    assert out.shape == (rows, lines // (1 + gated))


@in_each_dtype
def test_add_rms_norm(compare, dtype):
    x, residual = torch.randn(2, 5, 576).to(dtype)
    x[0], residual[0] = 0, 0
    x[1, 7] = 9000  # Its square overflows fp16.
    weight = torch.randn(576).to(dtype)
    out, total = compare(add_rms_norm, x, residual, weight, 1e-6)
    assert out.isfinite().all() and torch.equal(total, x + residual)


def test_add_rms_norm_of_strided_rows_without_a_residual(compare):
    x = torch.randn(3, 4, 96)[:, 1:]
    out, total = compare(add_rms_norm, x, None, torch.ones(96), 1e-6)
    assert torch.equal(total, x)
    torch.testing.assert_close(out, torch.rms_norm(x, [96], eps=1e-6))


def check_rope(compare, dtype, heads, kv_heads, dim, normed):
    round = Round([(14, 4, []), (200, 1, random_tree(3))], padding=2).laid_out()
    angles = torch.arange(256)[:, None] * 1e4 ** -torch.linspace(0, 1, dim // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = HeadNorms(*torch.randn(2, dim).to(dtype), 1e-6) if normed else None
    qkv = torch.randn(round.rows, (heads + 2 * kv_heads) * dim).to(dtype)
    pool = torch.full((2, round.scratch + round.rows, kv_heads, dim), torch.nan, dtype=dtype)
    compare(
        rope_and_store, qkv, pool, round.batch, table, norms,
        defined=lambda q, *args: (q[: round.live], args),
    )  # fmt: skip
    slots = round.batch.kv_slots[: round.live]
    assert torch.equal(pool[1, slots].flatten(1), qkv[: round.live, -kv_heads * dim :])
    assert pool.isfinite().sum() == 2 * round.live * kv_heads * dim


@in_each_dtype
def test_rope_with_head_norms(compare, dtype):
    check_rope(compare, dtype, heads=9, kv_heads=3, dim=96, normed=True)


@pytest.mark.parametrize(("heads", "dim", "normed"), [(4, 8, False), (0, 128, True)])
def test_rope_without_norms_or_without_queries(compare, heads, dim, normed):
    check_rope(compare, torch.float32, heads, 2, dim, normed)
