"""The default limits fit the memory that there is."""

from pathlib import Path

import pytest
import torch

from longstride.config import Config
from longstride.errors import SetupError
from longstride.models.decoder import Decoder
from longstride.models.drafts import open_draft, target_shape
from longstride.target_worker.sizing import GIB, size_replica
from longstride.worker import memory

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


@pytest.fixture
def size_8b(monkeypatch):
    def size(gib, draft=None, model="qwen3-8b", **options):
        total = int(gib * GIB)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (total - GIB // 2, total))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
        draft = draft and str(SHAPES / f"qwen3-8b-{draft}")
        config = Config(str(SHAPES / model), draft=draft, random_weights=True, **options)
        shape = target_shape(config)
        with torch.device("meta"):
            target = Decoder(shape)
        card = torch.device("cuda", 0)
        return size_replica(config, target, open_draft(config, shape), card, torch.bfloat16)

    return size


@pytest.mark.parametrize("draft", [None, "dflash", "eagle3"])
def test_an_8b_model_starts_on_24_gb_and_has_the_whole_batch_on_80(size_8b, draft):
    small, large = size_8b(23.6, draft), size_8b(79.6, draft)
    assert small.max_model_len >= 4096
    assert small.max_rows >= small.max_logit_rows >= small.max_running_requests >= 32
    assert (large.max_running_requests, large.max_rows, large.max_logit_rows) == (256, 4096, 1024)


def test_limits_that_the_user_sets_do_not_shrink(size_8b):
    replica = size_8b(23.6, max_running_requests=300, max_batch_tokens=4096)
    assert (replica.max_running_requests, replica.max_rows) == (300, 4096)
    assert replica.max_logit_rows >= 300
    with pytest.raises(SetupError, match="too little memory"):
        size_8b(16)


def test_what_fp8_saves_goes_to_the_pool(size_8b):
    flags = [{}, {"quantization": "fp8"}, {"quantization": "fp8", "draft_quantization": "fp8"}]
    wide, target, both = (size_8b(79.6, "dflash", **each).pages for each in flags)
    page, layer = 16 * 41 * 2 * 1024 * 2, 4096 * (6144 + 4096 + 3 * 12288)
    assert (target - wide) * page == pytest.approx(36 * layer, rel=0.01)
    assert (both - target) * page == pytest.approx(5 * layer, rel=0.01)


def test_every_expert_is_budgeted_and_fp8_fits_them_on_48_gb(size_8b):
    with pytest.raises(SetupError, match=r"weights and buffers need (59|60)\.\d GiB"):
        size_8b(44.4, model="qwen3-30b-a3b")
    assert size_8b(44.4, model="qwen3-30b-a3b", quantization="fp8").max_model_len == 40960


def test_a_drafter_is_budgeted_under_any_name_of_the_targets_gpu(size_8b):
    pages = [size_8b(79.6, "dflash", draft_device=name).pages for name in (None, "cuda", "cuda:1")]
    assert pages[0] == pages[1] < pages[2]


@pytest.mark.parametrize(
    ("limit", "stat"),
    [
        ("memory.max", "anon 300\nfile 5000\nshmem 100\n"),
        ("memory/memory.limit_in_bytes", "total_rss 300\ntotal_cache 5000\ntotal_shmem 100\n"),
    ],
)
def test_a_containers_limit_counts_but_its_page_cache_does_not(
    tiny_rig, monkeypatch, tmp_path, limit, stat
):
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    file = tmp_path / limit
    file.parent.mkdir(exist_ok=True)
    file.with_name("memory.stat").write_text(stat)
    file.write_text("max\n")
    assert memory.free_host_memory() > 2**20
    file.write_text("1000\n")
    assert memory.free_host_memory() == 600
    with pytest.raises(SetupError, match="too little memory on cpu"):
        tiny_rig()
