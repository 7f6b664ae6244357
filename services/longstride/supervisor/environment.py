"""The environment variables that the services run with, unless the user has set them."""

import os

API_KEY_VARIABLE = "VLLM_API_KEY"

_DEFAULTS = {
    # On a CPU the two workers run alternately, so the idle one's OpenMP threads must not spin.
    "GOMP_SPINCOUNT": "10000",
    # torch then puts large tensors in huge pages, which are faster to read through.
    "THP_MEM_ALLOC_ENABLE": "1",
    # Otherwise gRPC logs every connection that closes.
    "GRPC_VERBOSITY": "ERROR",
}


def service_environment() -> dict[str, str]:
    """Return this process's environment with the services' defaults, and without an API key."""
    return _DEFAULTS | {k: v for k, v in os.environ.items() if k != API_KEY_VARIABLE}


def apply_service_environment() -> None:
    """Set the defaults in a command that runs a model itself. Call before importing torch."""
    os.environ.update(service_environment())
