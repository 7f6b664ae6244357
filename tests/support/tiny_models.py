"""Tiny random checkpoints, written as transformers and the drafters' authors write them."""

import json
import zlib

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from longstride.models.registry import read_model_config

VOCAB, HIDDEN, LAYERS = 96, 32, 4
TINY_CONFIG = dict(
    vocab_size=VOCAB,
    hidden_size=HIDDEN,
    intermediate_size=48,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    max_position_embeddings=512,
    bos_token_id=0,
    eos_token_id=1,
)
DFLASH2_SIZES = dict(conv_kernel_size=2, conv_group_size=4, selector_rank=6, selector_top_k=16)


def randomize(model, seed=0):
    """Norm gains too: unit gains would hide swapped norms."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(1 + 0.2 * noise if "norm" in name else 0.25 * noise)
    return model.eval()


def write_target(folder, family="llama", seed=0, noise=0.0, **settings):
    """Returns the transformers model. `noise` blurs it, which makes a good standalone draft."""
    config = AutoConfig.for_model(family, **TINY_CONFIG | settings)
    model = randomize(AutoModelForCausalLM.from_config(config), seed)
    generator = torch.Generator().manual_seed(seed + 1)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder, max_shard_size="60KB")
    return model


def write_head(folder, kind, seed=0, shape=TINY_CONFIG, **settings):
    """A random draft head of a `kind` for a `shape`, in its original layout."""
    from longstride.config import Config
    from longstride.drafters.registry import open_drafter
    from longstride.models.loader import checkpoint_views

    block = {"mask_token_id": 2, "target_layer_ids": [0, 2]}
    qwen = {"model_type": "qwen3", "num_hidden_layers": 2, "block_size": 6}
    config = shape | {"model_type": "llama", "num_hidden_layers": 1}
    config |= {
        "dflash": qwen | {"architectures": ["DFlashDraftModel"], "dflash_config": block},
        "dflash2": qwen
        | {"architectures": ["DFlash2DraftModel"], "dflash_config": block | DFLASH2_SIZES},
        "dspark": qwen
        | {"architectures": ["DSparkDraftModel"], "dflash_config": block | {"markov_rank": 8}},
        "eagle": {"architectures": ["LlamaForCausalLMEagle"]},
        "eagle3": {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 40},
    }[kind]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    target = read_model_config(shape | {"model_type": "llama"}, "target")
    model = open_drafter(Config(str(folder), draft=str(folder), random_weights=True), target).model
    tensors = dict(checkpoint_views(randomize(model.to_empty(device="cpu"), seed)))
    if "d2t" in tensors:
        tensors["d2t"] = torch.arange(len(tensors["d2t"]))
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def greedy(model, prompt, count):
    """What transformers generates, with no stop token."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def write_tokenizer(folder):
    """One token for each printable character, and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    characters = [chr(code) for code in range(33, 125)] + ["Ġ", "Ċ"]
    vocabulary = {token: id for id, token in enumerate(["<s>", "</s>", *characters])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}<s>"
    tokenizer.save_pretrained(folder)
    return tokenizer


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
