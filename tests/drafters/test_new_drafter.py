"""A drafter that is defined here alone: a table of the logits that follow each token."""

from dataclasses import replace

import torch
from safetensors.torch import save_file

from longstride.draft_worker.weights import DraftWeights
from longstride.drafters import registry
from longstride.drafters.autoregressive import AutoregressiveDrafter
from longstride.layers.linear import Linear
from longstride.models.base import Model
from tests.support.rig import Rig, job
from tests.support.tiny_models import VOCAB, greedy
from tests.train.learnable_target import write_learnable


class Bigram(AutoregressiveDrafter):
    method = "bigram"
    extends_through_root = True
    vocab_size = VOCAB

    @classmethod
    def detect(cls, checkpoint):
        return checkpoint.has("bigrams.weight")

    def read_config(self):
        return replace(self.target, layers=(), hidden_size=VOCAB)

    def build(self, model_config):
        model = Model(model_config)
        with torch.device("meta"):
            model.bigrams = Linear(VOCAB, VOCAB)
        return model

    @property
    def lm_head_weight(self):
        return self.model.bigrams.weight

    def forward(self, tokens, hidden, batch):
        return self.model.bigrams.weight[tokens]

    def compute_logits(self, states):
        return states


def test_it_is_detected_and_its_drafts_are_accepted(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "DRAFTERS", [Bigram, *registry.DRAFTERS])
    target, prompt = write_learnable(tmp_path / "target"), [41, 42, 43]
    table = target(torch.arange(VOCAB)[:, None]).logits[:, 0].detach()
    save_file({"bigrams.weight": table}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    rig = Rig(
        tmp_path / "target",
        tmp_path,
        no_suffix=True,
        speculative_num_draft_tokens=8,
        state_dir=str(tmp_path),
    )
    DraftWeights(rig.proposer, {}).restore()  # As the draft worker does at each start.
    (outcome,) = rig.run(job(prompt, 40))
    assert rig.replica.drafter == "bigram"
    assert outcome.tokens == greedy(target, prompt, 40)
    assert outcome.tokens_per_round > 2
