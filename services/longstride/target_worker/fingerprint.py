"""Tells whether two targets compute the same thing."""

import hashlib

import torch

from longstride.models.decoder import Decoder

_WORDS = 512  # of 8 bytes, in each sum


def fingerprint(model: Decoder) -> str:
    """Covers every weight. The device sums each 4 KiB as integers, and the host hashes the sums."""
    # Processors differ in the last bits of RoPE's frequencies, and two settings change no logit.
    frequencies = [f"{frequency:.3g}" for frequency in model.shape.frequencies]
    shape = vars(model.shape) | {"frequencies": frequencies, "dtype": None, "max_positions": None}
    del shape["quantisation"]  # The weights show it.
    if not model.shape.mixture:
        del shape["mixture"]  # Replicas of different releases must agree during an upgrade.
    digest = hashlib.sha256(repr((shape, model.head.dtype)).encode())
    for weight in model.parameters():
        raw = weight.detach().reshape(-1).view(torch.uint8)
        blocks = len(raw) // (8 * _WORDS)
        whole, rest = raw.tensor_split([blocks * 8 * _WORDS])
        if blocks:
            digest.update(whole.view(torch.int64).view(blocks, _WORDS).sum(1).cpu().numpy().data)
        digest.update(rest.cpu().numpy().data)
    return digest.hexdigest()[:16]
