"""Without size flags, the scheduler picks each round's depth, and the drafter has to follow."""

import itertools
from dataclasses import replace

import pytest
import torch

from longstride.drafters.base import draft_depths
from longstride.errors import SetupError
from longstride.offline.engine import OfflineEngine
from tests.support.rig import job

PROMPT = list(range(10, 40))
AUTOMATIC = {"speculative_num_draft_tokens": None}


def cycle_depths(rig):
    """Returns the list to which each round's depth is added."""
    launch, cycle, depths = (
        rig.scheduler.budget.finish_plan,
        itertools.cycle(rig.replica.draft_depths),
        [],
    )

    def launch_with_depth(plan, requests):
        launch(plan, requests)
        plan.draft_depth, plan.min_probability = next(cycle), 0
        depths.append(plan.draft_depth)

    rig.scheduler.budget.finish_plan = launch_with_depth
    rig.scheduler.budget.allocate_drafts = lambda decoding, room: [15] * len(decoding)
    return depths


@pytest.mark.parametrize(
    ("kind", "ladder"),
    [
        ("dflash", [0, 5]),
        ("dflash2", [0, 5]),
        ("dspark", [0, 1, 2, 4, 6]),
        ("eagle3", [0, 1, 2, 4, 8]),
    ],
)
def test_every_depth_gives_the_models_own_tokens(tiny_rig, device, kind, ladder):
    (plain,) = tiny_rig(speculation="off", device=device).run(job(PROMPT, 60))
    rig = tiny_rig(kind, device=device, **AUTOMATIC)
    depths = cycle_depths(rig)
    alone, aided = rig.run(job(PROMPT, 60), job(PROMPT, 60, prediction=plain.tokens))
    assert alone.tokens == aided.tokens == plain.tokens
    if kind.startswith("dflash") and device == "cuda":
        ladder = [0, 4, 5]
    assert sorted(set(depths)) == ladder and aided.tokens_per_round > 3


def test_a_model_that_drafts_for_itself_gets_as_deep_as_the_plan_says(tiny_rig, device):
    rig = tiny_rig("target", device=device, no_suffix=True, speculative_eagle_topk=1, **AUTOMATIC)
    depths = cycle_depths(rig)
    (outcome,) = rig.run(job(PROMPT, 40))
    runs = [len(run.token_ids) for run in outcome.runs][1:-1]
    assert runs == [depth + 1 for depth in depths[1:][: len(runs)]] and set(runs) == {2, 3, 5}


def test_a_shallow_dflash_lattice_is_the_top_of_the_deep_one(tiny_rig, device):
    rig = tiny_rig("dflash", device=device, **AUTOMATIC)
    proposer, lattices = rig.proposer, []
    assert draft_depths(proposer.drafter, on_gpu=True) == [0, 4, 5]

    @torch.no_grad()
    def propose_at_both_depths(round):
        for depth in (5, 4) if round.num_trees == 2 else ():
            lattice = proposer.lattice._make(table[:2].clone() for table in proposer.lattice)
            proposer.drafter.propose(lattice, depth)
            lattices.append([table[:, :4] for table in lattice])

    cycle_depths(rig)
    rig.tamper = propose_at_both_depths
    rig.run(job(PROMPT, 6), job(PROMPT[3:], 6, temperature=1, seed=1))
    deep, shallow = lattices[:2]
    torch.testing.assert_close(shallow[:2], deep[:2], atol=1e-3, rtol=0)
    assert deep[2][1, :, 0].tolist() == [1, 2, 3, 4]
    assert shallow[2][1, :, 0].tolist() == [1, 2, 3, -1]


def test_a_drafter_with_other_flags_is_refused(tiny_rig):
    rig = tiny_rig("eagle3", **AUTOMATIC)
    with pytest.raises(SetupError, match="same speculation options"):
        OfflineEngine(replace(rig.config, speculative_num_steps=2), rig.target)
