"""Overrides the settings of torch's CUDA allocator that would break CUDA IPC or CUDA graphs."""

import logging
import os
import re

log = logging.getLogger(__name__)

_ENV_VARS = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
# Only memory from cudaMalloc has an IPC handle, and these settings make torch take it elsewhere.
# Triton also rejects what cudaMallocAsync gives out while a graph is captured.
_REPLACEMENTS = {
    r"expandable_segments\s*:\s*True": "expandable_segments:False",
    r"backend\s*:\s*cudaMallocAsync": "backend:native",
}


def choose_shareable_allocator() -> None:
    """Rewrite the allocator's environment variables.

    Call this before torch is imported, which is when torch reads them.
    """
    for name in filter(os.environ.get, _ENV_VARS):
        for setting, replacement in _REPLACEMENTS.items():
            os.environ[name], num_replaced = re.subn(setting, replacement, os.environ[name])
            if num_replaced:
                log.info("%s: using %s, which CUDA IPC and graphs need", name, replacement)
