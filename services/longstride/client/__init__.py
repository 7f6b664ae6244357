"""Python clients for the gRPC APIs."""

from longstride.client.admin import AdminClient
from longstride.client.inference import AsyncClient, Client, RequestError

__all__ = ["AdminClient", "AsyncClient", "Client", "RequestError"]
