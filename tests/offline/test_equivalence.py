"""Whatever drafts, and whoever else is in the batch, a request gets the model's own tokens."""

import pytest

from tests.support.engine_reference import (
    EOS,
    counted,
    grammar,
    prompt,
    run_lengths,
    skipping_first_branches,
)
from tests.support.rig import job

KINDS = ["dflash", "dflash2", "dspark", "eagle", "eagle3", "standalone"]


def crowd():
    """Requests with different settings, which end at different times."""
    return [
        job(prompt(0, 5), 21),
        job(prompt(1, 37), 12, temperature=1, seed=1),
        job(prompt(2, 1), 17, temperature=0.7, top_k=5, seed=2**63 + 2),
        job(prompt(3, 16), 9, speculation=False),
        job(prompt(4, 18), 19, temperature=1.3, top_p=0.8, min_p=0.05, seed=2**31 + 3),
    ]


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_every_drafter_gives_the_models_own_tokens(tiny_rig, reference, device, kind):
    outcomes = tiny_rig(kind, device=device).run(*crowd())
    reference.check(*outcomes)
    drafted = [sum(run.drafted for run in outcome.runs) for outcome in outcomes]
    assert drafted[0] > 0 and drafted[3] == 0
    if kind == "standalone":  # It is nearly the target, and knows the seeds.
        assert min(outcomes[index].tokens_per_round for index in (0, 1, 4)) > 2.5


@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_model_alone_without_overlap(tiny_rig, reference, kind):
    rig = tiny_rig(kind, no_suffix=True, disable_overlap_schedule=True, page_size=3)
    reference.check(*rig.run(*crowd()[:3]))


def test_speculation_off(tiny_rig, reference):
    outcomes = tiny_rig(speculation="off").run(*crowd())
    reference.check(*outcomes)
    assert {outcome.tokens_per_round for outcome in outcomes} == {1}


def test_a_seeded_request_alone_and_across_a_retraction(tiny_rig, reference):
    jobs = [job(prompt(seed), 50, temperature=1, seed=seed) for seed in range(3)]
    rig = tiny_rig("target", kv_tokens=128, page_size=4, no_suffix=True, speculative_eagle_topk=1)
    before = counted("retractions")
    outcomes = rig.run(*jobs)
    assert counted("retractions") > before
    reference.check(*outcomes, *rig.run(jobs[-1]))
    assert min(outcome.tokens_per_round for outcome in outcomes) > 4
    assert rig.scheduler.pool.count_by_state()["used"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param({"device": "cuda", "disable_cuda_graph": True}, marks=pytest.mark.gpu),
    ],
    ids=["cpu", "graphs", "eager"],
)
def test_odd_batches_after_larger_ones(tiny_rig, reference, options):
    """Each request is also drafted for as well as when it is alone on a CPU."""
    sizes = {"speculative_eagle_topk": 2, "max_batch_tokens": 256}
    rig, lone = tiny_rig("standalone", **sizes, **options), tiny_rig("standalone", **sizes)
    for size in 8, 3, 7, 1, 5:
        jobs = [job(prompt(size + i, 3 + 5 * i), 8, temperature=i % 2, seed=i) for i in range(size)]
        outcomes = rig.run(*jobs)
        reference.check(*outcomes)
        assert list(map(run_lengths, outcomes)) == [run_lengths(*lone.run(one)) for one in jobs]


def test_controls_grammar_and_logprobs_together(tiny_rig, reference, device):
    everything = {
        "grammar": grammar(r"[a-m]{6}-[0-9]{4,9}"),
        "stop_token_ids": [EOS],
        "min_tokens": 13,
        "logit_bias": {EOS: 3, 70: 2},
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": 0.3,
        "logprobs": 3,
        "prompt_logprobs": 2,
    }
    sampled = {"temperature": 0.9, "top_k": 8, "top_p": 0.9, "min_p": 0.02, "seed": 5}
    rig = tiny_rig(tree=skipping_first_branches, device=device)
    outcomes = rig.run(
        job(prompt(0), 10, speculation=False, logprobs=0),
        job(prompt(1, 150), **everything),
        job(prompt(2), **everything, **sampled),
        job(prompt(3)),
    )
    reference.check(*outcomes)
    assert min(outcome.tokens_per_round for outcome in outcomes[1:]) > 3
