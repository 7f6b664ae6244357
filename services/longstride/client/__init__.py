"""Python clients for the gRPC APIs."""

from longstride.client.admin import AdminClient
from longstride.client.errors import RequestError
from longstride.client.inference import AsyncClient, Client
from longstride.client.results import Chunk, Result

__all__ = ["AdminClient", "AsyncClient", "Chunk", "Client", "RequestError", "Result"]
