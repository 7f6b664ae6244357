"""Tells whether two targets compute the same thing."""

import hashlib

import torch

from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder
from longstride.target_worker.parallel.gather import Shards

_WORDS = 512  # of 8 bytes, in each sum


def settings_v1(shape: ModelConfig, dtype: torch.dtype) -> str:
    """Version 1 of the text that is hashed before the weights.

    Replicas of different releases compare fingerprints, so its keys, their order and its spelling
    are fixed. A new setting is appended only for the models that use it, as `mixture` is.
    """
    settings: dict[str, object] = {
        "vocab": shape.vocab,
        "hidden": shape.hidden,
        "intermediate": shape.intermediate,
        "heads": shape.heads,
        "kv_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "windows": shape.windows,
        "eps": shape.eps,
        "qk_norm": shape.qk_norm,
        "qkv_bias": shape.qkv_bias,
        "output_bias": shape.output_bias,
        "mlp_bias": shape.mlp_bias,
        "tied": shape.tied,
        "max_positions": None,  # It changes no logit.
        # Processors differ in their last bits.
        "frequencies": [f"{frequency:.3g}" for frequency in shape.frequencies],
        "rope_gain": shape.rope_gain,
        "dtype": None,  # The checkpoint's. The type that is served comes last.
    }
    if moe := shape.mixture:
        settings["mixture"] = (
            f"Mixture(layers={moe.layers}, experts={moe.experts}, top={moe.top}, "
            f"width={moe.width}, normalised={moe.normalised})"
        )
    listed = ", ".join(f"'{key}': {value}" for key, value in settings.items())
    return f"({{{listed}}}, {dtype})"


def fingerprint(model: Decoder) -> str:
    """Covers every weight. The device sums each 4 KiB as integers, and the host hashes the sums.

    Every rank calls this. Rank 0 gets what it would get without the others.
    """
    digest = hashlib.sha256(settings_v1(model.split.whole, model.head.dtype).encode())
    alone = model.ranks.size == 1
    for pieces in ([each] for each in model.parameters()) if alone else Shards(model).gather():
        rest = model.head.new_empty(0, dtype=torch.uint8)
        for piece in pieces:
            raw = piece.detach().reshape(-1).view(torch.uint8)
            raw = torch.cat([rest, raw]) if len(rest) else raw
            blocks = len(raw) // (8 * _WORDS)
            words, rest = raw.tensor_split([blocks * 8 * _WORDS])
            if blocks:
                digest.update(words.view(torch.int64).view(blocks, -1).sum(1).cpu().numpy().data)
        digest.update(rest.cpu().numpy().data)
    return digest.hexdigest()[:16]
