"""--hf-overrides gives the model that an edited config.json would."""

import json
import shutil

import pytest

from longstride.config import Config
from longstride.drafters.registry import open_drafter, target_config
from longstride.errors import SetupError
from longstride.router.text.model_files import load_model_files
from tests.support.hybrid_models import hybrid_config
from tests.support.rig import Rig
from tests.support.tiny_models import write_target

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR = {"rope_type": "linear", "factor": 2.0}
PLAIN = {"rope_type": "default", "rope_theta": 5e5}
LLAMA = {
    "model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 64,
    "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 256,
}  # fmt: skip


def configured(folder, settings, overrides=None):
    (folder / "config.json").write_text(json.dumps(settings))
    return Config(
        str(folder), hf_overrides=overrides and json.dumps(overrides), random_weights=True
    )


@pytest.mark.parametrize(
    ("saved", "overrides", "edited"),
    [
        ({"rope_theta": 5e5}, {"rope_scaling": YARN}, PLAIN | YARN),
        ({"rope_parameters": PLAIN}, {"rope_parameters": OLD_YARN}, PLAIN | YARN),
        ({"rope_parameters": PLAIN}, {"text_config": {"rope_parameters": YARN}}, PLAIN | YARN),
        ({"rope_theta": 5e5, "rope_scaling": LINEAR}, {"rope_parameters": YARN}, PLAIN | YARN),
        ({"rope_parameters": PLAIN}, {"rope_theta": 1e6}, PLAIN | {"rope_theta": 1e6}),
        ({"rope_parameters": PLAIN | YARN}, {"rope_scaling": None}, PLAIN),
        (
            {"rope_parameters": PLAIN | YARN},
            {"rope_parameters": {"factor": 2.0}},
            PLAIN | YARN | {"factor": 2.0},
        ),
    ],
)
def test_rope_is_overridden_however_either_spells_it(tmp_path, saved, overrides, edited):
    before = target_config(configured(tmp_path, LLAMA | saved))
    overridden = target_config(configured(tmp_path, LLAMA | saved, overrides))
    assert overridden == target_config(configured(tmp_path, LLAMA | {"rope_parameters": edited}))
    assert overridden != before


@pytest.mark.parametrize(
    "overrides", [{"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}]
)
def test_a_wrapped_model_and_its_mtp_head_get_the_overrides(tmp_path, overrides):
    wrapper = hybrid_config(mtp_num_hidden_layers=1)
    plain = target_config(configured(tmp_path, wrapper)).layers[3].attention.rope
    config = configured(tmp_path, wrapper, overrides)
    target = target_config(config)
    rope = target.layers[3].attention.rope
    assert rope.attention_factor > 1 and len(rope.inv_freq) == len(plain.inv_freq)
    assert open_drafter(config, target).read_config().layers[0].attention.rope == rope


def test_the_router_gets_the_overrides(tmp_path):
    config = configured(tmp_path, LLAMA | {"eos_token_id": 2}, {"eos_token_id": [3, 4]})
    assert load_model_files(config).eos_ids == {3, 4}


def test_the_fingerprint_is_that_of_an_edited_config(tmp_path):
    model, edited = tmp_path / "model", tmp_path / "edited"
    write_target(model)
    shutil.copytree(model, edited)
    settings = json.loads((model / "config.json").read_text())
    (edited / "config.json").write_text(json.dumps(settings | {"rope_scaling": YARN}))
    overridden = Rig(model, hf_overrides=json.dumps({"rope_scaling": YARN})).replica
    assert overridden.weights_fingerprint == Rig(edited).replica.weights_fingerprint
    assert overridden.weights_fingerprint != Rig(model).replica.weights_fingerprint


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"rope_scaling": {"rope_type": "dynamic"}}, "with --hf-overrides .* 'dynamic'"),
        ({"rope_scaling": "yarn"}, "rope_scaling in --hf-overrides must be a JSON object"),
        ({"text_config": 3}, "text_config in --hf-overrides must be a JSON object"),
    ],
)
def test_a_bad_override_is_blamed(tmp_path, overrides, cause):
    with pytest.raises(SetupError, match=cause):
        target_config(configured(tmp_path, LLAMA, overrides))
