"""A server for speculative decoding of language models, and its Python clients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from longstride.config import Config
from longstride.errors import SetupError

if TYPE_CHECKING:
    from longstride.client.admin import AdminClient
    from longstride.client.inference import AsyncClient, Client
    from longstride.supervisor.launch import launch

__all__ = ["AdminClient", "AsyncClient", "Client", "Config", "SetupError", "launch"]

# These names need gRPC, which is slow to import, so their modules are imported on first use.
_LAZY_MODULES = {
    "AdminClient": "client",
    "AsyncClient": "client",
    "Client": "client",
    "launch": "supervisor.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
