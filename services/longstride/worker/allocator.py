"""Keeps the GPU memory of a worker fit for CUDA IPC and graphs, whatever the environment asks."""

import logging
import os
import re

log = logging.getLogger(__name__)

_VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
# Only memory from cudaMalloc has an IPC handle, and these settings make torch take it elsewhere.
# Triton also rejects what cudaMallocAsync gives out while a graph is captured.
_UNSHAREABLE = {
    r"expandable_segments\s*:\s*True": "expandable_segments:False",
    r"backend\s*:\s*cudaMallocAsync": "backend:native",
}


def choose_shareable_allocator() -> None:
    """Call this before torch is imported, which is when it reads the variables."""
    for name in filter(os.environ.get, _VARIABLES):
        for setting, replacement in _UNSHAREABLE.items():
            os.environ[name], found = re.subn(setting, replacement, os.environ[name])
            if found:
                log.info("%s: using %s, which CUDA IPC and graphs need", name, replacement)
