from typing import NamedTuple

import pytest
import torch

from longstride_kernels.attention.paged import paged_attention
from tests.kernels.builders import NUM_ENTRIES, Round, chain, ints, path_to, random_tree


class AttentionShape(NamedTuple):
    page_size: int
    num_kv_heads: int
    queries_per_kv: int
    head_dim: int
    window: int = 0
    gated: bool = False


SHAPES = [
    AttentionShape(page_size=16, num_kv_heads=2, queries_per_kv=4, head_dim=128),
    AttentionShape(page_size=3, num_kv_heads=2, queries_per_kv=3, head_dim=96, window=70),
    AttentionShape(page_size=1, num_kv_heads=1, queries_per_kv=1, head_dim=8, window=3),
    AttentionShape(page_size=16, num_kv_heads=1, queries_per_kv=3, head_dim=64),
    AttentionShape(page_size=16, num_kv_heads=1, queries_per_kv=6, head_dim=256, gated=True),
]


# Each pair costs a compile, so a GPU runs every shape only in the dtype that it serves.
in_each_shape = pytest.mark.parametrize(
    ("device", "dtype", "shape"),
    [("cpu", dtype, shape) for dtype in (torch.float32, torch.float16) for shape in SHAPES]
    + [
        pytest.param("cuda", dtype, shape, marks=pytest.mark.gpu)
        for dtype, shape in [(torch.float32, SHAPES[1]), (torch.float16, SHAPES[3])]
        + [(torch.bfloat16, shape) for shape in SHAPES]
    ],
    ids=lambda value: (
        "-".join(map(str, value)) if isinstance(value, AttentionShape) else str(value)
    ),
)


def keys_of_rows(round):
    """Yield each row's position, with the (position, slot) of each key on its path."""
    for entry, (start, chunk_len, tree) in enumerate(round.specs):
        keys = [(position, round.kv_slot(entry, position)) for position in range(start + chunk_len)]
        for position in range(start, start + chunk_len):
            yield position, keys[: position + 1]
        scratch_start = int(round.batch.scratch_starts[entry])
        for node in range(1, len(tree) + 1):
            path = enumerate(path_to(tree, node)[1:], start + chunk_len)
            drafted = [(position, scratch_start + ancestor - 1) for position, ancestor in path]
            yield drafted[-1][0], keys + drafted


def check_attention(compare, round, rows, shape, dtype, causal=True, max_query_len=None):
    """Compare the kernel with the reference, and with a float64 softmax over each row's keys."""
    # Pages behind the window may have been freed, so like unwritten slots they hold NaN.
    window = shape.window or torch.inf
    written = sorted({slot for at, keys in rows for key_at, slot in keys if at - key_at < window})
    kv_cache = torch.full(
        (2, round.scratch_start + round.num_tokens, shape.num_kv_heads, shape.head_dim), torch.nan
    )
    kv_cache[:, written] = torch.randn(2, len(written), shape.num_kv_heads, shape.head_dim)
    # Sharp scores make a single wrong key show.
    q = 3 * torch.randn(round.num_tokens, shape.num_kv_heads * shape.queries_per_kv, shape.head_dim)
    q[len(rows) :] = torch.nan
    q, kv_cache = q.to(dtype), kv_cache.to(dtype)
    gate = torch.rand_like(q) if shape.gated else None
    out = compare(
        paged_attention, q, kv_cache, round.batch, round.requests, shape.window, causal, gate,
        max_query_len, defined=lambda out, *args: (out[: len(rows)], args),
    )  # fmt: skip

    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    for row, (position, keys) in list(enumerate(rows))[:: len(rows) // 256 + 1]:
        visible_slots = [
            slot
            for key_pos, slot in keys
            if not shape.window or abs(position - key_pos) < shape.window
        ]
        k, v = kv_cache[:, visible_slots].double().repeat_interleave(shape.queries_per_kv, dim=2)
        weights = (torch.einsum("hd,khd->hk", q[row].double(), k) * shape.head_dim**-0.5).softmax(1)
        expected = torch.einsum("hk,khd->hd", weights, v)
        if shape.gated:
            expected *= gate[row].double()
        assert (out[row] - expected).abs().max() < tolerance, f"row {row}"


@in_each_shape
def test_a_batch_of_prefill_decoding_and_trees(compare, dtype, shape):
    specs = [
        (130, 1, random_tree(40)),
        (5, 0, []),
        (0, 1, chain(range(6))),
        (0, 67, []),
        (63, 1, []),
        (64, 1, []),
        (121, 23, []),
    ]
    round = Round(specs, shape.page_size).prepare()
    check_attention(compare, round, list(keys_of_rows(round)), shape, dtype)


@in_each_shape
def test_few_rows_are_split_over_a_long_context(compare, dtype, shape):
    specs = [(509, 1, random_tree(5)), (2, 1, [])]
    round = Round(specs, shape.page_size, max_len=528, padding=2).prepare()
    check_attention(compare, round, list(keys_of_rows(round)), shape, dtype)


def test_each_request_is_split_by_the_length_of_its_context(compare):
    specs = [(70, 1, []), (2400, 1, chain(range(2))), (3, 1, []), (900, 1, [])]
    round = Round(specs, max_len=2416, padding=1).prepare()
    check_attention(compare, round, list(keys_of_rows(round)), SHAPES[3], torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    "specs",
    [(20, 600, []), (20, 1100, []), (4000, 1, chain(range(15)))],
    ids=["unsplit", "prefill", "split"],
)
@pytest.mark.parametrize(
    "shape",
    [AttentionShape(16, 8, 4, 128), AttentionShape(16, 2, 8, 256, gated=True)],
    ids=["128", "256"],
)
def test_at_sizes_that_fill_a_gpu(compare, specs, shape):
    """The other tests' passes are so small that a GPU splits them all."""
    round = Round([specs] + [(40, 1, [])] * 7, max_len=4096, padding=0).prepare()
    check_attention(compare, round, list(keys_of_rows(round)), shape, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_one_row_with_heads_of_256_takes_the_most_splits(compare):
    round = Round([(4090, 1, [])], max_len=4096, padding=0).prepare()
    check_attention(compare, round, list(keys_of_rows(round)), SHAPES[4], torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("max_query_len", [1, 16])
def test_the_tiles_for_short_entries(compare, max_query_len):
    specs = [(start, 1, random_tree(max_query_len - 1)) for start in (3000, 0, 31, 32, 700)]
    round = Round(specs, max_len=3024).prepare()
    rows = list(keys_of_rows(round))
    check_attention(compare, round, rows, SHAPES[4], torch.bfloat16, max_query_len=max_query_len)


def test_pages_that_hold_several_runs_of_keys(compare):
    round = Round([(200, 1, random_tree(3)), (70, 30, [])], page_size=48).prepare()
    shape = AttentionShape(page_size=48, num_kv_heads=2, queries_per_kv=2, head_dim=16)
    check_attention(compare, round, list(keys_of_rows(round)), shape, torch.float16)


def test_more_tiles_than_the_launch_has_programs(compare):
    specs = [(entry * 3, 1, []) for entry in range(NUM_ENTRIES)]
    round = Round(specs, page_size=3, padding=0).prepare()
    check_attention(compare, round, list(keys_of_rows(round)), SHAPES[1], torch.float32)


def test_a_pass_of_padding_alone(compare):
    round = Round([], page_size=3).prepare()
    check_attention(compare, round, [], SHAPES[1], torch.float32)


@pytest.mark.parametrize(("causal", "window"), [(False, 0), (False, 5), (True, 5)])
def test_blocks_of_mask_tokens(compare, causal, window):
    """In DFlash's batch, every row is in the scratch and all entries share one mask."""
    starts, block = [140, 0, 3], 70
    round = Round([(start, block, []) for start in starts]).prepare()
    offsets = torch.arange(block)
    distances = offsets[:, None] - offsets
    mask = torch.where(distances >= 0, distances + 1, distances - 1).to(torch.int8)
    round.batch = round.batch._replace(
        paged_lens=ints(starts),
        scratch_starts=round.scratch_start + round.batch.query_starts,
        scratch_lens=round.batch.query_lens,
        mask=mask.expand(len(starts), -1, -1),
    )
    rows = []
    for entry, start in enumerate(starts):
        keys = [(position, round.kv_slot(entry, position)) for position in range(start)]
        keys += [(start + i, round.scratch_start + entry * block + i) for i in range(block)]
        rows += [(start + i, keys[: start + i + 1] if causal else keys) for i in range(block)]
    check_attention(
        compare, round, rows, AttentionShape(16, 1, 1, 64, window), torch.float16, causal
    )
