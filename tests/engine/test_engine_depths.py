"""Without size flags, the scheduler picks each round's depth, and the drafter has to follow."""

import itertools
from dataclasses import replace

import pytest
from rig import job

from longstride.check.trial import load_beside
from longstride.errors import SetupError

PROMPT = list(range(10, 40))
AUTOMATIC = {"speculative_num_draft_tokens": None}


def cycle_depths(rig):
    """Returns the list to which each round's depth is added."""
    launch, cycle, depths = rig.core.budget.launch, itertools.cycle(rig.replica.draft_depths), []

    def launch_with_depth(plan, requests):
        launch(plan, requests)
        plan.draft_depth, plan.min_probability = next(cycle), 0
        depths.append(plan.draft_depth)

    rig.core.budget.launch = launch_with_depth
    rig.core.budget.drafts = lambda decoding, room: [15] * len(decoding)
    return depths


@pytest.mark.parametrize(
    ("kind", "ladder"),
    [("dflash", [0, 5]), ("dspark", [0, 1, 2, 4, 6]), ("eagle3", [0, 1, 2, 4, 8])],
)
def test_every_depth_gives_the_models_own_tokens(tiny_rig, device, kind, ladder):
    (plain,) = tiny_rig(speculation="off", device=device).run(job(PROMPT, 60))
    rig = tiny_rig(kind, device=device, **AUTOMATIC)
    depths = cycle_depths(rig)
    alone, aided = rig.run(job(PROMPT, 60), job(PROMPT, 60, prediction=plain.tokens))
    assert alone.tokens == aided.tokens == plain.tokens
    assert sorted(set(depths)) == ladder and aided.tokens_per_round > 3


def test_a_model_that_drafts_for_itself_gets_as_deep_as_the_plan_says(tiny_rig, device):
    rig = tiny_rig("target", device=device, no_suffix=True, speculative_eagle_topk=1, **AUTOMATIC)
    depths = cycle_depths(rig)
    (outcome,) = rig.run(job(PROMPT, 40))
    runs = [len(run.token_ids) for run in outcome.runs][1:-1]
    assert runs == [depth + 1 for depth in depths[1:][: len(runs)]] and set(runs) == {2, 3, 5}


def test_a_drafter_with_other_flags_is_refused(tiny_rig):
    rig = tiny_rig("eagle3", **AUTOMATIC)
    with pytest.raises(SetupError, match="same speculation options"):
        load_beside(rig.engine, replace(rig.config, speculative_num_steps=2))
