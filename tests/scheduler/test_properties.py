"""Random jobs, cancellations and failures against a device that checks every page it touches."""

import random

import pytest

from longstride.config import Config
from longstride.rpc.metrics import REGISTRY
from longstride.scheduler import admission as seating
from longstride.v1.job_pb2 import FINISH_ERROR
from tests.scheduler.simulated_device import (
    FULL,
    RECURRENT,
    VOCABULARY,
    Rig,
    expected_output,
    sliding,
    text,
)


def random_rig(rng, **shape):
    context = rng.choice([12, 40, 100])
    config = Config(
        "model",
        disable_overlap_schedule=rng.random() < 0.2,
        speculative_num_draft_tokens=rng.choice([None, None, 1, 6]),
    )
    return Rig(
        config,
        rng,
        failure_rate=rng.choice([0, 0.02]),
        max_model_len=context,
        pages=-(-context // shape["page_size"]) * rng.choice([1, 1, 2, 4]),
        max_running_requests=rng.choice([1, 3, 12]),
        max_batch_tokens=rng.choice([2, 8, 64]),
        max_logit_rows=rng.choice([2, 9, 64]),
        max_nodes=rng.choice([1, 4, 32]),
        max_run=rng.choice([1, 2, 5]),
        device_type=rng.choice(["cpu", "cuda"]),
        **shape,
    )


def submit_random_job(rig, rng):
    context = rig.replica.max_model_len
    # Most prompts start like an earlier conversation, output included.
    other = rng.choice(list(rig.runs)) if rig.runs else None
    earlier = [*other.prompt.tokens, *other.output] if other else []
    shared = earlier[: rng.choice([0, rng.randint(0, len(earlier)), len(earlier)])]
    tail = text(rng.choice([0, 1, rng.randrange(context // 2)]), rng.random())
    prompt = (shared + tail)[: context - 1] or [0]
    room = context - len(prompt)
    rig.submit_call(
        [prompt, prompt[::-1]][: rng.choice([1, 1, 1, 2])],
        rng.choice([1, 1, 1, 2, 5]),
        rng.choice([1, rng.randint(1, room), room]),
        grammar=rng.choice(["", "", "slow"]),
        speculation=rng.random() < 0.8,
        stop_token_ids=[rng.randrange(VOCABULARY)] if rng.random() < 0.3 else [],
        prompt_logprobs=0 if rng.random() < 0.2 else None,
    )


def audit(rig):
    """Every page is in exactly one state, and is counted once for each request that holds it."""
    pool = rig.core.pool
    users = [0] * pool.size
    for request in rig.runs:
        if request in rig.core.running or request.in_flight:
            for page in request.page_table.pages:
                users[page] += 1
    assert users == pool._users
    assert sorted([*pool._free, *pool._cached]) == [p for p in range(pool.size) if not users[p]]
    assert {key: page for page, key in pool._key_of.items()} == pool._page_of
    assert pool._key_of.keys() >= pool._cached.keys()
    assert pool._key_of.keys().isdisjoint(pool._free)


def check_delivery(rig, request, runs_at_cancel):
    runs, job, output = rig.runs[request], request.job, rig.output(request)
    scored = rig.scored_positions(request)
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


def run_scenario(seed, **shape):
    rng = random.Random(seed)
    rig = random_rig(rng, **shape)
    cancelled = {}
    for _ in range(400):
        action = rng.random()
        if action < 0.05:
            submit_random_job(rig, rng)
        elif action < 0.07 and rig.runs:
            request = rng.choice(list(rig.core.running or rig.runs) + list(rig.core.queue)[:1])
            rig.core.end(request)
            cancelled.setdefault(request, len(rig.runs[request]))
        elif action < 0.6:
            planned = rig.plan()
            assert planned or rig.device.pending or not (rig.core.queue or rig.core.running)
            assert len(rig.device.pending) <= 2
        elif rig.device.pending:
            rig.report()
            audit(rig)
    rig.drain()
    audit(rig)
    for request in rig.runs:
        check_delivery(rig, request, cancelled.get(request))


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_no_page_or_token_is_lost_shared_wrongly_or_repeated(page_size, lookahead, monkeypatch):
    monkeypatch.setattr(seating, "GROUP_SHARE", 0.25)
    monkeypatch.setattr(seating, "ADMISSION_BYTES", 400)
    events = ["longstride_retractions_total", "longstride_cached_tokens_total"]
    before = [REGISTRY.get_sample_value(name) for name in events]
    for seed in range(40):
        run_scenario(f"{seed} {page_size} {lookahead}", page_size=page_size, lookahead=lookahead)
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
        run_scenario(seed, page_size=[1, 3, 4][seed % 3], lookahead=seed % 2, caches=caches)
    assert REGISTRY.get_sample_value(events[0]) > retractions
    assert (REGISTRY.get_sample_value(events[1]) > cached_tokens) == hits
