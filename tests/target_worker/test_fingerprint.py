"""Replicas of different releases compare fingerprints, so a model's may never change."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch

from longstride.models.registry import FAMILIES, read_model_config
from longstride.target_worker.fingerprint import describe_settings
from tests.support.fp8_models import MOE
from tests.support.rig import Rig
from tests.support.tiny_models import TINY_CONFIG, fix_weights, write_target

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
# Settings that a fingerprint leaves out, and why.
EXEMPT = {
    "model_type": "chooses the version of the text",
    "max_positions": "changes no logit",
    "dtype": "the type that is served counts instead",
    "quantization": "the weights show it",
}
# Settings that no family of version 1 can choose. An MLP's `intermediate_size` always equals the
# model's, which is hashed.
FIXED_IN_V1 = {
    "config.layers.attention.causal",
    "config.layers.attention.in_features",
    "config.layers.attention.output_gate",
    "config.layers.mlp.intermediate_size",
    "config.layers.mlp.shared_intermediate_size",
    "config.zero_centered_norms",
}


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
    elif isinstance(value, tuple):  # A hybrid's first and last layers are of different kinds.
        if is_dataclass(value[0]) and type(value[0].attention) is not type(value[-1].attention):
            yield from ((where, (*value[:-1], last)) for where, last in variations(value[-1], path))
        yield from ((where, (other, *value[1:])) for where, other in variations(value[0], path))
    elif isinstance(value, bool):
        yield path, not value
    else:
        yield path, (value or 0) + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_is_hashed_or_exempt(family):
    config = read_model_config(TINY_CONFIG | MOE | {"model_type": family}, "model")
    text = describe_settings(config, torch.float32)
    others = dict(variations(config))
    missed = {path for path in others if describe_settings(others[path], torch.float32) == text}
    assert missed <= (FIXED_IN_V1 if text.startswith("({") else set())
    assert len(others) > 15
