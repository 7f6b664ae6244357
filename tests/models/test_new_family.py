"""A family that is defined here alone: a wrapped Llama with uneven layers and capped logits."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaAttention

from longstride.models.llama import Llama
from longstride.models.registry import FAMILIES
from longstride.target_worker.weights import TargetWeights
from longstride.v1.worker_pb2 import WeightStep
from tests.support.rig import Rig, job
from tests.support.tiny_models import LAYERS, TINY_CONFIG, randomize, write_target
from tests.support.tree_logits import check_logits
from tests.support.weight_steps import update

KV_HEADS, CAP = [2, 4, 1, 2], 5.0


class Wrapped(Llama):
    model_type = "wrapped"
    checkpoint_prefix = "model.language_model."
    followed_settings = ("final_logit_softcapping",)

    @classmethod
    def read_config(cls, settings, name):
        return super().read_config(settings["text_config"], name)

    @classmethod
    def rename_tensor(cls, name):
        return None if name.startswith("visual.") else name.removeprefix("language_model.")

    @classmethod
    def read_attention(cls, hf_config, layer, rope):
        attention = super().read_attention(hf_config, layer, rope)
        return replace(attention, num_kv_heads=hf_config.kv_heads_by_layer[layer])

    def scale_logits(self, logits):
        return logits.div_(CAP).tanh_().mul_(CAP)


@pytest.fixture
def wrapped(tmp_path, monkeypatch):
    """The checkpoint's folder, and the same model in transformers."""
    monkeypatch.setitem(FAMILIES, "wrapped", Wrapped)
    model = write_target(tmp_path / "plain")
    for index, layer in enumerate(model.model.layers):
        config = AutoConfig.for_model(
            "llama", **TINY_CONFIG | {"num_key_value_heads": KV_HEADS[index]}
        )
        config._attn_implementation = model.config._attn_implementation
        layer.self_attn = LlamaAttention(config, index)
    randomize(model).lm_head.register_forward_hook(lambda _, __, x: CAP * (x / CAP).tanh())
    tensors = {
        k.replace("model.", "model.language_model."): v for k, v in model.state_dict().items()
    }
    save_file(tensors | {"model.visual.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    text_config = TINY_CONFIG | {"model_type": "llama", "kv_heads_by_layer": KV_HEADS}
    text_config["final_logit_softcapping"] = CAP
    config = {"model_type": "wrapped", "text_config": text_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path, model


def test_it_is_served_with_a_cache_for_each_size_of_layer_and_takes_updates(wrapped):
    rig = check_logits(*wrapped)
    shapes = [(len(cache.tensor), cache.tensor.shape[3]) for cache in rig.verifier.pool.caches]
    assert shapes == [(2, 2), (1, 4), (1, 1)] and len(KV_HEADS) == LAYERS
    (caches,) = rig.replica.caches
    assert caches.bytes_per_token == 2 * sum(KV_HEADS) * TINY_CONFIG["head_dim"] * 4

    fingerprint = rig.replica.weights_fingerprint
    assert not update(TargetWeights(rig.target), WeightStep(folder=str(wrapped[0])))
    assert rig.replica.weights_fingerprint == fingerprint


def test_as_its_own_drafter_it_caps_its_logits_too(wrapped):
    folder, sizes = wrapped[0], {"speculative_num_steps": 3, "speculative_eagle_topk": 1}
    (outcome,) = Rig(folder, folder, no_suffix=True, speculative_num_draft_tokens=4, **sizes).run(
        job([5], 41, temperature=1)
    )
    assert outcome.tokens_per_round == 4


def test_another_familys_weights_are_refused_even_if_they_fit(tmp_path):
    for family in "llama", "mistral":
        write_target(tmp_path / family, family, sliding_window=None)
    weights = TargetWeights(Rig(tmp_path / "llama").target)
    assert "in model_type" in update(weights, WeightStep(folder=str(tmp_path / "mistral")))
