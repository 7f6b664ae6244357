"""The other drafters, `check` and `train`, on targets with recurrent layers."""

import json

import pytest
import torch

from longstride.check import trial
from longstride.check.findings import examine
from longstride.drafters.registry import trainable_drafters
from longstride.errors import SetupError
from tests.support import draft_oracles as oracles
from tests.support.draft_oracles import BLOCK, TARGET_LAYERS, edit_config
from tests.support.hybrid_models import write_hybrid
from tests.support.lattice_probe import PROMPT, assert_offers_follow, drafting_rig, record
from tests.support.mtp_models import write_learnable_hybrid
from tests.support.rig import Rig, job
from tests.support.tiny_models import greedy, write_head
from tests.train.learnable_target import CONTEXT, trainer

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 3
PARTIAL = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.25}
COPIED = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": TARGET_LAYERS,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
    "partial_rotary_factor": 0.25,
    "rope_parameters": PARTIAL | {"mrope_section": [1, 0, 0], "mrope_interleaved": True},
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    model = write_hybrid(folder, mtp=True, num_hidden_layers=TARGET_LAYERS)
    return folder, model, greedy(model, PROMPT, 10)


@pytest.mark.parametrize(
    ("write", "settings", "edits", "depth"),
    [
        (oracles.dflash, {"rope_parameters": PARTIAL}, {}, BLOCK - 1),
        (oracles.specforge_dspark, {}, {}, BLOCK),
        (oracles.specforge_eagle3, {}, COPIED, STEPS),
        (oracles.eagle, {}, {}, STEPS),
        (oracles.standalone, {"num_hidden_layers": 1}, {}, STEPS),
    ],
)
@torch.no_grad()
def test_the_lattice_is_the_oracles(target, tmp_path, write, settings, edits, depth):
    (folder, model, script), draft = target, tmp_path / "draft"
    with torch.compiler.set_stance("force_eager"):
        logits = write(draft, model, **settings)
        edit_config(draft, **edits)
        rig = drafting_rig(folder, draft, speculative_num_steps=depth)
        outcome, offers = record(rig, PROMPT, len(script), script)
        assert outcome.tokens == script
        assert_offers_follow(offers, logits, depth)


@pytest.mark.parametrize("algorithm", ["ngram", "auto"])
def test_suffix_matching_drafts_alone_and_beside_mtp(target, algorithm):
    folder, _, script = target
    rig = Rig(folder, speculative_algorithm=algorithm, speculative_num_draft_tokens=16)
    (outcome,) = rig.run(job(PROMPT, len(script), prediction=script))
    assert outcome.tokens == script and outcome.tokens_per_round >= 3
    assert bool(rig.proposer.drafter) == (algorithm == "auto")


def test_a_hybrid_is_refused_as_a_standalone_draft(target):
    with pytest.raises(SetupError, match=r"is a hybrid model \(qwen3_5\).*NEXTN"):
        Rig(target[0], target[0])


def test_a_head_that_names_another_hybrid_family_is_refused(target, tmp_path):
    edit_config(write_head(tmp_path, "eagle3"), model_type="qwen3_next", full_attention_interval=1)
    with pytest.raises(SetupError, match="has layers of qwen3_next"):
        Rig(target[0], tmp_path)


@pytest.mark.parametrize("method", trainable_drafters())
def test_a_drafter_is_trained_and_checked(tmp_path, monkeypatch, method):
    folder, draft = tmp_path / "target", tmp_path / "draft"
    family = "qwen3_5_moe" if method in ("eagle3", "dflash2") else "qwen3_5"
    write_learnable_hybrid(folder, family, max_position_embeddings=CONTEXT)
    run = trainer(folder, draft, method, steps=30)
    assert run.run() > 1.2
    assert json.loads((draft / "config.json").read_text())["rope_theta"] == 100

    answer = next(answer for answer in run.answers if answer.held_out)
    monkeypatch.setattr(trial, "_prompts", lambda *_: [answer.tokens[: answer.start].tolist()])
    monkeypatch.setattr(trial, "ANSWER_TOKENS", 16)
    result = trial.run_trial({"model": str(folder), "draft": str(draft), "device": "cpu"}, 60)
    assert examine(result).facts["agreement"].startswith("2 of 2")
    assert result.tree.tokens_per_round > 2
