"""What later releases must go on agreeing with: fingerprints, and the heads that `train` wrote."""

import zlib
from dataclasses import fields, is_dataclass, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.models.registry import FAMILIES, read_model_config
from longstride.target_worker.fingerprint import describe_settings
from tests.support.fp8_models import MOE
from tests.support.lattice_probe import PROMPT, drafting_rig, record
from tests.support.rig import Rig
from tests.support.tiny_models import SHAPE, write_head, write_target

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
# Settings that a fingerprint leaves out, and why.
EXEMPT = {
    "model_type": "chooses the version of the text",
    "max_positions": "changes no logit",
    "dtype": "the type that is served counts instead",
    "quantization": "the weights show it",
}
# Settings that no family of version 1 can choose: only draft heads set the first two.
FIXED_IN_V1 = {
    "config.layers.attention.causal",
    "config.layers.attention.in_features",
    "config.layers.mlp.intermediate_size",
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


def variations(value, path="config"):
    """Yields (a setting's path, `value` with only that setting changed), for every setting."""
    if is_dataclass(value):
        for name in {field.name for field in fields(value)} - EXEMPT.keys():
            for where, other in variations(getattr(value, name), f"{path}.{name}"):
                yield where, replace(value, **{name: other})
    elif isinstance(value, tuple):
        yield from ((where, (other, *value[1:])) for where, other in variations(value[0], path))
    elif isinstance(value, bool):
        yield path, not value
    else:
        yield path, (value or 0) + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_is_hashed_or_exempt(family):
    config = read_model_config(SHAPE | MOE | {"model_type": family}, "model")
    text = describe_settings(config, torch.float32)
    others = dict(variations(config))
    missed = {path for path in others if describe_settings(others[path], torch.float32) == text}
    assert missed <= (FIXED_IN_V1 if text.startswith("({") else set())
    assert len(others) > 15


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
