"""Tiny FP8 and mixture-of-experts checkpoints, in the layouts that are published."""

import json

import torch
from safetensors.torch import save_file

from tests.support.tiny_models import write_target

MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
BLOCK = [16, 32]
NUMBERS = {"num_bits": 8, "type": "float", "symmetric": True}


def compressed(strategy, ignore=(), **weights):
    scheme = {
        "targets": ["Linear"],
        "weights": NUMBERS | {"strategy": strategy} | weights,
        "input_activations": NUMBERS | {"strategy": "tensor", "dynamic": False},
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head", "re:.*mlp.gate$", *ignore],
        "kv_cache_scheme": None,
    }


QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
QWEN |= {"weight_block_size": BLOCK, "modules_to_not_convert": ["model.layers.0.mlp.gate"]}
# For each layout: its quantization_config, and what a scale covers.
LAYOUTS = {
    "qwen": (QWEN, "block"),
    "autofp8": ({"quant_method": "fp8", "activation_scheme": "static"}, "tensor"),
    "tensor": (compressed("tensor") | {"format": "naive-quantized"}, "tensor"),
    "channel": (compressed("channel"), "channel"),
    "block": (compressed("block", block_structure=BLOCK), "block"),
}


def round_in_place(weight, covers):
    """Returns the FP8 values and their scales, and leaves their product in `weight`."""
    height, width = {"block": BLOCK, "channel": (1, 10**6), "tensor": (10**6, 10**6)}[covers]
    bands = [band.split(width, 1) for band in weight.split(height)]
    scales = torch.tensor([[block.abs().max() / 448 for block in band] for band in bands])
    lines, columns = (torch.arange(size) for size in weight.shape)
    each = scales[lines[:, None] // height, columns // width]
    values = (weight / each).to(torch.float8_e4m3fn)
    weight.copy_(values.float() * each)
    return values, scales


def published_tensors(model):
    """Views of a transformers model's weights, with a matrix for each expert."""
    for key, tensor in model.state_dict().items():
        owner, _, kind = key.rpartition(".")
        if not owner.endswith(".experts"):
            yield key, tensor
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(tensor):
            for part, view in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{owner}.{expert}.{part}.weight", view


def write_fp8(folder, layout, family="qwen3", plain=(), section=None, **settings):
    return save_fp8(write_target(folder, family, **settings), folder, layout, plain, section)


def save_fp8(model, folder, layout, plain=(), section=None):
    """Rounds the model's weights, except those named by `plain`, and replaces the folder's."""
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    usual, covers = LAYOUTS[layout]
    tensors = {}
    for key, tensor in published_tensors(model):
        tensors[key] = tensor.clone()
        if key.endswith("_proj.weight") and not any(part in key for part in plain):
            tensors[key], scales = round_in_place(tensor, covers)
            scales = scales.view({"autofp8": (), "tensor": (1,)}.get(layout, scales.shape))
            tensors[key + ("_scale_inv" if layout == "qwen" else "_scale")] = scales
            if layout != "qwen":
                tensors[key.replace("weight", "input_scale")] = torch.ones(1)
    save_file(tensors, folder / "model.safetensors")
    set_quantization(folder, section or usual)
    return model


def set_quantization(folder, section):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": section}))
