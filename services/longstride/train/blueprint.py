"""The config and first weights of a new drafter, in its method's standard checkpoint layout."""

from typing import Any

import torch
from torch import Tensor

from longstride.drafters.dflash import DFlash
from longstride.drafters.eagle import Eagle3
from longstride.drafters.head import Borrowed
from longstride.drafters.registry import default_dflash_taps, default_eagle3_taps
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder

BLOCK, LAYERS, MARKOV_RANK, DRAFT_VOCAB = 16, 5, 256, 32000


def draft_config(method: str, target: ModelConfig, counts: Tensor) -> dict[str, Any]:
    """`counts` says how often each token occurs in the training text."""
    base = (target.frequencies[0] / target.frequencies[1]) ** (target.head_dim / 2)  # unscaled
    common = {
        "vocab_size": target.vocab,
        "hidden_size": target.hidden,
        "intermediate_size": target.intermediate,
        "num_attention_heads": target.heads,
        "num_key_value_heads": target.kv_heads,
        "head_dim": target.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": target.eps,
        "rope_theta": round(base, -2) or base,
        "max_position_embeddings": target.max_positions,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }
    if method == "eagle3":
        aux_layers = default_eagle3_taps(target.layers)
        return common | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            # One layer as narrow as a small target's cannot hold enough.
            "intermediate_size": max(target.intermediate, min(8 * target.hidden, 8192)),
            "draft_vocab_size": min(DRAFT_VOCAB, target.vocab - target.vocab // 8),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": _layer_ids(aux_layers, target)},
        }
    layers = min(LAYERS, max(target.layers // 2, 1))
    aux_layers = default_dflash_taps(target.layers, layers)
    block = {
        "mask_token_id": target.vocab - 1 - int(counts.flip(0).argmin()),
        "target_layer_ids": _layer_ids(aux_layers, target),
    }
    if method == "dspark":
        block |= {
            "projector_type": "dspark",
            "markov_rank": min(MARKOV_RANK, target.hidden),
            "attention_mode": "mha" if target.heads == target.kv_heads else "gqa",
        }
    return common | {
        "architectures": ["DSparkDraftModel" if method == "dspark" else "DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "layer_types": ["full_attention"] * layers,
        "num_target_layers": target.layers,
        "block_size": BLOCK,
        "dflash_config": block,
    }


def _layer_ids(aux_layers: list[int], target: ModelConfig) -> list[int]:
    """Checkpoints name the layer whose output is read."""
    return [min(max(tap, 1), target.layers) - 1 for tap in aux_layers]


@torch.no_grad()
def initialise(model: DFlash | Eagle3, target: Decoder, counts: Tensor) -> None:
    """Moves `model` from the meta device to the target's."""
    embedding = target.embed_tokens.weight
    model.to(embedding.dtype).to_empty(device=embedding.device)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.fill_(1)
        elif name.endswith("markov_w2.weight"):
            weight.zero_()
        else:
            weight.normal_(0, weight.shape[1] ** -0.5)
    if model.lm_head and model.d2t is not None:
        # The commonest tokens; among equals, the lowest ids, which tokenizers give to common ones.
        kept = counts.argsort(descending=True, stable=True)[: len(model.d2t)].sort().values
        model.d2t.copy_(kept - torch.arange(len(kept)))
        model.lm_head.requires_grad_(False).weight.copy_(target.head[kept.to(embedding.device)])
    if isinstance(model, DFlash) and model.markov_head:
        # Tokens that training rarely shows still start next to those that they resemble.
        table = model.markov_head.markov_w1.weight
        main, _, _ = torch.pca_lowrank(embedding.float(), q=table.shape[1])
        table.copy_(torch.nn.functional.normalize(main, dim=1) * 4)
    model.borrow(Borrowed(embedding, target.head))
