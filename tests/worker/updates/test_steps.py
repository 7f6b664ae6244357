"""The parts of a weight update that need a particular model or moment, in one process."""

import pytest
import torch

from longstride.draft_worker.weights import DraftWeights
from longstride.drafters import base
from longstride.rpc.tensors import tensor_parts
from longstride.target_worker.weights import TargetWeights
from longstride.v1.worker_pb2 import WeightStep
from longstride.weights.quantization.base import dense
from longstride_kernels.gemm.fp8 import dequantize, quantize
from tests.support.rig import Rig, job
from tests.support.tiny_models import write_head, write_target
from tests.support.updatable_pair import PROMPTS, TREES, fresh_rounds, rounds_of
from tests.support.weight_steps import update


def test_retracted_requests_finish_while_new_ones_wait(tmp_path):
    write_target(tmp_path)
    rig = Rig(tmp_path, speculation="off", kv_tokens=96)
    started = [rig.submit(job(prompt, 60)) for prompt in PROMPTS[:2]]
    while not (rig.scheduler.queue and started[1].tokens):
        assert rig.step()
    waiting = rig.submit(job(PROMPTS[2], 4))
    rig.scheduler.admitting = False
    while not rig.scheduler.drained:
        assert rig.step()
    assert [len(outcome.tokens) for outcome in (*started, waiting)] == [60, 60, 0]
    assert not rig.step()

    assert rig.scheduler.pool.count_by_state()["cached"]
    rig.scheduler.pool.flush()
    assert rig.scheduler.pool.count_by_state() == {"free": 6, "cached": 0, "used": 0}
    rig.scheduler.admitting = True
    rig.run()
    assert len(waiting.tokens) == 4


@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize("kind", ["eagle", "eagle3", "dflash", "dflash2", "dspark", "standalone"])
def test_each_kind_of_drafter_follows_a_tied_target_and_takes_a_folder(
    tmp_path, monkeypatch, kind, hopper
):
    """On Hopper the drafter is quantized to FP8 by default, with a copy of its head."""
    monkeypatch.setattr(base, "_quantizes", lambda config, *_: hopper and not config.random_weights)
    torch.save(list(range(20, 70)), tmp_path / "hot.pt")
    options = {"speculative_token_map": str(tmp_path / "hot.pt")} if kind == "eagle" else {}
    for seed in 0, 2:
        write_target(tmp_path / f"target{seed}", seed=seed, tie_word_embeddings=True)
        if kind == "standalone":
            write_target(tmp_path / f"draft{seed}", seed=seed, noise=0.02, tie_word_embeddings=True)
        else:
            write_head(tmp_path / f"draft{seed}", kind, seed)
    rig = Rig(tmp_path / "target0", tmp_path / "draft0", **TREES | options)
    drafter = DraftWeights(rig.proposer, {"embedding": rig.verifier.model.head})
    assert not update(TargetWeights(rig.target), WeightStep(folder=str(tmp_path / "target2")))
    assert not update(drafter)  # Its part in the target's update
    if hopper and kind in ("dflash", "dflash2", "dspark"):
        copy = rig.proposer.drafter.fp8_lm_head.matrix
        assert dense(copy).equal(dequantize(quantize(rig.verifier.model.head)))
    assert not update(drafter, WeightStep(folder=str(tmp_path / "draft2")))
    assert rounds_of(rig) == fresh_rounds(tmp_path / "target2", tmp_path / "draft2", **options)
    assert kind != "eagle" or drafter.model.target_tables.lm_head.equal(
        rig.verifier.model.head[20:70]
    )


def test_a_tied_head_may_be_sent_only_as_a_copy_of_the_embedding(tmp_path):
    write_target(tmp_path / "old", tie_word_embeddings=True)
    tensors = write_target(tmp_path / "new", seed=2, tie_word_embeddings=True).state_dict()
    rig = Rig(tmp_path / "old", speculation="off")
    steps = {name: WeightStep(tensor=next(tensor_parts(name, t))) for name, t in tensors.items()}
    assert "tied" in update(TargetWeights(rig.target), steps["lm_head.weight"])
    assert not rig.verifier.model.head.equal(tensors["lm_head.weight"])
    assert not update(TargetWeights(rig.target), *steps.values())
    assert rig.verifier.model.head.equal(tensors["lm_head.weight"])
