"""Random jobs, cancellations and failures against a device that checks each page and state."""

import random

import pytest

from longstride.config import Config
from longstride.rpc.metrics import REGISTRY
from longstride.scheduler import admission, snapshot_planner, waiting
from longstride.v1.job_pb2 import FINISH_ERROR
from tests.scheduler.simulated_device import (
    FULL,
    RECURRENT,
    VOCAB_SIZE,
    Simulation,
    expected_output,
    random_tokens,
    sliding,
)


def random_simulation(rng, **fields):
    context = rng.choice([12, 40, 100])
    config = Config(
        "model",
        disable_overlap_schedule=rng.random() < 0.2,
        speculative_num_draft_tokens=rng.choice([None, None, 1, 6]),
    )
    return Simulation(
        config,
        rng,
        failure_rate=rng.choice([0, 0.02]),
        max_model_len=context,
        pages=-(-context // fields["page_size"]) * rng.choice([1, 1, 2, 4]),
        max_running_requests=rng.choice([1, 3, 12]),
        max_batch_tokens=rng.choice([2, 8, 64]),
        max_logit_rows=rng.choice([2, 9, 64]),
        max_nodes=rng.choice([1, 4, 32]),
        max_run=rng.choice([1, 2, 5]),
        device_type=rng.choice(["cpu", "cuda"]),
        **fields,
    )


def submit_random_job(sim, rng):
    context = sim.replica.max_model_len
    # Most prompts start like an earlier conversation, output included.
    other = rng.choice(list(sim.runs)) if sim.runs else None
    earlier = [*other.prompt.tokens, *other.output] if other else []
    shared = earlier[: rng.choice([0, rng.randint(0, len(earlier)), len(earlier)])]
    tail = random_tokens(rng.choice([0, 1, rng.randrange(context // 2)]), rng.random())
    prompt = (shared + tail)[: context - 1] or [0]
    room = context - len(prompt)
    sim.submit_call(
        [prompt, prompt[::-1]][: rng.choice([1, 1, 1, 2])],
        rng.choice([1, 1, 1, 2, 5]),
        rng.choice([1, rng.randint(1, room), room]),
        grammar=rng.choice(["", "", "slow"]),
        cache_salt=rng.choice([b"", b"", b"", b"other"]),
        speculation=rng.random() < 0.8,
        stop_token_ids=[rng.randrange(VOCAB_SIZE)] if rng.random() < 0.3 else [],
        prompt_logprobs=0 if rng.random() < 0.2 else None,
        tenant=rng.choice([b"", b"", b"other"]),
        priority=rng.choice([0, 0, -1, 1]),
    )


def check_pool(sim):
    """Check that each page is in one state, and has a reference for each request that holds it."""
    pool = sim.scheduler.pool
    ref_counts = [0] * pool.size
    for request in sim.runs:
        if request in sim.scheduler.running or request.num_rounds_in_flight:
            for page in request.page_table.pages:
                ref_counts[page] += 1
    assert ref_counts == pool._ref_counts
    assert sorted([*pool._free, *pool._cached]) == [
        p for p in range(pool.size) if not ref_counts[p]
    ]
    assert {key: page for page, key in pool._key_by_page.items()} == pool._page_by_key
    assert pool._key_by_page.keys() >= pool._cached.keys()
    assert pool._key_by_page.keys().isdisjoint(pool._free)
    check_snapshots(sim)


def check_snapshots(sim):
    """Check that each slot is in one state, and that each cached snapshot has its last page."""
    pool, cached = sim.snapshots, list(sim.snapshots._by_key.values())
    holders = sim.scheduler.running.keys() | sim.scheduler.running_set.stopping
    reserved = [snapshot for request in holders for snapshot in request.snapshot_table.reserved]
    assert sorted(pool._free + [each.id for each in cached + reserved]) == list(range(pool.size))
    assert sorted(each.id for each in [*pool._proven, *pool._priorities]) == sorted(
        each.id for each in cached
    )
    assert pool._lengths == sorted(each.num_pages for each in cached)
    assert pool._by_key.keys() <= sim.scheduler.pool._page_by_key.keys()


def check_delivery(sim, request, runs_at_cancel):
    """Check that a request got each token and score once, up to any cancellation or failure."""
    runs, job, output = sim.runs[request], request.job, sim.output(request)
    scored = sim.scored_positions(request)
    to_score = list(range(1, len(job.prompt))) if job.HasField("prompt_logprobs") else []
    assert all(run.token_ids or run.prompt_scores or run.finish for run in runs)
    assert not any(run.finish for run in runs[:-1])
    if runs_at_cancel is not None:
        assert len(runs) == runs_at_cancel
    if runs_at_cancel is not None or runs[-1].finish == FINISH_ERROR:
        assert output == expected_output(job)[: len(output)]
        assert scored == to_score[: len(scored)]
    else:
        assert runs[-1].finish
        assert output == expected_output(job)
        assert scored == to_score


def run_scenario(seed, **fields):
    rng = random.Random(seed)
    sim = random_simulation(rng, **fields)
    cancelled = {}
    for _ in range(400):
        action = rng.random()
        if action < 0.05:
            submit_random_job(sim, rng)
        elif action < 0.07 and sim.runs:
            request = rng.choice(
                list(sim.scheduler.running or sim.runs) + list(sim.scheduler.queue)[:1]
            )
            sim.scheduler.end(request)
            cancelled.setdefault(request, len(sim.runs[request]))
        elif action < 0.075:
            while sim.device.pending:
                sim.report()
            sim.scheduler.reset_kv_cache()
            sim.device.forget()
        elif action < 0.08:
            sim.scheduler.pool.flush()
            assert not sim.scheduler.pool._page_by_key and not sim.snapshots._by_key
        elif action < 0.6:
            planned = sim.plan()
            assert (
                planned or sim.device.pending or not (sim.scheduler.queue or sim.scheduler.running)
            )
            assert len(sim.device.pending) <= 2
        elif sim.device.pending:
            sim.report()
            check_pool(sim)
    sim.drain()
    check_pool(sim)
    for request in sim.runs:
        check_delivery(sim, request, cancelled.get(request))


@pytest.mark.parametrize("token_shift", [0, 1])
@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_no_page_or_token_is_lost_shared_wrongly_or_repeated(page_size, token_shift, monkeypatch):
    for module in admission, waiting:
        monkeypatch.setattr(module, "MAX_GROUP_SHARE", 0.25)
    monkeypatch.setattr(admission, "MAX_ADMISSION_BYTES", 400)
    events = ["longstride_retractions_total", "longstride_cached_tokens_total"]
    before = [REGISTRY.get_sample_value(name) for name in events]
    for seed in range(40):
        run_scenario(
            f"{seed} {page_size} {token_shift}", page_size=page_size, token_shift=token_shift
        )
    for name, count in zip(events, before, strict=True):
        assert REGISTRY.get_sample_value(name) > count


@pytest.mark.parametrize(
    ("caches", "hits"),
    [
        ([sliding(1)], True),
        ([sliding(3), sliding(10)], True),
        ([sliding(3), FULL], True),
        ([RECURRENT, FULL], False),
        ([RECURRENT, sliding(5)], False),
    ],
    ids=["one window", "two windows", "window and full", "recurrent", "recurrent and window"],
)
def test_the_same_holds_with_sliding_windows_and_recurrent_state(caches, hits):
    events = ["longstride_retractions_total", "longstride_cached_tokens_total"]
    retractions, cached_tokens = map(REGISTRY.get_sample_value, events)
    for seed in range(12):
        run_scenario(seed, page_size=[1, 3, 4][seed % 3], token_shift=seed % 2, caches=caches)
    assert REGISTRY.get_sample_value(events[0]) > retractions
    assert (REGISTRY.get_sample_value(events[1]) > cached_tokens) == hits


@pytest.mark.parametrize("paged", [FULL, sliding(5)], ids=["full", "window"])
@pytest.mark.parametrize("snapshots", [1, 3, 24])
def test_every_restored_state_is_that_of_the_requests_own_prefix(snapshots, paged, monkeypatch):
    # These prompts are short, so the distances between snapshots shrink to match.
    monkeypatch.setattr(admission, "MIN_SHARED_PREFILL_TOKENS", 4)
    for name, tokens in [
        ("TEMPLATE_TOKENS", 1),
        ("QUESTION_TOKENS", 9),
        ("ROLLING_TOKENS", 3),
        ("MIN_SHARED_TOKENS", 4),
        ("MIN_SHARED_TOKENS_AFTER_TURN", 6),
    ]:
        monkeypatch.setattr(snapshot_planner, name, tokens)
    names = ["retractions", "snapshot_hits", "snapshot_missed_tokens"]
    if snapshots < 24:  # That many seldom run out.
        names.append("snapshots_skipped")
    events = [f"longstride_{name}_total" for name in names]
    before = [REGISTRY.get_sample_value(name) for name in events]
    for seed in range(18):
        fields = {"page_size": [1, 3, 4][seed % 3], "token_shift": seed % 2}
        run_scenario(
            f"{seed} {snapshots}", caches=[RECURRENT, paged], snapshots=snapshots, **fields
        )
    for name, count in zip(events, before, strict=True):
        assert REGISTRY.get_sample_value(name) > count, name
