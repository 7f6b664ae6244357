"""Programmatic dependent launch (PDL): on Hopper, a kernel can start before the last one has ended.

A kernel launched with `pdl_options` must call `gdc_wait` before it writes anything, or reads what
another kernel of the same pass wrote. RoPE and attention read the `Batch` before they wait. That is
safe because the GEMM before them lets them start only after its own wait, when the batch is ready.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def pdl_options(device: torch.device) -> dict[str, bool]:
    """Return the launch options for a kernel that has a USE_PDL parameter."""
    # USE_PDL also selects tiles for 227 KB of shared memory. sm120 (RTX 50) has only 99 KB.
    use_pdl = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return {"USE_PDL": use_pdl, "launch_pdl": use_pdl}


@triton.jit
def pdl_launch_and_wait(USE_PDL: tl.constexpr):
    """Let the next kernel start, then wait for the previous kernel's results."""
    if USE_PDL:
        gdc_launch_dependents()
        gdc_wait()
