"""What a worker comes back with after a restart. Each Rig is a start with the same --state-dir."""

import json
import resource
import shutil

import pytest
import torch
from safetensors.torch import load_file

from longstride.draft_worker.weights import DraftWeights
from longstride.errors import SetupError
from longstride.target_worker.weights import TargetWeights
from longstride.v1.worker_pb2 import WeightStep
from tests.support.rig import Rig
from tests.support.tiny_models import write_head, write_target
from tests.support.updatable_pair import TREES, Pair, fresh_rounds, rounds_of, without_embedding
from tests.support.weight_steps import streamed, update

GAINS = {"model.norm.weight": torch.full([32], 2.0)}


@pytest.fixture
def old(tmp_path):
    return Pair(tmp_path / "old", 0)


@pytest.fixture
def new(tmp_path):
    return Pair(tmp_path / "new", 2)


@pytest.fixture
def start(tmp_path):
    def start(target, draft=None, **options):
        options |= TREES if draft else {"speculation": "off"}
        rig = Rig(target, draft, state_dir=str(tmp_path / "state"), **options)
        rig.target_weights, rig.draft_weights = TargetWeights(rig.target), None
        if draft:
            model = rig.verifier.model
            shared = {"embedding": model.embed_tokens.weight, "head": model.head}
            rig.draft_weights = DraftWeights(rig.proposer, shared)
            rig.draft_weights.restore()
        return rig

    return start


def folder(path):
    return WeightStep(folder=str(path))


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8"}, {"dtype": "bfloat16"}])
def test_the_target_restarts_on_the_folder_of_its_last_update(start, old, new, options):
    rig = start(old.target, **options)
    first = rig.target_weights.fingerprint()
    assert not update(rig.target_weights, *streamed(GAINS))
    assert not update(rig.target_weights, folder(new.target))
    assert "no folder" in update(rig.target_weights, folder(new.target / "absent"))
    (new.target / "tokenizer.json").unlink()  # Only the weights are the folder's.
    assert (
        start(old.target, **options).target_weights.fingerprint()
        == rig.target_weights.fingerprint()
        != first
    )


def test_streamed_tensors_bar_a_restart_unless_they_changed_nothing(start, old, new):
    rig = start(old.target)
    assert not update(rig.target_weights, folder(new.target))
    assert not update(rig.target_weights, *streamed(new.model.state_dict()))
    assert start(old.target).target_weights.fingerprint() == rig.target_weights.fingerprint()
    assert not update(rig.target_weights, *streamed(GAINS))
    with pytest.raises(SetupError, match="would undo an update by streamed tensors"):
        start(old.target)


def test_a_folder_that_changed_or_went_is_named(start, old, new):
    assert not update(start(old.target).target_weights, folder(new.target))
    write_target(new.target, seed=3)
    with pytest.raises(SetupError, match=f"{new.target}' no longer holds the weights that were"):
        start(old.target)
    shutil.rmtree(new.target)
    with pytest.raises(SetupError, match=f"cannot come back: .*{new.target}.* does not exist"):
        start(old.target)


def test_a_model_that_changed_is_named_but_another_model_starts_afresh(start, old, new):
    first = start(old.target).target_weights.fingerprint()
    write_target(old.target, seed=3)
    with pytest.raises(SetupError, match="no longer holds the weights that were served"):
        start(old.target)
    assert start(new.target).target_weights.fingerprint() != first


def test_a_head_that_overrules_its_config_is_updated_and_comes_back(start, old, new):
    for pair in old, new:
        config = pair.target / "config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True})
        )
    assert not update(start(old.target).target_weights, folder(new.target))
    assert start(old.target).verifier.model.head.equal(new.model.lm_head.weight)


def test_an_update_needs_nothing_of_the_first_checkpoint(start, old, new):
    """Trainers delete their oldest checkpoints."""
    rig = start(old.target)
    shutil.rmtree(old.target)
    assert not update(rig.target_weights, folder(new.target))
    assert rig.verifier.model.head.equal(new.model.lm_head.weight)


@pytest.mark.parametrize("rounding", ["unquant", "fp8"])
@pytest.mark.parametrize("kind", ["dflash", "standalone"])
def test_a_drafter_keeps_its_updates_without_their_folder(start, old, tmp_path, kind, rounding):
    drafts = [tmp_path / str(seed) for seed in range(3)]
    for seed, draft in enumerate(drafts):
        if kind == "standalone":
            write_target(draft, noise=0.02 * (1 + seed))
        else:
            write_head(draft, kind, seed)
    rig = start(old.target, drafts[0], draft_quantization=rounding)
    stale = {name: tensor.clone() for name, tensor in rig.draft_weights.model.state_dict().items()}
    assert not update(rig.draft_weights, folder(drafts[1]))
    shutil.rmtree(drafts[1])
    assert not update(rig.draft_weights, *streamed(GAINS))

    restarted = start(old.target, drafts[0], draft_quantization=rounding)
    served, restored = (each.draft_weights.model.state_dict() for each in (rig, restarted))
    torch.testing.assert_close(restored, served, rtol=0, atol=0)
    assert sum(not tensor.equal(stale[name]) for name, tensor in restored.items()) > 4
    assert rounds_of(restarted) == rounds_of(rig)


def test_a_head_that_shared_the_embedding_still_does(start, old, new, tmp_path):
    assert not update(start(old.target, old.draft).target_weights, folder(new.target))
    restarted = start(old.target, old.draft)
    assert restarted.draft_weights.model.embed_tokens is None
    assert rounds_of(restarted) == fresh_rounds(new.target, without_embedding(old, tmp_path / "d"))


def test_a_head_that_had_its_own_embedding_still_has(start, old, new):
    rig = start(old.target, new.draft)
    assert not update(rig.draft_weights, folder(old.draft))
    # Whose embedding equals that in --draft.
    assert not update(rig.target_weights, folder(new.target))
    own = start(old.target, new.draft).draft_weights.model.embed_tokens.weight
    assert own.equal(old.draft_tensors["embed_tokens.weight"])


def test_a_drafters_update_that_cannot_be_kept_changes_nothing(start, old, tmp_path):
    first, second = (write_head(tmp_path / str(seed), "dflash", seed) for seed in (0, 2))
    rig = start(old.target, first)
    before, files = rounds_of(rig), sorted((tmp_path / "state").iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    steps = streamed(load_file(second / "model.safetensors"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        refusal = update(rig.draft_weights, *steps)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot keep the weights for a restart" in refusal and "File too large" in refusal
    assert sorted((tmp_path / "state").iterdir()) == files
    assert rounds_of(start(old.target, first)) == before
