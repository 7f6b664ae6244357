import pytest

from longstride.errors import SetupError
from longstride.hub import locate
from longstride.models.registry import read_model_config
from longstride.settings_file import read_config
from tests.support.rig import Rig
from tests.support.tiny_models import TINY_CONFIG, fix_weights, write_target
from tests.support.tree_logits import check_against_transformers

TINY = {"pad_token_id": None}  # The default lies outside a tiny vocabulary.
VARIANTS = {
    "every fourth layer": {},
    "listed layers": {"no_rope_layers": [0, 1, 0, 1], "tie_word_embeddings": False},
    "a window where there is no RoPE": {"use_sliding_window": True, "sliding_window": 3},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_node_has_the_logits_of_its_path(tmp_path, device, variant):
    dtype = "float32" if device == "cpu" else "bfloat16"
    check_against_transformers(tmp_path, "smollm3", TINY | VARIANTS[variant], dtype, device)


def test_the_published_model_has_no_rope_in_every_fourth_layer():
    config = read_model_config(read_config(locate("HuggingFaceTB/SmolLM3-3B", None)), "model")
    without = [index for index, layer in enumerate(config.layers) if not layer.attention.rope]
    assert without == list(range(3, 36, 4)) and config.tie_word_embeddings


@pytest.mark.parametrize("uses_rope", [[1, 0], "1110", [1, 1, 1, "0"]])
def test_a_bad_list_of_layers_is_refused_by_name(uses_rope):
    settings = TINY_CONFIG | {"model_type": "smollm3"}
    with pytest.raises(SetupError, match="no_rope_layers"):
        read_model_config(settings | {"no_rope_layers": uses_rope}, "model")


def test_its_fingerprint_keeps_its_value(tmp_path):
    write_target(tmp_path, "smollm3", **TINY)
    fix_weights(tmp_path)
    assert Rig(tmp_path, speculation="off").replica.weights_fingerprint == "c5e21510c2114d8a"
