"""The target's logits, through pages and trees, against transformers."""

import pytest

from longstride.weights.files import open_tensors
from tests.support.fp8_models import MOE
from tests.support.rig import Rig
from tests.support.tiny_models import write_target
from tests.support.tree_logits import check_against_transformers

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
MODELS = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL, "rope_theta": 500.0}),
    "llama biased, tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "head_dim": 16}),
    "mistral": ("mistral", {"sliding_window": 3}),
    "qwen2": ("qwen2", WINDOW | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL}),
    "qwen3_moe": ("qwen3_moe", MOE | {"norm_topk_prob": True}),
    "qwen3_moe, partly dense": (
        "qwen3_moe",
        MOE | WINDOW | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_every_node_has_the_logits_of_its_path(name, dtype, tmp_path):
    check_against_transformers(tmp_path, *MODELS[name], dtype, "cpu")


def test_experts_saved_as_transformers_holds_them(tmp_path):
    model = write_target(tmp_path / "published", "qwen3_moe", **MOE)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "layers.0.mlp.experts.down_proj" in open_tensors(str(tmp_path / "stacked"), None)
    published, stacked = (Rig(tmp_path / name).replica for name in ("published", "stacked"))
    assert published.weights_fingerprint == stacked.weights_fingerprint


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    check_against_transformers(tmp_path, *MODELS["qwen2"], "bfloat16", "cuda")
