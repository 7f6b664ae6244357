"""Keeps the target's GPU memory fit for CUDA IPC, whatever the environment asks of torch."""

import logging
import os
import re

from longstride.config import Config

log = logging.getLogger(__name__)

_VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
# Only memory from cudaMalloc has an IPC handle, and these settings make torch take it elsewhere.
_UNSHAREABLE = {
    r"expandable_segments\s*:\s*True": "expandable_segments:False",
    r"backend\s*:\s*cudaMallocAsync": "backend:native",
}


def choose_shareable_allocator(config: Config) -> None:
    """Call this before torch is imported, which is when it reads the variables."""
    if not config.speculates or config.link == "grpc":
        return
    for name in filter(os.environ.get, _VARIABLES):
        for setting, replacement in _UNSHAREABLE.items():
            os.environ[name], found = re.subn(setting, replacement, os.environ[name])
            if found:
                log.info("%s: using %s, so that the drafter can share memory", name, replacement)
