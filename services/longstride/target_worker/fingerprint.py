"""Tells whether two targets compute the same thing."""

import hashlib

import torch

from longstride.models.decoder import Decoder
from longstride.target_worker.shards import Shards

_WORDS = 512  # of 8 bytes, in each sum


def fingerprint(model: Decoder) -> str:
    """Covers every weight. The device sums each 4 KiB as integers, and the host hashes the sums.

    Every rank calls this. Rank 0 gets what it would get without the others.
    """
    whole = model.split.whole
    # Processors differ in the last bits of RoPE's frequencies, and two settings change no logit.
    frequencies = [f"{frequency:.3g}" for frequency in whole.frequencies]
    shape = vars(whole) | {"frequencies": frequencies, "dtype": None, "max_positions": None}
    del shape["quantisation"]  # The weights show it.
    if not whole.mixture:
        del shape["mixture"]  # Replicas of different releases must agree during an upgrade.
    digest = hashlib.sha256(repr((shape, model.head.dtype)).encode())
    alone = model.ranks.count == 1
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
