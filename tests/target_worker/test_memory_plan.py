"""The default limits fit the memory that there is."""

import json
import logging
from functools import partial

import pytest
import torch

from longstride.config import Config
from longstride.drafters.registry import open_drafter, target_config
from longstride.errors import SetupError
from longstride.layers.parallel import TensorParallel
from longstride.models.registry import build_model
from longstride.target_worker import memory_plan
from longstride.target_worker.buffer_sizes import target_buffer_bytes
from longstride.target_worker.memory_plan import GIB, plan_memory
from longstride.v1.rank_pb2 import DeviceMemory
from longstride.worker import memory
from tests.support.paths import SHAPES


@pytest.fixture
def size_8b(monkeypatch):
    def size(gib, draft=None, model="qwen3-8b", others=(), device="cuda:0", **options):
        """`others` holds the GiB and the kind of each further rank's device."""
        total = int(gib * GIB)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (total - GIB // 2, total))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
        monkeypatch.setattr(memory_plan, "free_host_memory", lambda: total)
        draft = draft and str(SHAPES / f"qwen3-8b-{draft}" if isinstance(draft, str) else draft)
        tp = 1 + len(others)
        config = Config(str(SHAPES / model), draft=draft, random_weights=True, tp=tp, **options)
        shape = target_config(config)
        target, *shards = (build_model(shape, TensorParallel(rank, tp)) for rank in range(tp))
        supplies = [
            DeviceMemory(
                device=f"cuda:{i}", device_name=kind, free_bytes=n * GIB, total_bytes=n * GIB
            )
            for i, (n, kind) in enumerate(others, 1)
        ]
        where, rest = torch.device(device), list(zip(shards, supplies, strict=True))
        return plan_memory(config, target, open_drafter(config, shape), where, torch.bfloat16, rest)

    return size


@pytest.mark.parametrize("draft", [None, "dflash", "eagle3"])
def test_an_8b_model_starts_on_24_gb_and_has_the_whole_batch_on_80(size_8b, draft):
    small, large = size_8b(23.6, draft), size_8b(79.6, draft)
    assert small.max_model_len >= 4096
    assert small.max_batch_tokens >= small.max_logit_rows >= small.max_running_requests >= 32
    assert (large.max_running_requests, large.max_batch_tokens, large.max_logit_rows) == (
        256,
        4096,
        1024,
    )


def test_limits_that_the_user_sets_do_not_shrink(size_8b):
    replica = size_8b(23.6, max_running_requests=300, max_batch_tokens=4096)
    assert (replica.max_running_requests, replica.max_batch_tokens) == (300, 4096)
    assert replica.max_logit_rows >= 300
    with pytest.raises(SetupError, match="too little memory"):
        size_8b(16)


def test_what_fp8_saves_goes_to_the_pool(size_8b):
    flags = [{}, {"quantization": "fp8"}, {"quantization": "fp8", "draft_quantization": "fp8"}]
    wide, target, both = (size_8b(79.6, "dflash", **each).pages for each in flags)
    page, layer = 16 * 41 * 2 * 1024 * 2, 4096 * (6144 + 4096 + 3 * 12288)
    assert (target - wide) * page == pytest.approx(36 * layer, rel=0.01)
    fc, head_copy = 5 * 4096 * 4096, 151936 * 4096
    assert (both - target) * page == pytest.approx(5 * layer + fc - head_copy, rel=0.01)


def test_every_expert_is_budgeted_and_fp8_fits_them_on_48_gb(size_8b):
    with pytest.raises(SetupError, match=r"weights and buffers need (59|60)\.\d GiB"):
        size_8b(44.4, model="qwen3-30b-a3b")
    assert size_8b(44.4, model="qwen3-30b-a3b", quantization="fp8").max_model_len == 40960


def test_a_drafter_is_budgeted_under_any_name_of_the_targets_gpu(size_8b):
    pages = [size_8b(79.6, "dflash", draft_device=name).pages for name in (None, "cuda", "cuda:1")]
    assert pages[0] == pages[1] < pages[2]


def test_the_tightest_rank_sets_the_pool_and_only_rank_0_has_the_drafter(size_8b):
    def pages(first, second, draft):
        return size_8b(first, draft, others=[(second, "card")]).pages

    assert pages(80, 80, "dflash") > 2 * size_8b(80, "dflash").pages * 0.85
    assert pages(80, 80, "dflash") == pages(80, 140, "dflash") < pages(80, 80, None)
    assert pages(80, 24, "dflash") == pages(140, 24, "dflash") < pages(80, 80, "dflash") / 3
    assert pages(80, 24, "dflash") == pages(80, 24, "eagle3")
    assert size_8b(44.4, model="qwen3-30b-a3b", others=[(44, "card")]).max_model_len == 40960
    with pytest.raises(SetupError, match="too little memory on cuda:1"):
        pages(80, 8, None)
    with pytest.raises(SetupError, match="one kind, but cuda:0 is card and cuda:1 is other"):
        size_8b(80, others=[(80, "other")])


def test_ranks_on_a_cpu_share_its_memory(size_8b):
    assert size_8b(64, device="cpu", others=[(64, "")]).pages > 1000
    with pytest.raises(SetupError, match="too little memory on cpu"):
        size_8b(28, device="cpu", others=[(28, "")])


def rewritten(folder, model, **settings):
    config = json.loads((SHAPES / model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.fixture
def size_27b(size_8b):
    return partial(size_8b, draft=SHAPES / "qwen3.8-27b-dflash2", model="qwen3.8-27b")


@pytest.mark.parametrize(
    ("gib", "options", "running", "snapshots", "tokens"),
    [
        (139.8, {}, 64, 64, 300_000),
        (139.8, {"kv_tokens": 262144, "max_running_requests": 128}, 128, 100, 262144),
        (79.6, {}, 16, 16, 65536),
        (79.6, {"max_model_len": 131072}, 8, 8, 131072),
        (79.6, {"others": [(79, "card")]}, 64, 64, 262144),
        (44.4, {"quantization": "fp8"}, 8, 8, 32768),
        (256, {"device": "cpu"}, 32, 16, 262144),
    ],
)
def test_a_hybrid_gets_states_snapshots_and_pages(
    size_27b, gib, options, running, snapshots, tokens
):
    replica = size_27b(gib, **options)
    assert replica.max_trees >= running and replica.max_logit_rows >= 8 * running
    assert replica.snapshots >= snapshots and replica.pages * replica.page_size >= tokens
    if not options:
        state = sum(spec.bytes_per_request for spec in replica.caches)
        states = (replica.max_running_requests + replica.snapshots) * state
        pages = replica.pages * replica.page_size * sum(s.bytes_per_token for s in replica.caches)
        assert states <= pages < 0.9 * gib * GIB - states - 55 * GIB


def test_the_log_and_errors_name_states_and_snapshots(size_27b, caplog):
    with caplog.at_level(logging.INFO):
        size_27b(139.8, max_running_requests=64, state_snapshots=0)
    assert "64 running requests in 9.4 GiB, and 0 snapshots" in caplog.text
    assert "the prefix cache is off" in caplog.text
    with pytest.raises(SetupError, match=r"states 18\.7 GiB \(--max-running-requests 128\)"):
        size_27b(79.6, max_running_requests=128)
    with pytest.raises(SetupError, match=r"snapshots 29\.\d GiB \(--state-snapshots 200\)"):
        size_27b(79.6, state_snapshots=200)


def test_a_hybrids_trees_have_no_state_for_each_node(size_27b):
    model = build_model(target_config(Config(str(SHAPES / "qwen3.8-27b"))))
    chain, tree = (
        size_27b(139.8, max_running_requests=1, speculative_num_draft_tokens=n) for n in (2, 64)
    )
    narrow, wide = (target_buffer_bytes(each, model, torch.bfloat16) for each in (chain, tree))
    assert 0 < wide - narrow < 3 * tree.caches[0].bytes_per_request  # with 62 more rows of logits


def test_yarn_as_qwen3s_card_gives_it_reaches_131072_tokens(size_8b, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    model = rewritten(tmp_path, "qwen3-8b", rope_scaling=yarn, max_position_embeddings=40960)
    assert size_8b(79.6, model=model, max_model_len=131072).max_model_len == 131072
    with pytest.raises(SetupError, match="exceeds the model's 131072"):
        size_8b(79.6, model=model, max_model_len=131073)


def test_a_cpu_budgets_attentions_masks_and_shortens_only_a_default_context(size_8b, tmp_path):
    model = rewritten(tmp_path, "tiny", max_position_embeddings=131072)
    options = {"model": model, "device": "cpu", "max_batch_tokens": 512}
    assert size_8b(4, **options).max_model_len == 131072
    assert 16384 < size_8b(0.5, **options).max_model_len < GIB / 2 / (12 * 512)
    assert size_8b(0.5, max_model_len=32768, **options).max_model_len == 32768
    with pytest.raises(SetupError, match="too little memory on cpu"):
        size_8b(0.5, max_model_len=131072, **options)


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
