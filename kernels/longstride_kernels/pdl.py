"""Programmatic dependent launch: on Hopper, a kernel can start before the last one has ended.

A kernel launched with `overlapping(...)` must wait, as `follow` does, before it writes anything or
reads what a kernel of the same pass wrote. RoPE and attention read the batch before they wait: the
product before them lets them start only after its own wait, so the batch is complete.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def pdl_options(device: torch.device) -> dict[str, bool]:
    """Launch options for a kernel with an USE_PDL parameter."""
    # USE_PDL also selects tiles for 227 KB of shared memory. sm120 (RTX 50) has only 99 KB.
    able = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return {"USE_PDL": able, "launch_pdl": able}


@triton.jit
def follow(USE_PDL: tl.constexpr):
    """Lets the next kernel start, and waits for the previous one's results."""
    if USE_PDL:
        gdc_launch_dependents()
        gdc_wait()
