"""What later releases must go on agreeing with: fingerprints, and the heads that `train` wrote."""

import zlib
from dataclasses import fields, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.models.config import ModelConfig, MoEConfig, read_model_config
from longstride.target_worker.fingerprint import settings_v1
from tests.support.fp8_models import MOE
from tests.support.lattice_probe import PROMPT, drafting_rig, record
from tests.support.rig import Rig
from tests.support.tiny_models import SHAPE, write_head, write_target

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
# Fields of Shape that a fingerprint leaves out, and why.
EXEMPT = {
    "max_positions": "changes no logit",
    "dtype": "the type that is served counts instead",
    "quantization": "the weights show it",
}


def fix_weights(folder):
    """Multiples of 1/64 that depend only on each tensor's name, and not on torch's generator."""
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for key, tensor in tensors.items():
            if tensor.is_floating_point():
                steps = torch.arange(tensor.numel()) + zlib.crc32(key.encode()) % 10007
                values = (steps**3 % 10007 % 65 - 32) / 64 + ("norm" in key)
                tensors[key] = values.view(tensor.shape).to(tensor.dtype)
        save_file(tensors, file)


@pytest.mark.parametrize(
    ("family", "settings", "options", "pinned"),
    [
        ("llama", {}, {}, "b3e7a54d03f82064"),
        ("qwen2", SLIDING | {"rope_scaling": YARN}, {"dtype": "bfloat16"}, "3c150bde9aa8550c"),
        (
            "qwen3_moe",
            MOE | {"mlp_only_layers": [1], "norm_topk_prob": True},
            {},
            "526b55a7c156b79a",
        ),
    ],
)
def test_fingerprints_keep_their_values(tmp_path, family, settings, options, pinned):
    write_target(tmp_path, family, **settings)
    fix_weights(tmp_path)
    assert Rig(tmp_path, speculation="off", **options).replica.weights_fingerprint == pinned


def changed(value):
    if isinstance(value, tuple):
        return (*value[:-1], changed(value[-1]))
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int | float) else None


def test_every_field_of_a_shape_is_hashed_or_exempt():
    shape = read_model_config(SHAPE | MOE | {"model_type": "qwen3_moe"}, "model")

    def others(holder, kind):
        names = {field.name for field in fields(kind)} - EXEMPT.keys()
        return {name: replace(holder, **{name: changed(getattr(holder, name))}) for name in names}

    shapes = others(shape, ModelConfig)
    for name, mixture in others(shape.mixture, MoEConfig).items():
        shapes[f"mixture.{name}"] = replace(shape, mixture=mixture)
    text = settings_v1(shape, torch.float32)
    assert [name for name in shapes if settings_v1(shapes[name], torch.float32) == text] == []


def test_an_eagle3_head_as_train_writes_it_keeps_its_scores(tmp_path):
    """Its layer is named `midlayer`, and it has no `norm_output`."""
    target, head = tmp_path / "target", tmp_path / "head"
    write_target(target)
    aux_layers = {"eagle_aux_hidden_state_layer_ids": [1, 2, 0]}
    file = write_head(head, "eagle3", eagle_config=aux_layers) / "model.safetensors"
    save_file({k.replace("layers.0.", "midlayer."): v for k, v in load_file(file).items()}, file)
    fix_weights(target)
    fix_weights(head)
    _, offers = record(drafting_rig(target, head, speculative_num_steps=3), PROMPT, 6)
    # Later paths overwrite earlier ones, which leaves one for each depth.
    best = {len(path): scores[0] for path, (_, scores) in offers[0].states.items()}
    assert list(best.values()) == pytest.approx([-1.3119, -1.1547, -1.3390], abs=1e-3)
