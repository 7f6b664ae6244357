"""The drafter skips a streak of plain rounds, then catches up exactly, over a real link."""

import itertools
import queue
import threading

import pytest
import torch

from longstride.draft_worker.loading import load_proposer
from longstride.draft_worker.metrics import DraftMetrics
from longstride.draft_worker.rounds import run_rounds
from longstride.target_worker.sampling.mask_pool import MaskPool
from longstride.worker.link.grpc_link import GrpcLink
from tests.support.engine_reference import grammar
from tests.support.rig import job

PROMPTS = [list(range(10, 33)), list(range(40, 45)), list(range(50, 90))]


def serve(rig, jobs, should_draft, use_streaks):
    """Run the jobs, and return their runs, the drafter's KV and the target's posts."""
    model, scheduler = rig.verifier.model, rig.scheduler
    shared = {"embedding": model.embed_tokens.weight, "head": model.head}
    proposer, posts, plans = rig.proposer, [], queue.SimpleQueue()
    if use_streaks:
        proposer = load_proposer(rig.config, rig.replica, rig.target.device, shared)
        proposer.drafter.runner.pool.caches[0].tensor.fill_(torch.nan)
        proposer.warm_up()
        draft_end = GrpcLink(lambda message: target_end.receive([message]))
        target_end = GrpcLink(lambda message: (posts.append(message), draft_end.receive([message])))
        rig.target.links[1] = target_end
        loop = iter(plans.get, None), proposer, draft_end, DraftMetrics(proposer, lambda _: None)
        thread = threading.Thread(target=torch.no_grad()(run_rounds), args=loop, daemon=True)
        thread.start()

    outcomes = [rig.submit(each) for each in jobs]
    by_request, pending, round = {outcome.request: outcome for outcome in outcomes}, [], 0
    while True:
        scheduler.budget.drafting = should_draft(round := round + 1)
        pending.extend(iter(scheduler.plan, None))
        if not pending:
            break
        plan = pending.pop(0)
        plan.link_id = int(use_streaks)
        loaded = plans.put(plan) if use_streaks else proposer.propose(plan)
        result = rig.target.run(plan).collect()
        if loaded:
            proposer.extend(loaded)
        for request, run in scheduler.apply(result):
            by_request[request].runs.append(list(run.token_ids))
    if use_streaks:
        plans.put(None)
        thread.join()
    pool = proposer.drafter.runner.pool
    return (
        [outcome.runs for outcome in outcomes],
        pool.caches[0].tensor[:, :, : pool.scratch_start],
        posts,
    )


@pytest.mark.parametrize("kind", ["dflash", "eagle3", "standalone"])
@torch.no_grad()
def test_a_drafter_that_skipped_streaks_ends_with_the_same_kv_and_drafts(tiny_rig, device, kind):
    (probe,) = tiny_rig(speculation="off").run(job(PROMPTS[1], 30))
    jobs = [
        job(PROMPTS[0], 150),
        job(PROMPTS[1], 30, stop_token_ids=probe.tokens[17:18]),  # It stops within a streak,
        job(PROMPTS[2], 50),  # and this one takes over its pages and future index.
    ]
    options = {"max_running_requests": 2, "page_size": 4, "device": device}

    def should_draft(round):
        return 100 < round < 104 or round > 110

    runs, kv, _ = serve(tiny_rig(kind, **options), jobs, should_draft, use_streaks=False)
    streak_runs, streak_kv, posts = serve(
        tiny_rig(kind, **options), jobs, should_draft, use_streaks=True
    )
    assert streak_runs == runs and len(runs[1]) <= 18
    written = ~streak_kv.isnan()
    assert (kv.isnan() != streak_kv.isnan())[0, 0, :, 0, 0].sum() <= 1  # The last streak is open.
    torch.testing.assert_close(streak_kv[written], kv[written], rtol=1e-3, atol=1e-3)
    assert sum(message.post.round <= 100 for message in posts) <= 10
    if kind == "standalone":
        assert max(map(len, runs[0][100:])) >= 3


@torch.no_grad()
def test_rounds_spent_waiting_for_a_mask_leave_no_gap_in_a_streak(tiny_rig, device, monkeypatch):
    compute, rounds = MaskPool.compute, itertools.count()
    monkeypatch.setattr(
        MaskPool, "compute", lambda *args, **kwargs: next(rounds) % 3 and compute(*args, **kwargs)
    )
    jobs = [job(PROMPTS[0], 20, grammar=grammar("[a-z]+")), job(PROMPTS[1], 60)]
    results = []
    for use_streaks in False, True:
        rounds, rig = itertools.count(), tiny_rig("eagle3", device=device)
        results.append(serve(rig, jobs, lambda round: round > 50, use_streaks))
    (runs, kv, _), (streak_runs, streak_kv, _) = results
    assert streak_runs == runs
    written = ~streak_kv.isnan()
    assert written[0, 0, :, 0, 0].sum() >= len(PROMPTS[0]) + 19 + len(PROMPTS[1]) + 50
    torch.testing.assert_close(streak_kv[written], kv[written], rtol=1e-3, atol=1e-3)
