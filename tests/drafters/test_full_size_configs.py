"""Drafters for Qwen3-8B, with their settings where published checkpoints keep them."""

import json

import pytest

from longstride.config import Config
from longstride.drafters.registry import open_drafter, target_config
from tests.support.paths import SHAPES

TARGET = SHAPES / "qwen3-8b"
QWEN = json.loads((TARGET / "config.json").read_text()) | {"architectures": None}
FIVE = QWEN | {
    "num_hidden_layers": 5,
    "layer_types": ["full_attention"] * 5,
    "max_window_layers": 5,
}
SLIDING = FIVE | {"layer_types": ["sliding_attention"] * 5, "sliding_window": 2048}
ONE = QWEN | {"num_hidden_layers": 1, "model_type": "llama", "max_position_embeddings": 2048}
BLOCK = {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]}
MARKOV = {"markov_rank": 256, "markov_head_type": "vanilla", "block_size": 7}
AUX_LAYERS = (2, 10, 18, 26, 34)
NESTED = {
    "mask_token_id": 151669,
    "aux_hidden_state_layer_ids": AUX_LAYERS,
    "target_hidden_size": None,
}


def speculators(kind, layer, **settings):
    return {"speculators_model_type": kind, "transformer_layer_config": layer, **settings}


def opened(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    config = Config(str(TARGET), draft=str(folder), random_weights=True)
    return open_drafter(config, target_config(config))


@pytest.mark.parametrize(
    ("settings", "kind", "depth", "window"),
    [
        (FIVE | {"dflash_config": BLOCK, "block_size": 16}, "dflash", 15, 0),
        (FIVE | BLOCK | MARKOV | {"architectures": ["Qwen3DSparkModel"]}, "dspark", 7, 0),
        (FIVE | {"dspark_config": BLOCK | MARKOV, "dspark_bonus_anchor": True}, "dspark", 6, 0),
        (speculators("dspark", SLIDING, **NESTED | MARKOV), "dspark", 7, 2048),
        (speculators("dflash", SLIDING | {"model_type": "llama"}, **NESTED), "dflash", 7, 2048),
    ],
)
def test_block_drafters(tmp_path, settings, kind, depth, window):
    draft = opened(tmp_path, settings)
    assert (draft.method, draft.aux_layers, draft.model.depth) == (kind, AUX_LAYERS, depth)
    attentions = [layer.attention for layer in draft.model.config.layers]
    assert [(each.window, each.qk_norm) for each in attentions] == [(window, True)] * 5
    assert ("markov_head" in dict(draft.model.named_children())) == (kind == "dspark")


@pytest.mark.parametrize(
    "settings",
    [
        ONE | {"architectures": ["LlamaForCausalLM"], "sliding_window": None},
        ONE | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}},
        speculators("eagle3", ONE, eagle_aux_hidden_state_layer_ids=None),
    ],
)
def test_eagle3_heads(tmp_path, settings):
    draft = opened(tmp_path, settings | {"draft_vocab_size": 32000})
    assert (draft.method, draft.aux_layers, len(draft.model.d2t)) == ("eagle3", (2, 18, 33), 32000)
