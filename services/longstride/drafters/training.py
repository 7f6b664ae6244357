"""What trainable heads share: the start of a new head's config and weights, and dense indexing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.drafters.base import TargetTables, TrainableDrafter
from longstride.drafters.head import HeadDrafter, rotary_attention
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder


class TrainableHeadDrafter(HeadDrafter, TrainableDrafter):
    @torch.no_grad()
    def init_weights(self, target: Decoder, token_counts: Tensor) -> None:
        model, embedding = self.model, target.embed_tokens.weight
        model.to(embedding.dtype).to_empty(device=embedding.device)
        for weight in model.parameters():
            weight.fill_(1) if weight.dim() == 1 else weight.normal_(0, weight.shape[1] ** -0.5)
        if model.lm_head and model.d2t is not None:
            # The commonest tokens. Among equals the lowest ids, as tokenizers number by frequency.
            ranked = token_counts.argsort(descending=True, stable=True)
            kept = ranked[: len(model.d2t)].sort().values
            model.d2t.copy_(kept - torch.arange(len(kept)))
            model.lm_head.requires_grad_(False).weight.copy_(target.head[kept.to(embedding.device)])
        self.share(TargetTables(embedding, target.head))


def layer_settings(target: ModelConfig) -> dict[str, Any]:
    """Return the config.json keys of decoder layers that are as wide as the target's."""
    attention = rotary_attention(target)
    assert attention.rope
    first, second = attention.rope.inv_freq[:2]
    theta = (first / second) ** len(attention.rope.inv_freq)  # without any scaling
    return {
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": target.intermediate_size,
        "num_attention_heads": attention.num_heads,
        "num_key_value_heads": attention.num_kv_heads,
        "head_dim": attention.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": target.rms_norm_eps,
        "rope_theta": round(theta, -2) or theta,
        "max_position_embeddings": target.max_positions,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


def output_layer_ids(aux_layers: tuple[int, ...], target: ModelConfig) -> list[int]:
    """Name the layers as checkpoints do: by the layer whose output is read."""
    return [min(max(layer, 1), target.num_layers) - 1 for layer in aux_layers]


def token_codes(target: Decoder, rank: int) -> Tensor:
    """Return [V, rank]: the start of a lookup table, from the embedding's principal components.

    Tokens that training rarely shows then still lie next to those that they resemble.
    """
    components, _, _ = torch.pca_lowrank(target.embed_tokens.weight.float(), rank)
    return F.normalize(components, dim=1) * 4


def rows_from(table: Tensor, roots: Tensor, depth: int) -> Tensor:
    """Take `depth` rows of `table` [sequences, length, ...] from each of `roots` on.

    `roots` is [sequences, roots], and the result [sequences, roots, depth, ...].
    """
    positions = roots[:, :, None] + torch.arange(depth, device=roots.device)
    sequences = torch.arange(len(table), device=roots.device)[:, None, None]
    return table[sequences, positions.clamp(max=table.shape[1] - 1)]


def root_masks(roots: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return what a draft from each root may see, of the sequence and of the roots' drafts.

    The masks are [sequences, roots, length] and [sequences, roots, roots].
    """
    before = torch.arange(length, device=roots.device) < roots[:, :, None]
    own = torch.eye(roots.shape[1], dtype=torch.bool, device=roots.device)
    return before, own.expand(len(roots), -1, -1)
