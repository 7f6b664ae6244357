from typing import NamedTuple

import pytest
import torch

from longstride_kernels.attention.paged import paged_attention
from tests.kernels.tables import ENTRIES, Round, chain, ints, lineage, random_tree


class ModelConfig(NamedTuple):
    page_size: int
    kv_heads: int
    group: int
    dim: int
    window: int = 0


SHAPES = [
    ModelConfig(page_size=16, kv_heads=2, group=4, dim=128),
    ModelConfig(page_size=3, kv_heads=2, group=3, dim=96, window=70),
    ModelConfig(page_size=1, kv_heads=1, group=1, dim=8, window=3),
    ModelConfig(page_size=16, kv_heads=1, group=3, dim=64),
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
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, ModelConfig) else str(value),
)


def keys_of_rows(round):
    """For each row: its position, and the (position, pool slot) of each key on its path."""
    for entry, (start, chunk, tree) in enumerate(round.work):
        keys = [(position, round.kv_slot(entry, position)) for position in range(start + chunk)]
        for position in range(start, start + chunk):
            yield position, keys[: position + 1]
        scratch = int(round.batch.scratch_starts[entry])
        for node in range(1, len(tree) + 1):
            path = enumerate(lineage(tree, node)[1:], start + chunk)
            drafted = [(position, scratch + above - 1) for position, above in path]
            yield drafted[-1][0], keys + drafted


def check(compare, round, rows, shape, dtype, causal=True):
    """Against the reference, and against softmax in float64 over each row's own list of keys."""
    written = sorted({slot for _, keys in rows for _, slot in keys})
    pool = torch.full((2, round.scratch + round.num_tokens, shape.kv_heads, shape.dim), torch.nan)
    pool[:, written] = torch.randn(2, len(written), shape.kv_heads, shape.dim)
    # Sharp scores make a single wrong key show.
    q = 3 * torch.randn(round.num_tokens, shape.kv_heads * shape.group, shape.dim)
    q[len(rows) :] = torch.nan
    q, pool = q.to(dtype), pool.to(dtype)
    out = compare(
        paged_attention, q, pool, round.batch, round.requests, shape.window, causal,
        defined=lambda out, *args: (out[: len(rows)], args),
    )  # fmt: skip

    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    for row, (position, keys) in list(enumerate(rows))[:: len(rows) // 256 + 1]:
        near = [slot for at, slot in keys if not shape.window or abs(position - at) < shape.window]
        k, v = pool[:, near].double().repeat_interleave(shape.group, dim=2)
        weights = (torch.einsum("hd,khd->hk", q[row].double(), k) * shape.dim**-0.5).softmax(1)
        expected = torch.einsum("hk,khd->hd", weights, v)
        assert (out[row] - expected).abs().max() < tolerance, f"row {row}"


@in_each_shape
def test_a_batch_of_prefill_decoding_and_trees(compare, dtype, shape):
    work = [
        (130, 1, random_tree(40)),
        (5, 0, []),
        (0, 1, chain(range(6))),
        (0, 67, []),
        (63, 1, []),
        (64, 1, []),
        (121, 23, []),
    ]
    round = Round(work, shape.page_size).laid_out()
    check(compare, round, list(keys_of_rows(round)), shape, dtype)


@in_each_shape
def test_few_rows_are_split_over_a_long_context(compare, dtype, shape):
    work = [(509, 1, random_tree(5)), (2, 1, [])]
    round = Round(work, shape.page_size, context=528, padding=2).laid_out()
    check(compare, round, list(keys_of_rows(round)), shape, dtype)


def test_each_request_is_split_by_the_length_of_its_context(compare):
    work = [(70, 1, []), (2400, 1, chain(range(2))), (3, 1, []), (900, 1, [])]
    round = Round(work, context=2416, padding=1).laid_out()
    check(compare, round, list(keys_of_rows(round)), SHAPES[3], torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    "work",
    [(20, 600, []), (20, 1100, []), (4000, 1, chain(range(15)))],
    ids=["whole", "prefill", "split"],
)
def test_at_sizes_that_fill_a_gpu(compare, work):
    """The passes above are so small that a GPU splits them all."""
    round = Round([work] + [(40, 1, [])] * 7, context=4096, padding=0).laid_out()
    check(compare, round, list(keys_of_rows(round)), ModelConfig(16, 8, 4, 128), torch.bfloat16)


def test_more_tiles_than_the_launch_has_programs(compare):
    work = [(entry * 3, 1, []) for entry in range(ENTRIES)]
    round = Round(work, page_size=3, padding=0).laid_out()
    check(compare, round, list(keys_of_rows(round)), SHAPES[1], torch.float32)


def test_a_pass_of_padding_alone(compare):
    round = Round([], page_size=3).laid_out()
    check(compare, round, [], SHAPES[1], torch.float32)


@pytest.mark.parametrize(("causal", "window"), [(False, 0), (False, 5), (True, 5)])
def test_blocks_of_masks(compare, causal, window):
    """DFlash's batch: every row is in the scratch, and all entries share one mask."""
    starts, block = [140, 0, 3], 70
    round = Round([(start, block, []) for start in starts]).laid_out()
    offsets = torch.arange(block)
    distances = offsets[:, None] - offsets
    mask = torch.where(distances >= 0, distances + 1, distances - 1).to(torch.int8)
    round.batch = round.batch._replace(
        paged_lens=ints(starts),
        scratch_starts=round.scratch + round.batch.query_starts,
        scratch_lens=round.batch.query_lens,
        mask=mask.expand(len(starts), -1, -1),
    )
    rows = []
    for entry, start in enumerate(starts):
        keys = [(position, round.kv_slot(entry, position)) for position in range(start)]
        keys += [(start + i, round.scratch + entry * block + i) for i in range(block)]
        rows += [(start + i, keys[: start + i + 1] if causal else keys) for i in range(block)]
    check(compare, round, rows, ModelConfig(16, 1, 1, 64, window), torch.float16, causal)
