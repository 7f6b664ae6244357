"""Models without weights: a target from shapes/, and a drafter fitted to it."""

import json
import tempfile
from pathlib import Path

from longstride.settings_file import read_config

SHAPES = Path(__file__).parent / "shapes"
TARGETS = (
    "qwen3-8b",
    "qwen3-4b",
    "qwen3-30b-a3b",
    "llama-3.1-8b",
    "qwen3.8-27b",
    "qwen3.6-35b-a3b",
    "qwen3.8-27b-fp8",
    "tiny",
)
HEADS = {"dflash": "qwen3-8b-dflash", "eagle3": "qwen3-8b-eagle3", "dflash2": "qwen3.8-27b-dflash2"}
ACCEPT_LENGTH = 4
# Left alone, a random model repeats itself, which suffix matching finds. Sampling is no cure: the
# drafter shares the target's noise, so the hotter the request, the more a random drafter is right.
NO_REPEATS = {"temperature": 0, "frequency_penalty": 2, "ignore_eos": True}
_WIDTHS = (
    "vocab_size", "hidden_size", "intermediate_size",
    "num_attention_heads", "num_key_value_heads", "head_dim",
)  # fmt: skip


def simulate(parent, shape, drafter=None):
    """Settings for `launch`, with folders made in `parent`. `drafter` is in HEADS."""

    def write(config):
        folder = Path(tempfile.mkdtemp(dir=parent))
        tokens = {"bos_token_id": None, "eos_token_id": None}
        (folder / "config.json").write_text(json.dumps(config | tokens))
        return str(folder)

    target = read_config(SHAPES / shape)
    settings = {"model": write(target), "served_model_name": shape, "random_weights": True}
    if drafter:
        head = read_config(SHAPES / HEADS[drafter])
        widths = _WIDTHS
        if "linear_key_head_dim" in target:  # A hybrid's drafter has plain heads and a plain MLP.
            widths = "vocab_size", "hidden_size"
            head["intermediate_size"] = target.get("intermediate_size", 3 * target["hidden_size"])
        head |= {key: target[key] for key in widths}
        if "dflash_config" in head:  # It then reads evenly spaced layers.
            head["dflash_config"].pop("target_layer_ids")
            head["dflash_config"]["mask_token_id"] = 0
            head["num_target_layers"] = target["num_hidden_layers"]
        settings["draft"] = write(head)
    return settings
